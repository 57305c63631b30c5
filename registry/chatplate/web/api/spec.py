"""What all routes share: the OpenAPI document, validation, and the token check on writes."""

from importlib.metadata import version
from typing import Any

from flask import Response, request
from pydantic import BaseModel, Field, ValidationError
from spectree import SecurityScheme, SpecTree
from spectree.models import SecureType, SecuritySchemeData
from werkzeug.exceptions import BadRequest, UnsupportedMediaType

from chatplate.errors import InvalidInputError
from chatplate.services.paging import MAX_PAGE
from chatplate.web import context

TOKEN: dict[str, list[str]] = {"token": []}


class Problem(BaseModel):
    title: str
    status: int
    code: str
    detail: str


class PageQuery(BaseModel):
    page: int = Field(default=1, ge=1, le=MAX_PAGE)


def _refuse_invalid(_request: Any, _response: Any, error: Exception | None, *_: Any) -> None:
    if isinstance(error, ValidationError):
        faults = (f"{'.'.join(map(str, item['loc'])) or 'body'}: {item['msg']}" for item in error.errors()[:5])
        raise InvalidInputError("; ".join(faults) + ". See /api/v1/openapi.json.")


api = SpecTree(
    "flask",
    title="Chatplate",
    version=version("chatplate"),
    mode="strict",
    before=_refuse_invalid,
    validation_error_model=Problem,
    naming_strategy=lambda model: model.__name__,
    nested_naming_strategy=lambda _parent, child: child,
    security_schemes=[SecurityScheme(name="token", data=SecuritySchemeData(type=SecureType.HTTP, scheme="bearer"))],
)


def guard_writes() -> None:
    """Runs before every view, so that no route can forget the token."""
    if request.method in ("GET", "HEAD", "OPTIONS") or request.routing_exception:
        return
    context.authorize("write")
    if request.get_data() or request.mimetype in ("application/x-www-form-urlencoded", "multipart/form-data"):
        if not request.is_json:
            raise UnsupportedMediaType("Send the body as JSON, with `Content-Type: application/json`.")
        try:
            request.get_json()
        except (BadRequest, RecursionError) as error:
            raise BadRequest(f"The body is not valid JSON: {error.__cause__ or error}.") from error


def text_file(source: str) -> Response:
    return Response(source, mimetype="text/plain")
