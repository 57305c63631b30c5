"""The dashboard's sign-in cookie, scopes and CSRF protection."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from flask import Flask, g, request, session
from flask.sessions import SecureCookieSessionInterface
from flask_wtf.csrf import generate_csrf, validate_csrf
from wtforms import ValidationError

from chatplate.errors import ChatplateError, ForbiddenError, UnauthorizedError
from chatplate.schemas import Scope
from chatplate.services import sign_ins
from chatplate.services.tokens import Caller
from chatplate.web import context
from chatplate.web.api.spec import View


class _Cookies(SecureCookieSessionInterface):
    """Flask's sessions, for a site that may be reached both over HTTP and through a proxy that ends TLS."""

    def get_cookie_secure(self, app: Flask) -> bool:
        public_url = context.registry().settings.public_url or ""
        return request.is_secure or f"{public_url}/".startswith(f"https://{request.host}/")

    def get_cookie_name(self, app: Flask) -> str:
        # With this prefix, a browser takes the cookie from no other host.
        return "__Host-chatplate" if self.get_cookie_secure(app) else "chatplate"


def install(app: Flask) -> None:
    app.session_interface = _Cookies()
    app.config.update(
        PERMANENT_SESSION_LIFETIME=sign_ins.LIFETIME,
        SESSION_COOKIE_SAMESITE="Lax",  # so that a link from a pull request arrives signed in
        SESSION_REFRESH_EACH_REQUEST=False,
        WTF_CSRF_TIME_LIMIT=None,  # a form lasts as long as its session
    )
    app.jinja_env.globals.update(visitor=visitor, may=may, csrf_token=generate_csrf)


def visitor() -> Caller | None:
    """Who is signed in by cookie, or None. The API never asks this: its callers are known by their header alone."""
    if "visitor" not in g:
        g.visitor = None  # also for the error page, should the store fail
        if session_id := session.get("id"):
            with context.registry().store.read() as reading:
                g.visitor = sign_ins.holder(reading, session_id)
    known: Caller | None = g.visitor
    return known


def may(scope: Scope) -> bool:
    try:
        _require(scope)
    except (UnauthorizedError, ForbiddenError):
        return False
    return True


def _require(scope: Scope) -> None:
    if not (known := visitor()):
        raise UnauthorizedError(f"You are not signed in, or your sign-in has ended. This needs the {scope} scope.")
    known.require(scope)


def sign_in(token: str) -> None:
    with context.registry().store.write() as writing:
        session_id = sign_ins.start(writing, token)
    sign_out()
    session["id"], session.permanent = session_id, True


def sign_out() -> None:
    if session_id := session.get("id"):
        with context.registry().store.write() as writing:
            sign_ins.end(writing, session_id)
    session.clear()


def form(needs: Scope | None, page: View | None = None) -> Callable[[View], View]:
    """Guards a view that takes a form. `needs` is None for one that anyone may send.

    `page` is the view that shows the form. It answers a refusal, which it finds in `g.refusal`, with what was typed.
    """

    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(**arguments: Any) -> Any:
            # Another port or subdomain can set our cookie, but cannot hide where its form came from.
            if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
                raise _stale_form()
            try:
                if needs:
                    _require(needs)
                _check_csrf()
                return view(**arguments)
            except ChatplateError as error:
                g.refusal = error
                with suppress(ChatplateError):  # what the form was about may be gone, or hidden now
                    if page:
                        return page(**arguments), error.http_status
                raise

        vars(guarded)["needs"] = needs  # or the API's guard refuses it
        return guarded

    return decorate


def _check_csrf() -> None:
    try:
        validate_csrf(request.form.get("csrf"))
    except ValidationError:
        raise _stale_form() from None


def _stale_form() -> ForbiddenError:
    message = "This form is out of date, or came from another site. Allow cookies, and send it again from its page."
    return ForbiddenError(message, code="csrf")
