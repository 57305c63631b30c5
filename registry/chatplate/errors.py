"""Failures that a person can act on. Each has a stable code, and a message that names the next step."""


class ChatplateError(Exception):
    code = "error"
    http_status = 400

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


class InvalidInputError(ChatplateError):
    code = "invalid_input"
    http_status = 422


class TemplateError(InvalidInputError):
    """A template does not compile, fails while rendering, or passes a limit of the sandbox."""

    code = "template_error"
    cause = ""  # in the engine's or the template's own words
    line: int | None = None
    is_refusal = False  # the template raised it on purpose


class TemplateLimitError(TemplateError):
    code = "template_limit"
    limit = "source"


class NotFoundError(ChatplateError):
    code = "not_found"
    http_status = 404


class ConflictError(ChatplateError):
    code = "conflict"
    http_status = 409


class UnauthorizedError(ChatplateError):
    code = "unauthorized"
    http_status = 401


class ForbiddenError(ChatplateError):
    code = "forbidden"
    http_status = 403


class RateLimitError(ChatplateError):
    code = "rate_limited"
    http_status = 429

    def __init__(self, message: str, *, retry_after: int) -> None:
        super().__init__(f"{message} Try again in {retry_after} s.")
        self.retry_after = retry_after


class UnavailableError(ChatplateError):
    """The Hub or the store did not answer. The same request may work later."""

    code = "unavailable"
    http_status = 503
    retry_after = 0  # seconds, when the other side has named them


class UnsupportedModelError(ChatplateError):
    """The checkpoint exists but cannot be run here. A verification reports this as `unsupported`."""

    code = "unsupported"
    http_status = 422


def summarize(error: BaseException) -> str:
    """A library's error in one short line, to quote as the cause of one of ours."""
    lines = str(error).strip().splitlines()
    return (lines[0] if lines else type(error).__name__)[:300].rstrip(".:")
