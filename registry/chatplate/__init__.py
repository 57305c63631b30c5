"""A registry of chat templates, each tested against the model's own weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chatplate.chat.checks.suite import check_template
    from chatplate.chat.rendering import Chat, render_all
    from chatplate.client import Client
    from chatplate.errors import ChatplateError
    from chatplate.library import attach, load_tokenizer, render

__all__ = ["Chat", "ChatplateError", "Client", "attach", "check_template", "load_tokenizer", "render", "render_all"]

# Loaded on first use: the sandbox's child and `--help` import this package too.
_MODULE_OF = {
    **dict.fromkeys(("attach", "load_tokenizer", "render"), "library"),
    **dict.fromkeys(("Chat", "render_all"), "chat.rendering"),
    "check_template": "chat.checks.suite",
    "Client": "client",
    "ChatplateError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(name)
    return globals().setdefault(name, getattr(import_module(f"chatplate.{_MODULE_OF[name]}"), name))
