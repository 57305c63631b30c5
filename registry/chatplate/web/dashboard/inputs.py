"""Reading a page's query and forms, and writing links that keep the query."""

import json
from collections.abc import Collection
from typing import Any, TypeVar
from urllib.parse import urlencode

from flask import request
from pydantic import BaseModel, TypeAdapter, ValidationError

from chatplate.errors import InvalidInputError
from chatplate.schemas import Line
from chatplate.services.paging import MAX_CURSOR, Cursor

ROWS = 30
_LINE = TypeAdapter(Line)

ModelT = TypeVar("ModelT", bound=BaseModel)


class JsonError(InvalidInputError):
    line: int | None = None


def cursor(name: str = "page") -> Cursor:
    return Cursor(min(max(request.args.get(name, 1, type=int), 1), MAX_CURSOR), ROWS)


def line(name: str) -> str:
    """A short text from the query or the form."""
    try:
        return _LINE.validate_python(request.values.get(name, "").strip())
    except ValidationError as error:
        raise InvalidInputError(f"{name}: {error.errors()[0]['msg']}. Change it and try again.") from None


def choice(name: str, options: Collection[str]) -> str | None:
    if (value := line(name)) and value not in list(options):
        raise InvalidInputError(f"{name} must be one of: {', '.join(options)}.")
    return value or None


def fields(model: type[ModelT], **known: Any) -> ModelT:
    """The form, under the same rules as the API's body. An empty field counts as left out."""
    given = {name: value.strip() for name, value in request.form.items() if name in model.model_fields}
    try:
        return model.model_validate({name: value for name, value in given.items() if value} | known)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidInputError(f"{fault['loc'][0]}: {fault['msg']}. Change it and try again.") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as cause:
        error = JsonError(f"This is not valid JSON: line {cause.lineno}, column {cause.colno}: {cause.msg}.")
        error.line = cause.lineno
        raise error from None
    except (RecursionError, ValueError):
        raise JsonError("This JSON nests too deeply, or holds too long a number. Make it simpler.") from None


def with_query(**changes: Any) -> str:
    """A link to this page's first rows, unless `page` is among the changes."""
    query = request.args.to_dict() | {"page": None} | changes
    return "?" + urlencode({name: value for name, value in query.items() if value})
