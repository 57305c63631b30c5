"""One turn of a chat with tools, in OpenAI's shapes."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from chatplate.chat.template import Message
from chatplate.errors import ChatplateError, InvalidInputError
from chatplate.hub.checkpoint import open_checkpoint
from chatplate.hub.template_files import in_checkpoint
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import parse_tools
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.reply import Decoding


class NoValidCallError(ChatplateError):
    """The model started a call, and did not finish a valid one."""

    code = "no_valid_call"


def load(model: str | os.PathLike[str], revision: str | None = None, *, template: str | None = None) -> ToolDecoder:
    """Loads a Hub id or a folder for `chat`. `template` is Jinja source; the default is the one that it ships."""
    checkpoint = open_checkpoint(os.fspath(model), revision)
    checkpoint.require_config()
    if template is None:
        if not (files := in_checkpoint(checkpoint)).copies:
            raise InvalidInputError(f"{model} ships no template. Find one with `chatplate infer`, and pass template=.")
        template = files.for_tools.source
    return ToolDecoder(load_model(checkpoint), template)


_load_last = lru_cache(maxsize=1)(load)


def chat(
    model: str | os.PathLike[str] | ToolDecoder,
    messages: Sequence[Message],
    tools: object = None,
    *,
    tool_choice: str | dict[str, Any] = "auto",
    parallel: bool | None = None,
    shortlist: int | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
) -> Message:
    """The assistant's next message, which can be appended to `messages`. Every call in it fits its tool's schema.

    `model` is what `load` takes or returns. The last one that was named stays loaded.
    """
    choice = tool_choice if isinstance(tool_choice, str) else str(tool_choice.get("function", tool_choice).get("name"))
    if not tools and choice not in ("auto", "none"):
        raise InvalidInputError(f"The tool choice {choice!r} needs tools. Give some.")
    request = ToolRequest(
        messages, parse_tools(tools) if tools else [], choice if tools else "none", parallel, shortlist
    )
    request.check()
    decoder = model if isinstance(model, ToolDecoder) else _load_last(os.fspath(model))
    [completion] = decoder.complete([request], Decoding(True, max_new_tokens, temperature, seed))
    if not completion.tool_calls and (completion.error or request.choice not in ("auto", "none")):
        advice = "Raise max_new_tokens" if completion.finish_reason == "length" else "Simplify the tool's schema"
        raise NoValidCallError(f"The model made no valid call: {completion.error or 'it ran out of tokens'}. {advice}.")
    return completion.message()
