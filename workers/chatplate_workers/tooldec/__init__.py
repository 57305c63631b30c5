"""ToolDec: decoding constrained so that every tool call is valid (arXiv 2310.07075)."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chatplate_workers.tooldec.processor import ToolDecLogitsProcessor
    from chatplate_workers.tooldec.turn import NoValidCallError, chat, load

__all__ = ["NoValidCallError", "ToolDecLogitsProcessor", "chat", "load"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    # torch is slow to import, and grammars need none.
    return resolve_name(f"{__name__}.{'processor' if name == 'ToolDecLogitsProcessor' else 'turn'}:{name}")
