"""Rate limits on the routes that render or queue work. Each web process keeps its own count."""

import ipaddress
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flask import current_app, request

from chatplate.errors import RateLimitError
from chatplate.web import context

TOKEN_FACTOR = 20  # how many times as much a caller with a token may do
REQUESTS_PER_SECOND_OF_WORK = 8  # a slow request counts as several
MAX_CALLERS = 50_000


class Allowances:
    """A token bucket for each caller, which holds a minute's worth."""

    def __init__(self) -> None:
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()
        self._lock = threading.Lock()

    def spend(self, key: str, per_minute: int, cost: float, *, on_credit: bool = False) -> None:
        with self._lock:
            left, then = self._buckets.get(key, (per_minute, now := time.monotonic()))
            left = min(per_minute, left + (now - then) * per_minute / 60)
            if left < cost and not on_credit:
                wait = math.ceil((cost - left) * 60 / per_minute)
                raise RateLimitError(f"The limit is {per_minute:,} such requests a minute.", retry_after=wait)
            self._buckets[key] = left - cost, now
            self._buckets.move_to_end(key)
            if len(self._buckets) > MAX_CALLERS:
                self._buckets.popitem(last=False)


def requests_per_minute() -> int:
    return context.registry().settings.rate_limit * (TOKEN_FACTOR if context.signed_in() else 1)


@contextmanager
def rate_limited() -> Iterator[None]:
    """Also a decorator for a view."""
    caller, per_minute = context.caller(), requests_per_minute()
    if caller and caller.token_id is None:
        yield
        return
    allowances: Allowances = current_app.extensions["allowances"]
    key = caller.actor if caller else _network()
    allowances.spend(key, per_minute, 1)
    started = time.monotonic()
    try:
        yield
    finally:
        extra = (time.monotonic() - started) * REQUESTS_PER_SECOND_OF_WORK - 1
        allowances.spend(key, per_minute, max(extra, 0), on_credit=True)


def _network() -> str:
    """One subscriber has a whole /64 of IPv6 addresses."""
    with suppress(ValueError):
        address = ipaddress.IPv6Address(request.remote_addr)
        return str(address.ipv4_mapped or ipaddress.IPv6Network((address, 64), strict=False))
    return str(request.remote_addr)
