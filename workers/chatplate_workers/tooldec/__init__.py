"""ToolDec: decoding constrained so that every tool call is valid (arXiv 2310.07075)."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chatplate_workers.tooldec.processor import ToolDecLogitsProcessor

__all__ = ["ToolDecLogitsProcessor"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    from chatplate_workers.tooldec import processor  # torch is slow to import, and grammars need none

    return processor.ToolDecLogitsProcessor
