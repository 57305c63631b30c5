"""Every failure as `application/problem+json`, or as a page for a person."""

from http import HTTPStatus

from flask import Response, current_app, jsonify, render_template, request
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from chatplate.db.plain import store_failure
from chatplate.errors import ChatplateError, RateLimitError, summarize
from chatplate.web.context import LOCAL_CALLER

_PROGRAM_PATHS = ("/api/", "/healthz", "/readyz", "/metrics")


def respond(error: Exception) -> Response:
    status, code, detail = _describe(error)
    problem = {"title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail}
    if request.path.startswith(_PROGRAM_PATHS):
        response = jsonify(problem)
        response.content_type = "application/problem+json"
    else:
        response = Response(render_template("problem.html", problem=problem))
    response.status_code = status
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, RateLimitError):
        response.headers["Retry-After"] = str(error.retry_after)
    if methods := getattr(error, "valid_methods", None):
        response.headers["Allow"] = ", ".join(methods)
    return response


def _describe(error: Exception) -> tuple[int, str, str]:
    match error:
        case ChatplateError():
            return error.http_status, error.code, str(error)
        case RequestEntityTooLarge():
            return 413, "too_large", f"A request may hold {request.max_content_length:,} bytes. Send less."
        case HTTPException(code=int(status)):
            return status, error.name.lower().replace(" ", "_"), str(error.description)
        case OperationalError() if LOCAL_CALLER in request.environ:
            return _describe(store_failure(error))
        case OperationalError() | PoolTimeoutError():
            current_app.logger.error("The store failed: %s", summarize(getattr(error, "orig", None) or error))
            return 503, "unavailable", "The store is down or full. Try again shortly."
    current_app.logger.exception("%s %r failed", request.method, request.path)
    return 500, "internal_error", "Chatplate failed. The cause is in the server's log."
