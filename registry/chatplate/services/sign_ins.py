"""Browser sessions. The cookie holds a random id and the store its hash, so neither gives a token or a session away."""

import secrets
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from chatplate.chat.template import sha256_of
from chatplate.db.models import ApiToken, SignIn, now
from chatplate.services import tokens
from chatplate.services.tokens import Caller

LIFETIME = timedelta(days=7)


def start(session: Session, token: str) -> str:
    """Returns the id of a new session for this API token."""
    caller, session_id = tokens.authenticate(session, token), secrets.token_urlsafe(32)
    session.execute(delete(SignIn).where(SignIn.created_at < now() - LIFETIME))
    session.add(SignIn(token_id=caller.token_id, sha256=sha256_of(session_id)))
    return session_id


def holder(session: Session, session_id: str) -> Caller | None:
    """Who is signed in with this id. None when the session has ended or run out, or its token is revoked."""
    is_live = SignIn.sha256 == sha256_of(session_id), SignIn.created_at > now() - LIFETIME
    token = session.scalar(select(ApiToken).filter_by(revoked_at=None).join(SignIn).where(*is_live))
    return Caller(token.name, token.scope, token.id) if token else None


def end(session: Session, session_id: str) -> None:
    session.execute(delete(SignIn).filter_by(sha256=sha256_of(session_id)))
