"""Reads a tokenizer's files, or a GGUF file's metadata, into a TokenTable."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError, summarize
from chatplate.hub.checkpoint import GENERATION_CONFIG, TOKENIZER_CONFIG, Checkpoint

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FAST_TOKENIZER = "tokenizer.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GGUF_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep"}  # sic
_GGUF_CONTROL_TYPES = (3, 4)  # control, and user-defined


def from_checkpoint(checkpoint: Checkpoint, stops_from: Checkpoint | None = None) -> TokenTable:
    """Reads a checkpoint's tokenizer. `stops_from` gives the stop ids, as a base model does for its adapter."""
    with _reporting_bad_files(checkpoint.name):
        return _read(checkpoint, checkpoint.settings(TOKENIZER_CONFIG), stops_from or checkpoint)


def from_config(name: str, config: dict[str, Any]) -> TokenTable:
    """Reads a tokenizer_config.json that has no other file beside it."""
    with _reporting_bad_files(name):
        return _read(alone := Checkpoint(name, frozenset()), config, alone)


@contextmanager
def _reporting_bad_files(name: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"The tokenizer's files in {name} are not as transformers writes them ({error!r}). Save it again."
        ) from error


def special_tokens_in(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | (extra if isinstance(extra, dict) else {})
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in entries.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _extra_special_tokens(config: dict[str, Any]) -> list[str]:
    lists = (config.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    tokens = (token for one in lists if isinstance(one, list) for token in one)
    return [token["content"] if isinstance(token, dict) else token for token in tokens]


def text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """config.json, with what a multimodal model says of its language model."""
    config = checkpoint.settings("config.json")
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    outer = {key: value for key, value in config.items() if value is not None and key != "vocab_size"}
    return inner | outer


def _read(checkpoint: Checkpoint, config: dict[str, Any], model: Checkpoint) -> TokenTable:
    fast = checkpoint.settings(FAST_TOKENIZER)
    if "added_tokens_decoder" not in config:  # only then does transformers read the older file
        config = config | checkpoint.settings(SPECIAL_TOKENS_MAP)
    special = special_tokens_in(config)
    added = {int(number): token for number, token in (config.get("added_tokens_decoder") or {}).items()}
    added |= {token["id"]: token for token in fast.get("added_tokens") or []}
    controls = checkpoint.settings("added_tokens.json") | {token["content"]: number for number, token in added.items()}
    vocabulary = _vocabulary(fast) or checkpoint.settings("vocab.json")
    extra = [one for one in _extra_special_tokens(config) if one not in controls]
    if vocabulary and extra:  # transformers makes them added tokens, with new ids for any that the vocabulary lacks
        new = [
            one for one in dict.fromkeys([*special.values(), *extra]) if one not in controls and one not in vocabulary
        ]
        ids = dict(zip(new, count(max([len(vocabulary) - 1, *controls.values()]) + 1), strict=False))
        controls |= {one: ids[one] if one in ids else vocabulary[one] for one in extra}
    generation = model.settings(GENERATION_CONFIG) if GENERATION_CONFIG in model.files else text_config(model)
    stop_ids = [number for number in listed(generation.get("eos_token_id")) if isinstance(number, int)]
    texts = {number: text for text, number in chain(vocabulary.items(), controls.items()) if number in stop_ids}
    stops = [texts[number] for number in stop_ids if number in texts]
    size = text_config(checkpoint).get("vocab_size")
    around = list(_pieces_around_text(fast.get("post_processor")))

    @cache
    def load_encoder() -> "Tokenizer":
        return _load_encoder(checkpoint, [added[number] for number in sorted(added)], [*special.values(), *extra])

    return TokenTable(
        checkpoint.name,
        special,
        {text: number for text, number in controls.items() if text.strip()},
        [*(stops or listed(special.get("eos_token"))), *listed(generation.get("stop_strings"))],
        knows_all_stops=bool(stops),
        adds_bos=("first", special.get("bos_token")) in around if fast else bool(config.get("add_bos_token")),
        adds_eos=("last", special.get("eos_token")) in around if fast else bool(config.get("add_eos_token")),
        load_encoder=load_encoder if fast else None,
        vocabulary=vocabulary,
        stop_ids=stop_ids,
        embeddings=size if isinstance(size, int) else None,
    )


def _vocabulary(fast: dict[str, Any]) -> dict[str, int]:
    vocabulary = (fast.get("model") or {}).get("vocab") or {}
    is_unigram = isinstance(vocabulary, list)
    return {piece: number for number, (piece, _) in enumerate(vocabulary)} if is_unigram else vocabulary


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _pieces_around_text(processor: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    """The special tokens that encoding puts first and last."""
    if processor:
        pieces = processor.get("single", [])
        for place, piece in zip(("first", "last"), pieces[:1] + pieces[-1:], strict=False):
            yield from [(place, piece["SpecialToken"]["id"])] if "SpecialToken" in piece else []
        for inner in processor.get("processors", []):
            yield from _pieces_around_text(inner)


def _load_encoder(checkpoint: Checkpoint, added: list[dict[str, Any]], special: list[str]) -> "Tokenizer":
    from tokenizers import AddedToken, Tokenizer

    path = checkpoint.path(FAST_TOKENIZER)
    try:
        encoder: Tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise InvalidInputError(f"Cannot load the tokenizer of {checkpoint.name}: {summarize(error)}.") from error
    encoder.no_truncation()
    encoder.no_padding()
    known = {token["content"] for token in added}
    encoder.add_tokens([AddedToken(one["content"], **{key: one[key] for key in _FLAGS if key in one}) for one in added])
    encoder.add_special_tokens([text for text in special if text not in known])
    return encoder


def from_gguf(name: str, metadata: dict[str, Any]) -> TokenTable | None:
    tokens, kinds = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    if not isinstance(tokens, list) or not isinstance(kinds, tuple):
        return None

    def text(role: str) -> str:
        number = metadata.get(f"tokenizer.ggml.{role}_token_id")
        return str(tokens[number]) if isinstance(number, int) and 0 <= number < len(tokens) else ""

    typed = enumerate(zip(map(str, tokens), kinds, strict=False))
    stop_roles = list(filter(text, ("eos", "eot", "eom")))
    return TokenTable(
        name,
        {f"{ours}_token": text(theirs) for theirs, ours in _GGUF_NAMES.items() if text(theirs)},
        {token: number for number, (token, kind) in typed if kind in _GGUF_CONTROL_TYPES and token.strip()},
        list(dict.fromkeys(map(text, stop_roles))),
        adds_bos=bool(metadata.get("tokenizer.ggml.add_bos_token")),
        adds_eos=bool(metadata.get("tokenizer.ggml.add_eos_token")),
        vocabulary={str(token): number for number, token in enumerate(tokens)},
        stop_ids=[metadata[f"tokenizer.ggml.{role}_token_id"] for role in stop_roles],
        is_gguf=True,
    )
