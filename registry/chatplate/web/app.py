"""The app factory."""

import secrets

from flask import Flask, Response, request
from werkzeug.middleware.proxy_fix import ProxyFix

from chatplate.db.models import Secret
from chatplate.db.store import Store, lock_or_create
from chatplate.services.registry import Registry
from chatplate.web import health
from chatplate.web.api.app import create_api
from chatplate.web.dashboard import site
from chatplate.web.limits import RateLimiter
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
    registry = registry or Registry()
    app = create_api(registry)
    app.secret_key = _secret_key(registry.store)
    site.install(app)
    app.register_blueprint(health.routes)
    app.after_request(_finish)
    behind_proxies = ProxyFix(app.wsgi_app, x_for=0, x_proto=registry.settings.proxies)
    cache = LookupCache(behind_proxies, registry.store, _SECURITY_HEADERS)
    app.extensions.update(lookup_cache=cache, rate_limiter=RateLimiter(registry.settings))
    app.wsgi_app = cache  # type: ignore[method-assign]
    return app


def _secret_key(store: Store) -> str:
    """The key that signs cookies. It is in the store, which is all that web processes on several machines share."""
    with store.write() as session:
        return lock_or_create(session, Secret, {"name": "web"}, value=secrets.token_urlsafe(32)).value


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
