"""Publishes templates and tool sets, and imports templates from the Hub."""

import re
from pathlib import PurePosixPath

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from chatplate.chat import sandbox
from chatplate.chat.template import Template, has_unstorable_characters
from chatplate.db.models import TemplateVersion, ToolSetVersion
from chatplate.db.store import Store
from chatplate.errors import ForbiddenError, InvalidInputError, NotFoundError, TemplateError
from chatplate.hub.ids import is_hub_id
from chatplate.services.facts import facts_of
from chatplate.services.version_reads import CATALOGUE_PREFIX, USER_ORIGINS
from chatplate.services.versions import TEMPLATES, TOOL_SETS
from chatplate.tools.schemas import dump_tools, parse_tools

MAX_CANDIDATES = 1000
MAX_IMPORTED = 16  # named templates of one repository


def publish_template(
    store: Store, name: str, source: str, actor: str, origin: str = "published", **credit: str | None
) -> tuple[TemplateVersion, bool]:
    if not source.strip():
        raise TemplateError("The template is empty. Give its Jinja source.")
    if has_unstorable_characters(source):
        raise TemplateError("The template holds a NUL or an unpaired surrogate. Save it as UTF-8 text.")
    sandbox.check_compiles(source)
    facts_of(store, source)
    with store.write() as session:
        return TEMPLATES.add(session, name, source, actor, origin=origin, **credit)


def publish_tools(
    store: Store, name: str, document: object, actor: str, **credit: str | None
) -> tuple[ToolSetVersion, bool]:
    source = dump_tools(parse_tools(document))
    with store.write() as session:
        return TOOL_SETS.add(session, name, source, actor, origin="published", **credit)


def import_templates(
    store: Store, model: str, revision: str | None, name: str | None, actor: str
) -> list[TemplateVersion]:
    """Publishes a Hub model's templates byte for byte. A named one, such as tool_use, gets that as a suffix."""
    from chatplate.hub.checkpoint import open_on_hub  # only this needs the Hub's client in the web process
    from chatplate.hub.lineage import read_card
    from chatplate.hub.template_files import in_checkpoint

    if not is_hub_id(model):
        raise InvalidInputError("`model` must be a Hub id, such as owner/name.", code="invalid_model_id")
    checkpoint = open_on_hub(model, revision)
    if checkpoint.restricted:
        raise ForbiddenError(
            f"{checkpoint.name} is private or gated, and everything in the registry is public. "
            "If you may share its template, push it as a file.",
            code="restricted",
        )
    if not (files := in_checkpoint(checkpoint)).copies:
        raise NotFoundError(f"{checkpoint.name} ships no template. Find one with `infer`.", code="no_template")
    card = read_card(checkpoint).metadata
    licence = card.get("license_name") or card.get("license")
    name = name or _default_name(store, checkpoint.name)
    return [
        publish_template(
            store,
            name if copy.name == "default" else re.sub(r"[^\w.-]", "-", f"{name}-{copy.name}", flags=re.ASCII)[:100],
            copy.source,
            actor,
            "imported",
            author=checkpoint.name.partition("/")[0],
            licence=licence[:300] if isinstance(licence, str) and not has_unstorable_characters(licence) else None,
            provenance=f"{checkpoint.name}@{checkpoint.revision}:{copy.file}",
        )[0]
        for copy in files.in_use[:MAX_IMPORTED]
    ]


def _default_name(store: Store, hub_id: str) -> str:
    """The repository's name, with its owner's where the catalogue has that, as for microsoft/phi-4."""
    name = PurePosixPath(hub_id).name.lstrip("_").lower()
    with store.read() as session:
        return hub_id.replace("/", "-").lstrip("_") if TEMPLATES.is_catalogue_name(session, name) else name


def published_candidates(session: Session) -> list[Template]:
    """The latest version of what users have published or imported, for `infer` to try beside the catalogue."""
    usable = TemplateVersion.origin.in_(USER_ORIGINS) & TemplateVersion.yanked_at.is_(None)
    latest = select(func.max(TemplateVersion.id)).where(usable).group_by(TemplateVersion.name)
    query = select(TemplateVersion).where(TemplateVersion.id.in_(latest)).order_by(TemplateVersion.id.desc())
    return [row.template() for row in session.scalars(query.limit(MAX_CANDIDATES))]


def yanked_templates(session: Session) -> set[tuple[str, str]]:
    """The name and hash of each yanked template."""
    yanked = select(TemplateVersion.name, TemplateVersion.sha256).where(TemplateVersion.yanked_at.is_not(None))
    return {(name.removeprefix(CATALOGUE_PREFIX), sha256) for name, sha256 in session.execute(yanked)}
