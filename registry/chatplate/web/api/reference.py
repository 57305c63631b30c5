"""The OpenAPI document, and a page that shows it. spectree's own pages load scripts from other hosts."""

from functools import cache
from typing import Any

from flask import Blueprint, render_template

from chatplate.web.api.spec import api

routes = Blueprint("reference", __name__)

_PROBLEM = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}


def _with_prefix_items(node: Any) -> Any:
    """A copy with tuples' `items` as `prefixItems`: spectree writes a form that OpenAPI 3.1 no longer has."""
    if isinstance(node, dict):
        is_tuple = isinstance(node.get("items"), list)
        return {"prefixItems" if is_tuple and key == "items" else key: _with_prefix_items(node[key]) for key in node}
    return list(map(_with_prefix_items, node)) if isinstance(node, list) else node


@cache
def _document() -> dict[str, Any]:
    document: dict[str, Any] = _with_prefix_items(api.spec)
    for path, operations in document["paths"].items():
        for operation in operations.values():
            responses = operation["responses"]
            responses.pop("422", None)
            responses["4XX"] = {"description": "The cause, with a stable `code`.", "content": _PROBLEM}
            responses["503"] = {"description": "The store or the Hub did not answer.", "content": _PROBLEM}
            if path.endswith("/raw"):
                responses["200"]["content"] = {"text/plain": {"schema": {"type": "string"}}}
    return document


@routes.get("/openapi.json")
def openapi() -> dict[str, Any]:
    return _document()


@routes.get("/docs")
def docs() -> str:
    document, groups = _document(), dict[str, list[tuple[str, str, Any]]]()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            groups.setdefault(operation["tags"][0], []).append((method.upper(), path, operation))
    return render_template("api.html", groups=groups, schemas=document["components"]["schemas"])
