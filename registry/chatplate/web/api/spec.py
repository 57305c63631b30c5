"""What all routes share: the OpenAPI document, validation, and the token check on writes."""

from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Any

from flask import Response, current_app, request
from pydantic import BaseModel, Field, ValidationError
from spectree import Response as Answers
from spectree import SecurityScheme, SpecTree
from spectree.models import SecureType, SecuritySchemeData
from werkzeug.exceptions import BadRequest, NotFound, UnsupportedMediaType

from chatplate.errors import InvalidInputError
from chatplate.schemas import Line, Problem, Scope
from chatplate.services.paging import MAX_CURSOR, MAX_PAGE_SIZE, PAGE_SIZE, Cursor
from chatplate.web import context

View = Callable[..., Any]


class PageQuery(BaseModel):
    page: int = Field(default=1, ge=1, le=MAX_CURSOR, description="The `next_page` of the page before.")
    limit: int = Field(default=PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.page, self.limit)


class SearchQuery(PageQuery):
    q: Line = ""


def _refuse_invalid(_request: Any, _response: Any, error: Exception | None, *_: Any) -> None:
    if isinstance(error, ValidationError):
        faults = (f"{'.'.join(map(str, item['loc'])) or 'body'}: {item['msg']}" for item in error.errors()[:5])
        raise InvalidInputError("; ".join(faults)[:2000] + ". See /api/v1/docs.")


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


def endpoint(tag: str, needs: Scope | None, **answers: type[BaseModel] | None) -> Callable[[View], View]:
    """Validates and documents a route. `needs` is None for one that anyone may call."""

    def decorate(view: View) -> View:
        bodiless = [status for status, model in answers.items() if model is None]
        described = Answers(*bodiless, **{status: model for status, model in answers.items() if model})
        security: dict[str, list[str]] | None = {"token": []} if needs else None
        validated = api.validate(resp=described, tags=[tag], security=security)(view)

        @wraps(validated)
        def guarded(**arguments: Any) -> Any:
            if needs:
                context.authorize(needs)
            _check_body()
            return validated(**arguments)

        vars(guarded)["needs"] = needs
        return guarded

    return decorate


def guard() -> None:
    """Runs before every view, so that no route that writes can forget the token."""
    if refusal := request.environ.get(context.REFUSAL):
        raise refusal
    if "\0" in request.path:  # which PostgreSQL cannot even compare with
        raise NotFound
    if not request.query_string.isascii():
        raise BadRequest("The query must be percent-encoded.")
    view = current_app.view_functions.get(request.endpoint or "")
    if view and request.method not in ("GET", "HEAD", "OPTIONS") and not hasattr(view, "needs"):
        context.authorize("write")


def _check_body() -> None:
    if request.get_data() or request.mimetype in ("application/x-www-form-urlencoded", "multipart/form-data"):
        if not request.is_json:
            raise UnsupportedMediaType("Send the body as JSON, with `Content-Type: application/json`.")
        try:
            request.get_json()
        except (BadRequest, RecursionError) as error:
            raise BadRequest(f"The body is not valid JSON: {error.__cause__ or error}.") from error


def text_file(source: str, *, pinned: bool = False) -> Response:
    headers = {"Cache-Control": "public, max-age=31536000, immutable"} if pinned else {}
    return Response(source, mimetype="text/plain", headers=headers)
