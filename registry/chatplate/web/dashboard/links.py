"""Addresses that several pages link to."""

import os
import re
from typing import Any
from urllib.parse import quote, urlsplit, urlunsplit

from flask import redirect, request, url_for
from werkzeug import Response

from chatplate.db.models import Job, Version
from chatplate.web.context import registry

# A path of this site. A browser reads `//`, `/\` and `/<tab>/` as the start of another host.
_OWN_PATH = re.compile(r"/(?!/)[!-\[\]-~]*")


def checkpoint(hub_id: str, **query: Any) -> str:
    return url_for("pages.checkpoints.show", hub_id=hub_id, **query)


def on_hub(hub_id: str, commit: str | None = None) -> str:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return f"{endpoint}/{quote(hub_id)}" + (f"/tree/{quote(commit)}" if commit else "")


def web(url: str) -> str:
    """The URL if it is http or https, and else a link to nowhere."""
    return url if url.startswith(("https://", "http://")) else "#"


def public(path: str = "") -> str:
    """The site's address as others reach it, for text that is copied elsewhere."""
    return (registry().settings.public_url or request.host_url).rstrip("/") + path


def version(row: Version, **query: Any) -> str:
    return url_for("pages.collections.show", kind=row.kind, name=row.name, version=row.version, **query)


def request_again(job: Job, **changes: Any) -> str:
    """The form for a verification, filled in with all that this job was asked."""
    asked: dict[str, Any] = {
        "model": job.model,
        "revision": job.revision,
        "base": job.base,
        "template": job.template_version and job.template_version.reference,
        "tools": job.tool_set_version and job.tool_set_version.reference,
        "ignore_template": "on" if job.ignore_template else None,
    }
    return url_for("pages.verifications.new", **asked | changes)


def here() -> str:
    return quote(request.path) + (f"?{request.query_string.decode('latin-1')}" if request.query_string else "")


def this_page() -> str:
    """The path of this page or, after a form, of the page that it came from."""
    if request.method != "POST":
        return here()
    referrer = urlsplit(request.referrer or "/")
    path = request.form.get("next") or urlunsplit(("", "", referrer.path, referrer.query, ""))
    return path if _OWN_PATH.fullmatch(path) else "/"


def sign_in() -> str:
    """The sign-in page's address, which leads back here afterwards."""
    return url_for("pages.sign_in.show", next=page if (page := this_page()) != "/" else None)


def back_to(path: str) -> Response:
    return see(path if _OWN_PATH.fullmatch(path) else url_for("pages.home.show"))


def see(url: str) -> Response:
    return redirect(url, 303)
