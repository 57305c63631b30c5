"""A browser's proof that it was given a token. It needs no secret setting and no table.

A ticket holds the token, masked with a pad that is drawn from the token's stored hash. So a stolen ticket does not
give the token away, and a copy of the store, which has only the hash, cannot make a ticket.
"""

import hashlib
import re
import secrets
from datetime import timedelta

from sqlalchemy.orm import Session

from chatplate.chat.template import sha256_of
from chatplate.db.models import ApiToken, now
from chatplate.errors import UnauthorizedError
from chatplate.services import tokens
from chatplate.services.tokens import Caller

LIFETIME = timedelta(days=7)
_TICKET = re.compile(r"(?P<head>(?P<id>[0-9]{1,9})\.(?P<ends>[0-9]{1,12})\.[0-9a-f]{32})\.(?P<masked>(?:[0-9a-f]{2})+)")


def issue(session: Session, token: str) -> str:
    caller = tokens.authenticate(session, token)
    head = f"{caller.token_id}.{int((now() + LIFETIME).timestamp())}.{secrets.token_hex(16)}"
    return f"{head}.{_mask(token.encode(), sha256_of(token), head).hex()}"


def holder(session: Session, ticket: str) -> Caller | None:
    """None when the ticket has run out or was altered, or its token is revoked."""
    parts = _TICKET.fullmatch(ticket)
    if not parts or int(parts["ends"]) < now().timestamp() or not (row := session.get(ApiToken, int(parts["id"]))):
        return None
    # Any change to the head gives another pad, and so no token.
    token = _mask(bytes.fromhex(parts["masked"]), row.sha256, parts["head"])
    try:
        return tokens.authenticate(session, token.decode("latin-1"))
    except UnauthorizedError:
        return None


def _mask(data: bytes, key: str, head: str) -> bytes:
    pad = hashlib.shake_256(f"{key}.{head}".encode()).digest(len(data))
    return bytes(byte ^ other for byte, other in zip(data, pad, strict=True))
