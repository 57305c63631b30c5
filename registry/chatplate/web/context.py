"""What a view needs from the request: the registry, a read session, and who is asking."""

from flask import current_app, g, request
from sqlalchemy.orm import Session

from chatplate.schemas import Scope
from chatplate.services import tokens
from chatplate.services.registry import Registry
from chatplate.services.tokens import Caller

# Keys of the WSGI environment, which no header can set.
LOCAL_CALLER = "chatplate.local_caller"
REFUSAL = "chatplate.refusal"  # the error with which the server turned the request down


def registry() -> Registry:
    held: Registry = current_app.extensions["chatplate"]
    return held


def session() -> Session:
    if "session" not in g:
        g.session = registry().store.read()
    opened: Session = g.session
    return opened


def close_session(_: BaseException | None = None) -> None:
    if opened := g.pop("session", None):
        opened.close()


def caller() -> Caller | None:
    """Whose token the request has, or None. Reads are public, but a token that is sent must be valid."""
    if "caller" not in g:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        is_sent = scheme.lower() == "bearer"
        g.caller = request.environ.get(LOCAL_CALLER) or (_authenticate(token.strip()) if is_sent else None)
    known: Caller | None = g.caller
    return known


def _authenticate(token: str | None) -> Caller:
    with registry().store.read() as own:  # not held open while the view writes
        return tokens.authenticate(own, token)


def authorize(scope: Scope) -> Caller:
    known = caller() or _authenticate(None)
    known.require(scope)
    return known


def signed_in() -> bool:
    return caller() is not None
