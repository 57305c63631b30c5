"""API tokens. Only a hash is stored; a token is random enough to need no salt."""

import secrets
from dataclasses import dataclass
from typing import get_args

from sqlalchemy import select
from sqlalchemy.orm import Session

from chatplate.chat.template import sha256_of
from chatplate.db.models import ApiToken, now
from chatplate.errors import ForbiddenError, NotFoundError, UnauthorizedError
from chatplate.schemas import Scope
from chatplate.services import audit
from chatplate.services.paging import MAX_CURSOR, Cursor, Page, paged

_SCOPES: tuple[str, ...] = get_args(Scope)  # each includes those before it


@dataclass(frozen=True)
class Caller:
    name: str
    scope: str
    token_id: int | None = None  # None for a command that was run beside the store

    @property
    def actor(self) -> str:
        return f"{self.name} (token {self.token_id})" if self.token_id else f"{self.name} (local)"

    def require(self, needed: Scope) -> None:
        if _SCOPES.index(self.scope) < _SCOPES.index(needed):
            raise ForbiddenError(
                f"This needs the {needed} scope. `chatplate tokens create NAME --scope {needed}` makes one."
            )


def create(session: Session, name: str, scope: Scope, actor: str) -> tuple[ApiToken, str]:
    token = f"chatplate_{secrets.token_urlsafe(32)}"
    session.add(row := ApiToken(name=name, scope=scope, sha256=sha256_of(token)))
    session.flush()
    audit.record(session, actor, "token.create", f"{name} (token {row.id})", scope)
    return row, token


def revoke(session: Session, token_id: int, actor: str) -> ApiToken:
    row = session.get(ApiToken, token_id) if token_id <= MAX_CURSOR else None
    if row is None:
        raise NotFoundError(f"No token has the id {token_id}. `chatplate tokens list` has the ids.")
    if row.revoked_at is None:
        row.revoked_at = now()
        audit.record(session, actor, "token.revoke", f"{row.name} (token {row.id})")
    return row


def listed(session: Session, cursor: Cursor) -> Page[ApiToken]:
    return paged(session, select(ApiToken), cursor, ApiToken.id)


def has_had_admin(session: Session) -> bool:
    return session.scalar(select(ApiToken.id).filter_by(scope="admin").limit(1)) is not None


def authenticate(session: Session, token: str | None) -> Caller:
    row = token and session.scalar(select(ApiToken).filter_by(sha256=sha256_of(token), revoked_at=None))
    if not row:
        raise UnauthorizedError(
            "Send a valid token as `Authorization: Bearer TOKEN`. `chatplate tokens create` makes one."
        )
    return Caller(row.name, row.scope, row.id)
