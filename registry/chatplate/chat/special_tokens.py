"""The special tokens of the models that a catalogue format was made for."""

import tomllib
from functools import cache
from importlib.resources import files


@cache
def _by_format() -> dict[str, dict[str, str]]:
    text = files(__package__).joinpath("special_tokens.toml").read_text(encoding="utf-8")
    return {name: tokens for tokens in tomllib.loads(text)["tokenizers"] for name in tokens.pop("formats")}


def of_format(name: str) -> dict[str, str]:
    """The special tokens by name, such as bos_token. Empty where they depend on the tokenizer."""
    return _by_format().get(name.removesuffix("-no-preamble"), {})
