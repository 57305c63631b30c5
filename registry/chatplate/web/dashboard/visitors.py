"""Who is looking at a page, and whether a form that comes in is one that we gave them."""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from functools import wraps
from typing import Any

from flask import Response, g, request

from chatplate.errors import ForbiddenError, UnauthorizedError
from chatplate.schemas import Scope
from chatplate.services import sign_ins
from chatplate.services.tokens import Caller
from chatplate.web import context
from chatplate.web.api.spec import View


def _is_https() -> bool:
    """A proxy may have ended the TLS without our knowing."""
    public_url = context.registry().settings.public_url or ""
    return request.is_secure or f"{public_url}/".startswith(f"https://{request.host}/")


def _cookie_name() -> str:
    # With this prefix, a browser takes the cookie from no other host.
    return "__Host-chatplate" if _is_https() else "chatplate"


def _cookie() -> str:
    """A ticket, or for someone who is not signed in, only a random text that their forms are tied to."""
    value: str = g.get("new_cookie") or request.cookies.get(_cookie_name(), "")
    return value


def recognize() -> None:
    """The API never learns of this: its callers are known by their header alone."""
    if request.endpoint != "static" and (ticket := _cookie()):
        with context.registry().store.read() as session:
            g.visitor = sign_ins.holder(session, ticket)


def visitor() -> Caller | None:
    known: Caller | None = g.get("visitor")
    return known


def may(scope: Scope) -> bool:
    try:
        _require(scope)
    except (UnauthorizedError, ForbiddenError):
        return False
    return True


def _require(scope: Scope) -> None:
    if not (known := visitor()):
        raise UnauthorizedError(f"Sign in first, with a token that has the {scope} scope.")
    known.require(scope)


def sign_in(token: str) -> None:
    g.new_cookie = sign_ins.issue(context.session(), token)


def forget() -> None:
    g.new_cookie = secrets.token_urlsafe(24)


def csrf_token() -> str:
    if not _cookie():
        forget()
    return hashlib.sha256(f"csrf.{_cookie()}".encode()).hexdigest()


def save_cookie(response: Response) -> Response:
    if value := g.get("new_cookie"):
        # Lax, so that a link from a pull request arrives signed in.
        response.set_cookie(_cookie_name(), value, sign_ins.LIFETIME, secure=_is_https(), httponly=True, samesite="Lax")
    return response


def form(needs: Scope | None) -> Callable[[View], View]:
    """For a view that takes a form. `needs` is None for one that anyone may send."""

    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(**arguments: Any) -> Any:
            if needs:
                _require(needs)
            # Another port or subdomain can set our cookie, but cannot hide where its form came from.
            is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
            if is_foreign or not hmac.compare_digest(request.form.get("csrf", "").encode(), csrf_token().encode()):
                raise ForbiddenError(
                    "This form is out of date, or came from another site. Allow cookies, reload its page, and "
                    "send it again.",
                    code="csrf",
                )
            return view(**arguments)

        vars(guarded)["needs"] = needs
        return guarded

    return decorate
