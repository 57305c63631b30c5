"""The templates that are tried on a checkpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from chatplate.chat import catalogue
from chatplate.chat.cards import CardClaims
from chatplate.chat.formats import ChatFormat
from chatplate.chat.shape import Shape, shape_of
from chatplate.chat.template import Template
from chatplate.errors import TemplateError
from chatplate.report import Origin
from chatplate_workers.runtime.stops import Stop, find_stop
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.imprint import Markup


@dataclass(eq=False)
class Candidate:
    template: Template
    origin: Origin
    shape: Shape
    stop: Stop
    bos: str
    aliases: list[str] = field(default_factory=list)  # other templates that render a plain chat alike
    in_card: bool = False

    @property
    def name(self) -> str:
        return self.template.name

    @property
    def is_nominated(self) -> bool:
        return self.in_card or self.origin not in ("catalogue", "registry")

    @cached_property
    def user_header(self) -> str:
        """What opens a later user turn. Where that is the stop too, nothing lies between the two."""
        after_stop = self.shape.between[self.stop.reach :] if self.shape.closing.strip() else self.shape.between
        return after_stop.lstrip().removeprefix(self.bos)

    @cached_property
    def markers(self) -> tuple[str, str, str]:
        """What makes a format itself. Candidates that share it differ only in openings and separators."""
        return self.user_header, self.shape.header, self.shape.between[: self.stop.reach]

    @property
    def markup(self) -> Markup:
        return Markup(self.shape.opening, self.shape.header, self.shape.between)

    @property
    def bare_markup(self) -> Markup:
        """Without its preamble."""
        opening = self.bos * self.shape.opening.startswith(self.bos) + self.user_header
        return self.markup._replace(opening=opening) if self.preamble else self.markup

    @cached_property
    def preamble(self) -> str:
        """The words that it adds to a chat that has no system message."""
        if self.shape.default_system_prompt.strip():
            return self.shape.default_system_prompt
        opening = self.shape.opening.removeprefix(self.bos).removesuffix(self.user_header)
        return opening if len(opening.split()) >= 3 else ""


def make_candidate(template: Template, origin: Origin, vocabulary: Vocabulary, stops: Sequence[str] = ()) -> Candidate:
    shape = shape_of(template.source, vocabulary.special_tokens)
    stop = find_stop(shape, vocabulary, stops)
    return Candidate(template, origin, shape, stop, vocabulary.special_tokens.get("bos_token", ""))


def from_format(chat_format: ChatFormat, origin: Origin, vocabulary: Vocabulary) -> Candidate | None:
    """None when it needs a token that the tokenizer lacks."""
    template = (chat_format.with_bos() if vocabulary.adds_bos else chat_format).template()
    if origin != "catalogue":  # named for its content, so that two formats never share a name
        template = Template(name=f"{origin}-{template.sha256[:8]}", source=template.source)
    return from_template(template, origin, vocabulary, chat_format.stop)


def from_template(
    template: Template, origin: Origin, vocabulary: Vocabulary, stops: Sequence[str] = ()
) -> Candidate | None:
    try:
        return make_candidate(template, origin, vocabulary, stops)
    except TemplateError:
        return None


def from_catalogue(vocabulary: Vocabulary) -> list[Candidate | None]:
    return [from_format(chat_format, "catalogue", vocabulary) for chat_format in catalogue.formats().values()]


def from_card(claims: CardClaims, known: Sequence[Candidate], vocabulary: Vocabulary) -> list[Candidate]:
    """Marks the known candidates that the card describes, and returns new ones for what no known one matches."""
    bos = vocabulary.special_tokens.get("bos_token", "")
    described, new = [], []
    for prompt in claims.prompts:
        matches = [candidate for candidate in known if prompt.describes(candidate.shape, bos)]
        described += matches
        if not matches:
            new += distinct(from_format(chat_format, "card", vocabulary) for chat_format in prompt.formats(bos))
    if not claims.prompts:
        described = [one for one in known if claims.shows(one.user_header, one.shape.header)] or [
            one for one in known if any(map(claims.names, (one.name, *one.aliases)))
        ]
    for candidate in described + new:
        candidate.in_card = True
    return new


def distinct(candidates: Iterable[Candidate | None]) -> list[Candidate]:
    """Of those that render alike, the first stands for all."""
    by_shape: dict[Shape, Candidate] = {}
    for candidate in filter(None, candidates):
        kept = by_shape.setdefault(candidate.shape, candidate)
        if candidate.name not in (kept.name, *kept.aliases):
            kept.aliases.append(candidate.name)
    return list(by_shape.values())
