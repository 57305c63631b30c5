"""The templates that write plain chats as a verified one does, and may write tools and reasoning too."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chatplate.chat import catalogue
from chatplate.chat.formats import DELIMITER, REASONING_DELIMITER
from chatplate.chat.shape import Shape
from chatplate.chat.template import Template, has_unstorable_characters
from chatplate.errors import ChatplateError, TemplateError
from chatplate.hub.checkpoint import open_on_hub
from chatplate.hub.lineage import read_card
from chatplate.hub.template_files import in_checkpoint
from chatplate.report import Origin, TemplateCredit
from chatplate_workers.runtime.vocabulary import Vocabulary

if TYPE_CHECKING:
    from chatplate.hub.cache import Downloads


@dataclass(frozen=True)
class WholeTemplate:
    """A candidate template that may write tools and reasoning as well as plain turns."""

    template: Template
    origin: Origin
    credit: TemplateCredit | None = None


def _turns(shape: Shape) -> tuple[str, ...]:
    """The text around a shape's turns, less any reasoning delimiters and the blank space after them."""

    def plain(text: str) -> str:
        return re.sub(
            rf"({DELIMITER.pattern})\s*", lambda one: "" if REASONING_DELIMITER.search(one[1]) else one[0], text
        )

    return plain(shape.header), plain(shape.prompt_header), shape.between, shape.closing.rstrip()


def agrees(ours: Shape, theirs: Shape) -> bool:
    """Whether two templates write plain chats alike, apart from a default system prompt."""
    has_default = ours.default_system_prompt or theirs.default_system_prompt
    opens_alike = ours.opening == theirs.opening or bool(has_default and ours.system == theirs.system)
    return opens_alike and _turns(ours) == _turns(theirs)


def agreeing(shape: Shape, templates: Iterable[WholeTemplate], vocabulary: Vocabulary) -> list[WholeTemplate]:
    """The templates that write plain chats in this shape. Those that add no default system prompt come first."""
    found = []
    for one in templates:
        try:
            theirs = vocabulary.shape_of(one.template.source)
        except TemplateError:
            continue
        if agrees(shape, theirs):
            found.append((theirs.opening != shape.opening, one))
    return [one for _, one in sorted(found, key=lambda pair: pair[0])]


def catalogued() -> list[WholeTemplate]:
    """The catalogue's templates, with each way of writing BOS."""
    return [WholeTemplate(variant.template(), "catalogue") for variant in catalogue.bos_variants()]


def fetch_references(
    shape: Shape, vocabulary: Vocabulary, cache: "Downloads | None"
) -> dict[str, WholeTemplate | ChatplateError | None]:
    """For each repository that the catalogue names for this format, its template, or the error in reading it."""
    repositories = [
        repository
        for one in catalogue.formats().values()
        if one.references and _turns(vocabulary.shape_of(one.template().source)) == _turns(shape)
        for repository in one.references
    ]
    repositories = list(dict.fromkeys(repositories))
    with ThreadPoolExecutor() as pool:
        return dict(zip(repositories, pool.map(lambda one: _fetch(one, cache), repositories), strict=True))


def _fetch(repository: str, cache: "Downloads | None") -> WholeTemplate | ChatplateError | None:
    try:
        checkpoint = open_on_hub(repository, cache=cache)
        # What a gated repository ships must not be served to everyone.
        if checkpoint.restricted or not (files := in_checkpoint(checkpoint)).copies:
            return None
        card = read_card(checkpoint).metadata
    except ChatplateError as error:
        return error
    copy = files.for_tools
    author, _, name = checkpoint.name.partition("/")
    licence = str(card.get("license_name") or card.get("license") or "")[:300]
    if has_unstorable_characters(copy.source + licence):
        return None
    credit = TemplateCredit(
        author=author, licence=licence or None, provenance=f"{checkpoint.name}@{checkpoint.revision}:{copy.file}"
    )
    return WholeTemplate(Template(name=name.lower(), source=copy.source), "reference", credit)
