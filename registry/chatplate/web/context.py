"""What a view needs from the request: the registry, a read session, and who is asking."""

from flask import current_app, g, request
from sqlalchemy.orm import Session

from chatplate.services import tokens
from chatplate.services.registry import Registry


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


def authorize(scope: tokens.Scope) -> None:
    with registry().store.read() as own:  # not held open while the view writes
        tokens.authorize(own, request.authorization.token if request.authorization else None, scope)


def signed_in() -> bool:
    """Reads are public, but a token that is sent must be valid."""
    if request.authorization is None or request.authorization.type != "bearer":
        return False
    authorize("write")
    return True
