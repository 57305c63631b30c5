"""The app factory."""

from flask import Flask, Response, request
from flask.json.provider import DefaultJSONProvider
from werkzeug.middleware.proxy_fix import ProxyFix

from chatplate.services.publishing import publish_catalogue
from chatplate.services.registry import Registry
from chatplate.web import context, health, problems
from chatplate.web.api import admin, bot, models, proposals, reference, rendering, spec, verifications, versions
from chatplate.web.dashboard.views import pages
from chatplate.web.limits import Allowances
from chatplate.web.lookup_cache import LookupCache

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
    app.extensions["allowances"] = Allowances()
    publish_catalogue(registry.store)

    app.register_blueprint(pages)
    app.register_blueprint(health.routes)
    for module in (models, versions, rendering, verifications, proposals, bot, admin, reference):
        app.register_blueprint(module.routes, url_prefix="/api/v1")
    app.before_request(spec.guard)
    app.after_request(_finish)
    app.teardown_appcontext(context.close_session)
    app.register_error_handler(Exception, problems.respond)
    behind_proxies = ProxyFix(app.wsgi_app, x_for=registry.settings.proxies, x_proto=registry.settings.proxies)
    app.wsgi_app = LookupCache(behind_proxies, registry.store)  # type: ignore[method-assign]
    return app


def _finish(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    if request.path.startswith("/api/") and request.method in ("GET", "HEAD"):
        response.headers.setdefault(
            "Cache-Control", "private, no-cache" if "Authorization" in request.headers else "no-cache"
        )
        if response.status_code == 200:
            response.add_etag()
            if request.if_none_match.contains_weak(response.get_etag()[0] or ""):
                response.status_code = 304
    return response
