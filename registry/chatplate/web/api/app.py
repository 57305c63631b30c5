"""The REST API alone, with no pages. The web app adds those; a command on the local store does without them."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Flask
from flask.json.provider import DefaultJSONProvider

from chatplate.services.registry import Registry
from chatplate.services.tokens import Caller
from chatplate.services.version_reads import publish_catalogue
from chatplate.web import context, problems
from chatplate.web.api import spec

PREFIX = "/api/v1"
MAX_REQUEST_BYTES = 4 * 2**20
MODULES = ("models", "versions", "rendering", "verifications", "proposals", "bot", "admin", "reference")
# A module builds its routes' JSON schemas when it is imported, so the commonest commands load only their own.
_MODULE_OF = {"hashes": "models", "templates": "versions", "tools": "versions"}


class OrderedJson(DefaultJSONProvider):
    sort_keys = False  # the order of a tool's keys changes prompts


def create_api(registry: Registry, modules: Iterable[str] = MODULES) -> Flask:
    app = Flask("chatplate.web", template_folder="dashboard/templates", static_folder="dashboard/static")
    app.json = OrderedJson(app)
    app.config["MAX_CONTENT_LENGTH"] = app.config["MAX_FORM_MEMORY_SIZE"] = MAX_REQUEST_BYTES
    app.extensions["chatplate"] = registry
    publish_catalogue(registry.store)
    for name in modules:
        app.register_blueprint(import_module(f"chatplate.web.api.{name}").routes, url_prefix=PREFIX)
    app.before_request(spec.guard)
    app.teardown_appcontext(context.close_session)
    app.register_error_handler(Exception, problems.respond)
    return app


def local_api(registry: Registry, caller: Caller) -> WSGIApplication:
    """The API for a client in this process, where every request is the caller's and needs no token."""
    app_for = cache(lambda module: create_api(registry, [module] if module else MODULES))

    def answer(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        area = environ["PATH_INFO"].removeprefix(f"{PREFIX}/").partition("/")[0]
        return app_for(_MODULE_OF.get(area))({**environ, context.LOCAL_CALLER: caller}, start_response)

    return answer
