"""API tokens. Only a hash is stored; a token is random enough to need no salt."""

import secrets
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from chatplate.chat.template import sha256_of
from chatplate.db.models import ApiToken
from chatplate.errors import ForbiddenError, UnauthorizedError

Scope = Literal["write", "admin"]


def create(session: Session, name: str, scope: Scope) -> str:
    token = f"chatplate_{secrets.token_urlsafe(32)}"
    session.add(ApiToken(name=name, scope=scope, sha256=sha256_of(token)))
    return token


def has_admin(session: Session) -> bool:
    return session.scalar(select(ApiToken.id).filter_by(scope="admin").limit(1)) is not None


def authorize(session: Session, token: str | None, needed: Scope) -> None:
    scope = token and session.scalar(select(ApiToken.scope).filter_by(sha256=sha256_of(token)))
    if not scope:
        raise UnauthorizedError(
            "Send a valid token as `Authorization: Bearer TOKEN`. `chatplate tokens create` makes one."
        )
    if needed == "admin" and scope != "admin":
        raise ForbiddenError("This needs an admin token. `chatplate tokens create NAME --scope admin` makes one.")
