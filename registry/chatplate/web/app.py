"""The app factory."""

import gc

from flask import Flask, Response, request
from werkzeug.middleware.proxy_fix import ProxyFix

from chatplate.logs import start_logging
from chatplate.services.registry import Registry
from chatplate.web import health
from chatplate.web.api.app import create_api
from chatplate.web.dashboard import site
from chatplate.web.lookup_cache import LookupCache

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def create_app(registry: Registry | None = None) -> Flask:
    if registry is None:  # a server has started us, and this is its log
        start_logging((registry := Registry()).settings)
        gc.freeze()  # searching what is imported would stall a request for 90 ms now and then
    app = create_api(registry)
    site.install(app)
    app.register_blueprint(health.routes)
    app.after_request(_finish)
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
