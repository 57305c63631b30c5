"""The built-in chat formats."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from chatplate.chat.formats import ChatFormat
from chatplate.chat.template import Template


@cache
def formats() -> dict[str, ChatFormat]:
    """Every format by name. One with a preamble is listed without it too, since fine-tunes often drop it."""
    entries = tomllib.loads(files(__package__).joinpath("catalogue.toml").read_text(encoding="utf-8"))
    listed = [ChatFormat(name=name, **fields) for name, fields in entries.items()]
    return {chat_format.name: chat_format for chat_format in listed + _without_preambles(listed)}


def _without_preambles(listed: list[ChatFormat]) -> list[ChatFormat]:
    """Each format without its default system prompt, unless another format already has those turns."""
    seen = {_turns(chat_format) for chat_format in listed if not chat_format.preamble}
    variants = []
    for chat_format in listed:
        if (turns := _turns(chat_format)) not in seen:
            seen.add(turns)
            variants.append(chat_format.without_preamble())
    return variants


def _turns(chat_format: ChatFormat) -> tuple[str, ...]:
    return (chat_format.prefix, *chat_format.user, *chat_format.assistant, chat_format.generation_prompt)


def bos_variants() -> Iterator[ChatFormat]:
    """Every format as it is, with a leading BOS, and with BOS and a space."""
    for plain in formats().values():
        yield from dict.fromkeys([plain, plain.with_bos(), plain.with_bos().with_space_after_bos()])


def find_template(name: str) -> Template | None:
    """A format's template by name, or its variant that starts with BOS, or with BOS and a space."""
    return next((variant.template() for variant in bos_variants() if variant.name == name), None)
