"""Signing in with an API token, and out again."""

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from chatplate.errors import ForbiddenError, UnauthorizedError
from chatplate.web.dashboard import links, visitors
from chatplate.web.limits import rate_limited

routes = Blueprint("sign_in", __name__)


@routes.get("/sign-in")
def show() -> str:
    return render_template("sign_in.html")


@routes.post("/sign-in")
@visitors.form(None, show)
@rate_limited()
def enter() -> ResponseReturnValue:
    try:
        visitors.sign_in(request.form.get("token", "").strip())
    except UnauthorizedError:
        message = "This is not a token of this registry, or it was revoked. Paste all of it, from chatplate_ on."
        raise ForbiddenError(message) from None
    return links.back_to(request.form.get("next", ""))


@routes.post("/sign-out")
@visitors.form(None)
def leave() -> ResponseReturnValue:
    visitors.sign_out()
    return links.back_to("/")
