"""What TEMPLATE, --tokenizer and --tools stand for on a command line."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from chatplate.chat.template import Template
from chatplate.errors import NotFoundError
from chatplate.files import BOM, read_document
from chatplate.hub.checkpoint import open_checkpoint
from chatplate.hub.template_files import Copy, TemplateFiles, in_checkpoint, in_file
from chatplate.library import load_tokenizer

if TYPE_CHECKING:
    from chatplate.chat.tokens import TokenTable
    from chatplate.tools.schemas import Tool

_FILE_SUFFIXES = (".jinja", ".j2", ".json", ".gguf")


def find_template_files(reference: str) -> TemplateFiles:
    """A file, NAME[@VERSION] in the registry or the catalogue, or a model that ships a template."""
    if named := _named_template(reference):
        return TemplateFiles(reference, [Copy(named.name, "default", named.source)])
    if (files := _open(reference)).copies:
        return files
    raise NotFoundError(f"{reference} ships no template. Give a file or a template's name, or find one with `infer`.")


def resolve_template(reference: str) -> Template:
    if named := _named_template(reference):
        return named
    templates = find_template_files(reference).templates
    source = templates.get("default") or next(iter(templates.values()))
    path = Path(os.path.expanduser(reference))
    name = path.stem if os.path.isfile(path) else path.resolve().name
    return Template(name=name, source=source.removeprefix(BOM))


def resolve_tokenizer(reference: str) -> "TokenTable":
    path = Path(os.path.expanduser(reference))
    if not os.path.isfile(path):
        return load_tokenizer(reference)
    return (path.name != "tokenizer.json" and in_file(path).load_tokenizer()) or load_tokenizer(str(path.parent))


def resolve_tools(reference: str) -> "list[Tool]":
    """A file, or NAME[@VERSION] in the registry."""
    from chatplate.tools.schemas import parse_tools

    path = Path(os.path.expanduser(reference))
    is_name = "/" not in reference and not os.path.exists(path)
    stored = _published("tools", reference) if is_name else None
    return parse_tools(json.loads(stored.source) if stored else read_document(path))


def _published(kind: str, reference: str) -> Template | None:
    """From CHATPLATE_URL, or from this machine's store if it has one. These commands never create it."""
    from chatplate.settings import load_settings

    settings = load_settings()
    try:
        if settings.url:
            from chatplate.client import Client

            with Client() as client:
                row = getattr(client, kind).get(reference)
            return Template(
                name=row.name, version=row.version, source=row.source if kind == "templates" else json.dumps(row.tools)
            )
        if settings.has_store():
            from chatplate.services.registry import Registry
            from chatplate.services.versions import SHELVES

            with Registry().store.read() as session:
                row = SHELVES[kind].get(session, reference)
            return Template(name=row.name, version=row.version, source=row.source)
    except NotFoundError as error:
        if error.code == "yanked":  # the catalogue must not stand in for it
            raise
    return None


def _open(reference: str) -> TemplateFiles:
    path = Path(os.path.expanduser(reference))
    if os.path.exists(path) and not os.path.isdir(path):
        return in_file(path)
    if os.path.isdir(path) or ("/" in reference and path.suffix.lower() not in _FILE_SUFFIXES):
        return in_checkpoint(open_checkpoint(reference))
    raise NotFoundError(
        f"{reference!r} is neither a file nor a template's name. `chatplate templates list` has the names."
    )


def _named_template(reference: str) -> Template | None:
    path = os.path.expanduser(reference)
    if "/" in reference or (os.path.exists(path) and not os.path.isdir(path)):
        return None
    from chatplate.chat.catalogue import find_template

    if published := _published("templates", reference):
        return published
    name, _, version = reference.lower().partition("@")
    template = find_template(name)
    return template if template and version in ("", str(template.version)) else None
