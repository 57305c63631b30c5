"""Addresses that several pages link to."""

import os
import re
from typing import Any
from urllib.parse import quote

from flask import redirect, request, url_for
from werkzeug import Response

from chatplate.web.context import registry

# A path of this site. A browser reads `//`, `/\` and `/<tab>/` as the start of another host.
_OWN_PATH = re.compile(r"/(?!/)[!-\[\]-~]*")


def checkpoint(hub_id: str, **query: Any) -> str:
    return url_for("pages.checkpoints.show", hub_id=hub_id, **query)


def on_hub(hub_id: str, commit: str | None = None) -> str:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return f"{endpoint}/{quote(hub_id)}" + (f"/tree/{quote(commit)}" if commit else "")


def web(url: str) -> str:
    """An address that the Hub gave us. Any but a web page's leads nowhere."""
    return url if url.startswith(("https://", "http://")) else "#"


def public(path: str = "") -> str:
    """As others reach it, for what is copied elsewhere."""
    return (registry().settings.public_url or request.host_url).rstrip("/") + path


def sign_in() -> str:
    """It leads back here. The answer to a form has no address to return to."""
    here = quote(request.path) + (f"?{request.query_string.decode('latin-1')}" if request.query_string else "")
    return url_for("pages.sign_in.show", next=here if request.method == "GET" and here != "/" else None)


def back_to(path: str) -> Response:
    return see(path if _OWN_PATH.fullmatch(path) else url_for("pages.home.show"))


def see(url: str) -> Response:
    return redirect(url, 303)
