"""What TEMPLATE, --tokenizer and --tools stand for on a command line."""

import os
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from chatplate.chat.template import Template
from chatplate.errors import InvalidInputError, NotFoundError
from chatplate.files import read_document
from chatplate.hub.adapters import with_base
from chatplate.hub.checkpoint import open_checkpoint
from chatplate.hub.template_files import Copy, TemplateFiles, in_checkpoint, in_file
from chatplate.library import load_tokenizer

if TYPE_CHECKING:
    from chatplate.chat.tokens import TokenTable
    from chatplate.client import Client
    from chatplate.tools.schemas import Tool

_FILE_SUFFIXES = (".jinja", ".j2", ".json", ".gguf")


def find_template_files(reference: str, revision: str | None = None) -> TemplateFiles:
    """Finds TEMPLATE: a file, NAME[@VERSION] in the registry or the catalogue, or a model that ships one."""
    if revision and ("/" not in reference or os.path.exists(_path(reference))):
        raise InvalidInputError(f"Only a model on the Hub has revisions, and {reference} is none. Drop --revision.")
    if named := _named_template(reference):
        return TemplateFiles(reference, [Copy(named.name, "default", named.source)])
    return _shipped(reference, revision)


def resolve_template(reference: str) -> Template:
    """Finds TEMPLATE, and returns the one that it has for chats without tools."""
    if named := _named_template(reference):
        return named
    templates, path = _shipped(reference).templates, _path(reference)
    source = templates[plain_name(templates)]
    return Template(name=path.stem if os.path.isfile(path) else path.resolve().name, source=source)


def plain_name(templates: Mapping[str, str]) -> str:
    """The name of the template for chats without tools."""
    return "default" if "default" in templates else next(iter(templates))


def is_local(reference: str) -> bool:
    """Whether it is a path on this machine, or looks like a mistyped one."""
    path = _path(reference)
    is_in_a_folder = "/" in reference and os.path.isdir(path.parent)
    is_path = reference.startswith((".", "/", "~")) or path.suffix.lower() in _FILE_SUFFIXES
    return is_path or is_in_a_folder or os.path.exists(path)


def resolve_tokenizer(reference: str) -> "TokenTable":
    if not os.path.isfile(path := _path(reference)):
        return load_tokenizer(reference)
    return (path.name != "tokenizer.json" and in_file(path).load_tokenizer()) or load_tokenizer(str(path.parent))


def resolve_tools(reference: str) -> "list[Tool]":
    """Reads tools from a file, or from NAME[@VERSION] in the registry."""
    from chatplate.tools.schemas import parse_tools

    is_name = "/" not in reference and not os.path.exists(_path(reference))
    published = _published(lambda client: client.tools.get(reference)) if is_name else None
    return parse_tools(published.tools if published else read_document(_path(reference)))


def _path(reference: str) -> Path:
    return Path(os.path.expanduser(reference))


def _named_template(reference: str) -> Template | None:
    path = _path(reference)
    if "/" in reference or (os.path.exists(path) and not os.path.isdir(path)):
        return None
    if published := _published(lambda client: client.templates.get(reference)):
        named: Template | None = Template(name=published.name, version=published.version, source=published.source)
    else:
        named = _catalogued(reference)
    if named and os.path.isdir(path) and in_checkpoint(open_checkpoint(reference)).copies:
        raise InvalidInputError(
            f"{reference} is both a folder with a template and a template's name. "
            f"Write ./{reference} or {reference}@{named.version}."
        )
    return named


def _published[RowT](read: "Callable[[Client], RowT]") -> RowT | None:
    """Reads from CHATPLATE_URL, or from this machine's store if there is one. None when it is not found."""
    from chatplate.settings import load_settings

    if not ((settings := load_settings()).url or settings.has_store()):
        return None
    from chatplate.client import Client

    try:
        with Client() as client:
            return read(client)
    except NotFoundError as error:
        if error.code == "yanked":  # the catalogue must not stand in for it
            raise
        return None


def _catalogued(reference: str) -> Template | None:
    from chatplate.chat.catalogue import find_template

    name, _, version = reference.lower().removeprefix("catalogue:").partition("@")
    template = find_template(name)
    return template if template and version in ("", "latest", str(template.version)) else None


def _shipped(reference: str, revision: str | None = None) -> TemplateFiles:
    path = _path(reference)
    if os.path.exists(path) and not os.path.isdir(path):
        files = in_file(path)
    elif os.path.isdir(path) or ("/" in reference and path.suffix.lower() not in _FILE_SUFFIXES):
        files = with_base(open_checkpoint(reference, revision))
    else:
        raise NotFoundError(f"{reference!r} is neither a file nor a template's name. {_advice(reference)}")
    if not files.copies:
        raise NotFoundError(
            f"{reference} ships no template. Give a file or a template's name, or find one with `infer`."
        )
    return files


def _advice(reference: str) -> str:
    from chatplate.chat.catalogue import formats

    if reference.lower().endswith(_FILE_SUFFIXES):
        return "Check the path."
    alike = get_close_matches(reference.lower().partition("@")[0], formats(), n=1, cutoff=0.8)
    guess = "".join(f"Did you mean {name}@{formats()[name].version}? " for name in alike)
    return f"{guess}`chatplate templates list` has the names."
