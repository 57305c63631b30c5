"""The values of the playground's fields: as they were sent, or loaded from the registry or the Hub."""

from contextlib import suppress
from typing import Any

from flask import request

from chatplate.chat.catalogue import formats
from chatplate.errors import ChatplateError, InvalidInputError, NotFoundError
from chatplate.hub import addresses, public_models
from chatplate.hub.public_models import PublicModel
from chatplate.services import jobs
from chatplate.services.answers import answers
from chatplate.services.history import histories
from chatplate.services.versions import TEMPLATES, TOOL_SETS
from chatplate.web.context import registry, session, signed_in
from chatplate.web.dashboard import inputs
from chatplate.web.dashboard.playground.examples import EXAMPLES, as_json

Fields = dict[str, Any]

DEFAULT_FORMAT = "chatml"
_EDITORS = ("source", "other", "messages", "tools", "variables")
_SWITCHES = ("generation_prompt", "prefill", "compare", "tokens")


def defaults() -> Fields:
    empty = dict.fromkeys((*_EDITORS, "tokenizer"), "") | dict.fromkeys(_SWITCHES, False)
    return empty | EXAMPLES["A question"] | {"source": formats()[DEFAULT_FORMAT].template().source}


def sent() -> Fields:
    texts = {name: inputs.editor_text(name) for name in _EDITORS}
    return texts | {name: name in request.form for name in _SWITCHES} | {"tokenizer": inputs.line("tokenizer")}


def named_in_query() -> Fields:
    """The values for what the query names, and no others."""
    fields: Fields = {}
    for name, load in (
        ("template", _template),
        ("verification", _verification),
        ("model", of_model),
        ("other", lambda other: {"other": TEMPLATES.get(session(), other).source, "compare": True}),
        ("tools", lambda tools: {"tools": TOOL_SETS.get(session(), tools).source}),
    ):
        fields |= load(text) if (text := inputs.line(name)) else {}
    return fields


def _template(reference: str) -> Fields:
    row = TEMPLATES.get(session(), reference)
    # An imported one's provenance is MODEL@COMMIT:FILE.
    model = addresses.parse((row.provenance or "").partition(":")[0]) if row.origin == "imported" else None
    return {"source": row.source, "tokenizer": f"{model.hub_id}@{model.revision or 'main'}" if model else ""}


def _verification(job_id: str) -> Fields:
    verification = jobs.get(session(), job_id, signed_in=signed_in()).verification
    if not verification:
        raise NotFoundError("This verification has no report yet. Open the playground without it.")
    report, revision, given = verification.report, verification.revision, verification.template_version
    source = report.template.source if report.template else given.source if given else revision.shipped_template
    if not source:
        raise NotFoundError("This verification has no template. Open the playground without it.")
    with suppress(ChatplateError):
        if not revision.model.restricted:
            return {"source": source, "tokenizer": public_models.load(revision.model.hub_id, revision.commit).reference}
    # Its tokenizer cannot be had. A template that writes eos_token ends its turns with it, so that is the stop.
    tokens = {"bos_token": (report.bos and report.bos.token) or "", "eos_token": next(iter(report.stop_tokens), "")}
    return {"source": source, "variables": as_json(tokens) if report.template else ""}


def of_model(text: str) -> Fields:
    """The fields for a Hub model: the template that it ships, or else the one that is verified for it."""
    model = public_model(text)
    templates = dict(model.templates) or _verified(*model.reference.split("@"))
    first = templates.pop("default", None) or templates.pop(min(templates))
    second = {"other": templates["tool_use"], "compare": True} if "tool_use" in templates else {}
    return {"source": first, "tokenizer": model.reference, **second}


def _verified(hub_id: str, commit: str) -> dict[str, str]:
    verdict = histories(session(), [hub_id], signed_in=False)[hub_id].at(commit)
    if verdict and (template := answers(registry().store, session(), [verdict])[0].template):
        return {"default": template.source}
    raise NotFoundError(f"{hub_id} ships no template, and none is verified for it. Verify it to find one.")


def public_model(text: str) -> PublicModel:
    if not (reference := addresses.parse(text)):
        raise InvalidInputError("Give a model on the Hub as owner/name, or by its address.")
    return public_models.load(*reference)
