"""The templates that are tried on a checkpoint, and what provenance says of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from chatplate.chat import catalogue
from chatplate.chat.formats import DELIMITER, ChatFormat, split_turns
from chatplate.chat.shape import Shape
from chatplate.chat.template import Template
from chatplate.errors import TemplateError
from chatplate.report import Origin
from chatplate_workers.runtime.stops import Stop, find_stop
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.edits import split_header
from chatplate_workers.verify.layout import ROLES, Delimiters, Role, lay_out
from chatplate_workers.verify.metadata import Metadata

COMMON_FORMATS = 20  # the first in the catalogue
PLAIN_FORMATS = ("alpaca-no-preamble", "vicuna-no-preamble", "tulu", "deepseek-chat", "mistral")


@dataclass(eq=False)
class Candidate:
    template: Template
    origin: Origin
    shape: Shape
    stop: Stop
    delimiters: Delimiters
    key: tuple[int, ...]  # the token ids of a probe. Templates that share it are one to the weights
    dedicated: list[str]  # the special tokens that it spells out, if the vocabulary has them all
    stops_with_eos: bool
    source_format: ChatFormat | None = None
    rank: int | None = None  # in the catalogue, which lists the most used formats first. An edit has its leader's
    edits: tuple[str, ...] = ()  # the kinds of the edits that made it from a known or extracted format
    claimed: bool = False  # the card, a trainer's config or the template under test says so
    equivalents: list["Candidate"] = field(default_factory=list)  # later ones with its key

    @property
    def name(self) -> str:
        return self.template.name

    @property
    def members(self) -> list["Candidate"]:
        return [self, *self.equivalents]

    @property
    def plain_name(self) -> str:
        """Its name, less the suffixes for BOS and a space after it."""
        return self.name.removesuffix("-space").removesuffix("-bos")

    @property
    def is_plain(self) -> bool:
        """Whether it is one of the usual formats in ordinary text, which are always measured when there is no base."""
        return self.origin == "catalogue" and self.plain_name in PLAIN_FORMATS

    @property
    def headers(self) -> tuple[str, str]:
        """The user's and the reply's, which make a family of formats."""
        return self.delimiters.user, self.delimiters.header

    @cached_property
    def words(self) -> str:
        """The letters of its header, which a format shares with its variants in blank space."""
        return "".join(filter(str.isalpha, self.delimiters.header))

    @cached_property
    def role_words(self) -> dict[Role, str]:
        """The roles that have a word, with it."""
        return {role: word for role in ROLES if (word := split_header(self.delimiters.opening(role))[1])}

    def has_token_for(self, role: Role) -> bool:
        """Whether the role's word is part of a special token, which nobody adds for a word that training lacks."""
        return any(self.role_words[role] in token for token in self.dedicated)

    @property
    def unlisted_edits(self) -> tuple[str, ...]:
        """Its edits, or none if they led to a format that was known already."""
        return () if self.is_listed else self.edits

    @property
    def reworded_roles(self) -> list[Role]:
        """Those whose word the search put there."""
        return [role for role in self.role_words if f"{role}_word" in self.unlisted_edits]

    @property
    def is_claimed(self) -> bool:
        return any(member.claimed for member in self.members)

    @property
    def rarity(self) -> int:
        """Its members' best rank in the catalogue. One that is not in the catalogue counts as half way down it."""
        ranks = [one.rank for one in self.members if one.rank is not None and (one is self or not one.edits)]
        return min(ranks, default=len(catalogue.formats()) // 2)

    @property
    def is_common(self) -> bool:
        return self.rarity < COMMON_FORMATS

    @property
    def is_listed(self) -> bool:
        """Whether it was known before the search began, as opposed to extracted or edited."""
        return any(member.origin not in ("dictated", "edited") for member in self.members)

    def comes_from(self, *origins: Origin) -> bool:
        return any(member.origin in origins for member in self.members)

    @property
    def system_prompt(self) -> str:
        """What it adds to a chat that has no system message, with the delimiters around it."""
        return self.shape.opening.removeprefix(self.delimiters.bos).removesuffix(self.delimiters.user)

    @cached_property
    def format(self) -> ChatFormat:
        """Its plain chats as slots. For a template that is no ChatFormat, without any preamble."""
        if self.source_format:
            return self.source_format
        parts = self.delimiters
        user_closing, header = split_turns(parts.header)
        return ChatFormat(
            name="",
            bos=bool(parts.bos),
            system_rule="in_first_user_turn",  # it invents no delimiter
            user=(parts.user, user_closing),
            assistant=(header, parts.closing),
        )


def make_candidate(template: Template, origin: Origin, vocabulary: Vocabulary, stops: Sequence[str] = ()) -> Candidate:
    shape = vocabulary.shape_of(template.source)
    stop = find_stop(shape, vocabulary, stops)
    delimiters = Delimiters.of(shape, stop, vocabulary)
    key = tuple(lay_out(vocabulary, delimiters, PROBES[0]).ids)
    special = [vocabulary.decode([token]) for token in sorted(vocabulary.control_ids.intersection(key))]
    # A template that writes `eos_token` has no token of its own. One that spells the same token out does.
    has_all = all(text in "".join(special) for text in DELIMITER.findall(shape.header + shape.between))
    dedicated = [text for text in special if has_all and text in template.source]
    stops_with_eos = stop.token_id is not None and stop.token_id == vocabulary.eos_id
    return Candidate(template, origin, shape, stop, delimiters, key, dedicated, stops_with_eos)


def from_template(
    template: Template, origin: Origin, vocabulary: Vocabulary, stops: Sequence[str] = ()
) -> Candidate | None:
    """Makes a template a candidate. None when it cannot write a plain chat with this tokenizer."""
    try:
        return make_candidate(template, origin, vocabulary, stops)
    except TemplateError:
        return None


def from_format(chat_format: ChatFormat, origin: Origin, vocabulary: Vocabulary) -> Candidate | None:
    template = chat_format.template()
    if origin != "catalogue":  # named for its content, so that two formats never share a name
        prefix = "extracted" if origin == "dictated" else origin
        template = Template(name=f"{prefix}-{template.sha256[:8]}", source=template.source)
    if candidate := from_template(template, origin, vocabulary, chat_format.stop):
        candidate.source_format = chat_format
    return candidate


def tokenizations(chat_format: ChatFormat, origin: Origin, vocabulary: Vocabulary) -> Iterator[Candidate]:
    """The format as a training script may have tokenized it.

    A sentencepiece tokenizer that adds BOS itself starts the text with a space. Given BOS as text, some do not.
    """
    plain = from_format(chat_format.with_bos() if vocabulary.adds_bos else chat_format, origin, vocabulary)
    if plain and vocabulary.drops_space_after_bos:
        yield from filter(None, [from_format(plain.format.with_space_after_bos(), origin, vocabulary)])
    yield from filter(None, [plain])


class Pool:
    """The candidates, grouped by their token ids. The first of each group represents the rest."""

    def __init__(self) -> None:
        self._by_key: dict[tuple[int, ...], Candidate] = {}

    def __iter__(self) -> Iterator[Candidate]:
        return iter(list(self._by_key.values()))

    def add(self, candidates: Iterable[Candidate | None]) -> list[Candidate]:
        """Adds candidates, and returns the representatives of their groups."""
        representatives = []
        for candidate in filter(None, candidates):
            kept = self._by_key.setdefault(candidate.key, candidate)
            if all((one.origin, one.name) != (candidate.origin, candidate.name) for one in kept.members):
                kept.equivalents.append(candidate)
            representatives.append(kept)
        return list(dict.fromkeys(representatives))


def gather(vocabulary: Vocabulary, metadata: Metadata, published: Sequence[Template]) -> Pool:
    parents = [from_template(template, "parent", vocabulary) for template in metadata.parent_templates]
    known = list(filter(None, parents))
    names = list(catalogue.formats())
    for name, chat_format in catalogue.formats().items():
        for candidate in tokenizations(chat_format, "catalogue", vocabulary):
            candidate.rank = names.index(name.removesuffix("-no-preamble"))
            known.append(candidate)
    known += filter(None, (from_template(template, "registry", vocabulary) for template in published))
    from_card = _read_claims(metadata, known, vocabulary)
    pool = Pool()
    pool.add([*known, *from_card])
    return pool


def _read_claims(metadata: Metadata, known: Sequence[Candidate], vocabulary: Vocabulary) -> list[Candidate]:
    """Marks the known candidates that the card describes, and returns new ones for what no known one matches."""
    claims, bos = metadata.claims, vocabulary.special_tokens.get("bos_token", "")
    shapes = claims.described([one.shape for one in known], bos)
    new = [
        candidate
        for prompt in claims.prompts
        if not any(prompt.describes(shape, bos) for shape in shapes)
        for chat_format in prompt.formats(bos)
        for candidate in tokenizations(chat_format, "card", vocabulary)
    ]
    for candidate in known:
        name = candidate.plain_name
        is_named = not (shapes or new) and claims.names(name)
        is_trainers = name in claims.trainer_formats or (claims.trainer_keeps_parent and candidate.origin == "parent")
        candidate.claimed = candidate.shape in shapes or is_named or is_trainers
    for candidate in new:
        candidate.claimed = True
    return new
