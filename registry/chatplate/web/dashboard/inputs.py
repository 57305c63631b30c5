"""Reading a page's query and forms, and writing links that keep the query."""

from collections.abc import Collection
from typing import Any
from urllib.parse import urlencode

from flask import request
from pydantic import BaseModel, TypeAdapter, ValidationError

from chatplate.errors import InvalidInputError
from chatplate.schemas import Line
from chatplate.services.paging import MAX_CURSOR, Cursor
from chatplate.web.dashboard import json_text
from chatplate.web.dashboard.diffs import with_line_ends_of

ROWS = 30
_LINE = TypeAdapter(Line)


class FieldError(InvalidInputError):
    def __init__(self, field: str, error: ValidationError) -> None:
        fault = error.errors()[0]
        cause = "Fill it in" if fault["type"] == "missing" else fault["msg"].removeprefix("Value error, ")
        super().__init__(f"{field.replace('_', ' ').capitalize()}: {cause.rstrip('.')}.")
        self.field = field


def cursor(name: str = "page") -> Cursor:
    return Cursor(min(max(request.args.get(name, 1, type=int), 1), MAX_CURSOR), ROWS)


def line(name: str) -> str:
    """A short text from the form, or else from the query."""
    try:
        return _LINE.validate_python(request.form.get(name, request.args.get(name, "")).strip())
    except ValidationError as error:
        raise FieldError(name, error) from None


def choice(name: str, options: Collection[str]) -> str | None:
    if (value := line(name)) and value not in list(options):
        raise InvalidInputError(f"{name} must be one of: {', '.join(options)}.")
    return value or None


def fields[ModelT: BaseModel](model: type[ModelT], **known: Any) -> ModelT:
    """Validates the form under the same rules as the API's body. An empty field counts as left out."""
    given = {name: value.strip() for name, value in request.form.items() if name in model.model_fields}
    try:
        return model.model_validate({name: value for name, value in given.items() if value} | known)
    except ValidationError as error:
        raise FieldError(str(error.errors()[0]["loc"][0]), error) from None


def editor_text(name: str, original: str = "") -> str:
    """An editor's text, with its original line ends. The original comes as JSON, which browsers leave alone."""
    if (exact := request.form.get(f"{name}_exact")) is not None:
        original = str(json_text.parse(exact or '""'))
    return with_line_ends_of(original, request.form.get(name, ""))


def with_query(**changes: Any) -> str:
    """A link to this page's first rows, unless `page` is among the changes."""
    query = request.args.to_dict() | {"page": None} | changes
    return "?" + urlencode({name: value for name, value in query.items() if value})
