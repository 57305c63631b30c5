"""The app factory."""

from flask import Flask, Response
from flask.json.provider import DefaultJSONProvider
from sqlalchemy import select

from chatplate.services.registry import Registry
from chatplate.services.versions import publish_catalogue
from chatplate.web import context, problems
from chatplate.web.api import models, proposals, spec, verifications, versions
from chatplate.web.dashboard.views import pages

MAX_REQUEST_BYTES = 4 * 2**20
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class OrderedJson(DefaultJSONProvider):
    sort_keys = False  # the order of a tool's keys changes prompts


def create_app(registry: Registry | None = None) -> Flask:
    app = Flask(__name__, template_folder="dashboard/templates", static_folder="dashboard/static")
    app.json = OrderedJson(app)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.extensions["chatplate"] = registry = registry or Registry()
    publish_catalogue(registry.store)

    app.register_blueprint(pages)
    for module in (models, proposals, verifications, versions):
        app.register_blueprint(module.routes, url_prefix="/api/v1")
    # Not `api.register`: spectree's own pages load scripts from other hosts.
    app.add_url_rule("/api/v1/openapi.json", "openapi", lambda: spec.api.spec)
    app.before_request(spec.guard_writes)
    app.teardown_appcontext(context.close_session)
    app.register_error_handler(Exception, problems.respond)

    @app.get("/healthz")
    def alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    def ready() -> dict[str, str]:
        context.session().execute(select(1))
        return {"status": "ok"}

    @app.after_request
    def secure(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response

    return app
