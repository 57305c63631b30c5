"""Signing in with an API token, and out again."""

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from chatplate.errors import UnauthorizedError
from chatplate.web.dashboard import links, visitors
from chatplate.web.limits import rate_limited

routes = Blueprint("sign_in", __name__)


@routes.get("/sign-in")
def show() -> str:
    return render_template("sign_in.html")


@routes.post("/sign-in")
@visitors.form(None)
@rate_limited()
def enter() -> ResponseReturnValue:
    try:
        visitors.sign_in(request.form.get("token", "").strip())
    except UnauthorizedError:
        error = "This is not a token of this registry, or it was revoked. Paste all of it, from chatplate_ on."
        return render_template("sign_in.html", error=error), 403
    return links.back_to(request.form.get("next", ""))


@routes.post("/sign-out")
@visitors.form(None)
def leave() -> ResponseReturnValue:
    visitors.forget()
    return links.back_to("/")
