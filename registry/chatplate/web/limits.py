"""Rate limits on the routes that render or queue work. With Redis as the broker, all web processes share the counts."""

import ipaddress
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.util import find_spec
from typing import Any
from wsgiref.types import WSGIEnvironment

from flask import current_app, request

from chatplate.errors import InvalidInputError, RateLimitError, summarize
from chatplate.settings import Settings
from chatplate.web import context
from chatplate.web.api.spec import View

TOKEN_FACTOR = 20  # how many times as much a caller with a token may do
REQUESTS_PER_SECOND_OF_WORK = 8  # a slow request counts as several
REDIS_TIMEOUT_SECONDS = 0.5
REDIS_RETRY_SECONDS = 10

logger = logging.getLogger(__name__)


class RateLimiter:
    def __init__(self, settings: Settings) -> None:
        from limits.storage import MemoryStorage, RedisStorage  # slow to import, and a local command has no limits
        from limits.strategies import FixedWindowRateLimiter

        self._own = self._shared = FixedWindowRateLimiter(MemoryStorage())
        self._shared_from = 0.0
        if (url := settings.broker_url or "").startswith(("redis://", "rediss://")):
            if not find_spec("redis"):
                raise InvalidInputError("CHATPLATE_BROKER_URL is Redis. Install Chatplate with its redis extra.")
            timeouts: dict[str, Any] = dict.fromkeys(
                ("socket_timeout", "socket_connect_timeout"), REDIS_TIMEOUT_SECONDS
            )
            self._shared = FixedWindowRateLimiter(RedisStorage(url, wrap_exceptions=True, **timeouts))

    def count(self, key: str, per_minute: int, cost: int) -> int:
        """Counts a request, even past the limit. Returns the seconds to wait, or 0 within the limit."""
        from limits import RateLimitItemPerMinute
        from limits.errors import StorageError

        limit = RateLimitItemPerMinute(per_minute, namespace="chatplate")
        limiter = self._shared if time.monotonic() >= self._shared_from else self._own
        try:
            if limiter.hit(limit, key, cost=cost):
                return 0
            return max(math.ceil(limiter.get_window_stats(limit, key).reset_time - time.time()), 1)
        except StorageError as error:  # the service works while its broker is down
            cause = summarize(error.storage_error)
            logger.warning("Redis did not answer, so each process counts requests alone", extra={"cause": cause})
            self._shared_from = time.monotonic() + REDIS_RETRY_SECONDS
            return self.count(key, per_minute, cost)


def requests_per_minute() -> int:
    return context.registry().settings.rate_limit * (TOKEN_FACTOR if context.signed_in() else 1)


def rate_limited(allowance: str = "work") -> Callable[[View], View]:
    """Decorates a view. Views that name the same allowance share it. The server runs these in its slow pool."""

    def decorate(view: View) -> View:
        @wraps(view)
        def limited(**arguments: Any) -> Any:
            caller, per_minute = context.caller(), requests_per_minute()
            if caller and caller.token_id is None:
                return view(**arguments)
            limiter: RateLimiter = current_app.extensions["rate_limiter"]
            who = caller.token_id if caller else caller_address(request.environ, context.registry().settings.proxies)
            if wait := limiter.count(key := f"{allowance}/{who}", per_minute, 1):
                raise RateLimitError(f"The limit is {per_minute:,} such requests a minute.", retry_after=wait)
            started = time.monotonic()
            try:
                return view(**arguments)
            finally:
                if (extra := round((time.monotonic() - started) * REQUESTS_PER_SECOND_OF_WORK) - 1) > 0:
                    limiter.count(key, per_minute, extra)

        vars(limited)["is_slow"] = True
        return limited

    return decorate


def caller_address(environ: WSGIEnvironment, proxies: int) -> str:
    """The client's address as our outermost proxy saw it. For IPv6, the /64 network that one subscriber has."""
    forwarded = environ.get("HTTP_X_FORWARDED_FOR", "").split(",")
    address: str = (forwarded[-proxies].strip() if 0 < proxies <= len(forwarded) else "") or environ["REMOTE_ADDR"]
    if ":" in address:
        with suppress(ValueError):
            parsed = ipaddress.IPv6Address(address)
            return str(parsed.ipv4_mapped or ipaddress.IPv6Network((parsed, 64), strict=False))
    return address
