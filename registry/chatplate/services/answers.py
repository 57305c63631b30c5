"""Builds a lookup's answer: the verdict, the template, its stop tokens and the code that serves the model."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from chatplate.chat.checks.findings import refusal_for
from chatplate.chat.template import Template
from chatplate.db.plain import Reader, Source, query
from chatplate.errors import InvalidInputError
from chatplate.packaging import Packaging
from chatplate.report import BosRule, Report, ToolsVerdict, Verdict
from chatplate.schemas import Facts, Lookup, LookupRequest, Original, Usage
from chatplate.services import history
from chatplate.services.facts import facts_of
from chatplate.services.history import VerdictRow, histories
from chatplate.snippets import Snippets
from chatplate.tools.call_format import CallFormat
from chatplate.tools.response_template import response_template

MAX_TEMPLATE_CHARS = 20_000_000  # in one answer: 1,000 of the vendors' longest


class _AnyReport(BaseModel):
    """The fields of any stored report that a lookup serves."""

    tools_verdict: ToolsVerdict | None = None


class _VerifiedReport(_AnyReport):
    """The fields of a `verified` report that a lookup serves."""

    template: Template
    confidence: float | None = None
    stop_tokens: list[str]
    stop_token_ids: list[int | None] | None = None
    bos: BosRule | None = None
    packaging: Packaging = Packaging()


def look_up(store: Reader, hub_id: str, revision: str | None, *, signed_in: bool) -> Lookup:
    return answers(store, store, [history.look_up(store, hub_id, revision, signed_in=signed_in)])[0]


def look_up_many(store: Reader, request: LookupRequest, *, signed_in: bool) -> list[Lookup]:
    """Answers lookups in order. A model with no verdict has the status `unknown`."""
    asked = [one.partition("@")[::2] if isinstance(one, str) else (one.model, one.revision) for one in request.models]
    by_model = histories(store, {model for model, _ in asked}, signed_in=signed_in)
    rows = [by_model[model].at(revision) for model, revision in asked]
    known = iter(answers(store, store, list(filter(None, rows))))
    pairs = zip(asked, rows, strict=True)
    return [next(known) if row else Lookup(model=model, status="unknown") for (model, _), row in pairs]


def answers(store: Reader, source: Source, rows: Sequence[VerdictRow]) -> list[Lookup]:
    """The answer for each verdict. Reports are read through `source`, and templates' checks through `store`."""
    reports = _read_reports(source, rows)
    served = [report for row in rows if isinstance(report := reports[row.id], _VerifiedReport)]
    if sum(len(one.template.source) for one in served) > MAX_TEMPLATE_CHARS:
        raise InvalidInputError("These models' templates are too long for one answer. Ask for fewer.", code="too_large")
    originals = _originals(source, rows)
    return [_answer(store, row, reports[row.id], originals.get(row.id)) for row in rows]


def _originals(source: Source, rows: Sequence[VerdictRow]) -> dict[int, Original]:
    """The original of each quantized checkpoint that could not be run, by verification id."""
    names = {row.id: row.quantized_from for row in rows if row.quantized_from and row.verdict == Verdict.UNSUPPORTED}
    known = histories(source, set(names.values()), signed_in=False) if names else {}
    verdicts = {name: found.verdict for name, one in known.items() if (found := one.at(None))}
    return {
        key: Original(model=name, verdict=verdicts.get(name), lookup=f"/api/v1/models/{name}/template")
        for key, name in names.items()
    }


def refusals(store: Reader, source: Source, verdicts: Iterable[VerdictRow]) -> dict[int, str]:
    """Why the lookup refuses to serve some `verified` verdicts, by id. Each needs only `id` and `verdict`."""
    reports = _read_reports(source, [one for one in verdicts if one.verdict == Verdict.VERIFIED])
    facts = {
        key: facts_of(store, one.template.source) for key, one in reports.items() if isinstance(one, _VerifiedReport)
    }
    return {key: refusal for key, one in facts.items() if (refusal := _refusal(one))}


def served_report(store: Reader, report: Report) -> dict[str, Any]:
    """A stored report as JSON data. Where the lookup refuses its template, it is withheld here too."""
    served = report.model_dump(mode="json")
    if report.template and (refusal := _refusal(facts_of(store, report.template.source))):
        served |= {"verdict": Verdict.INCONCLUSIVE, "template": None, "refusal": refusal}
    return served


def _read_reports(source: Source, verdicts: Sequence[VerdictRow]) -> dict[int, _AnyReport]:
    rows = query(
        source, "SELECT id, verdict, evidence FROM verifications WHERE id IN (?)", [one.id for one in verdicts]
    )
    return {
        key: (_VerifiedReport if verdict == Verdict.VERIFIED else _AnyReport).model_validate_json(evidence)
        for key, verdict, evidence in rows
    }


def _refusal(facts: Facts) -> str | None:
    """Why a verified template is not served: a stored verdict can be older than the security checks."""
    refusal = refusal_for(facts.security_findings)
    return refusal and f"{refusal} Verify the checkpoint again to look for a clean one."


def _answer(store: Reader, row: VerdictRow, served: _AnyReport, original: Original | None) -> Lookup:
    lookup = Lookup(
        model=row.hub_id,
        status="shipped" if row.shipped_sha256 else "base_model" if row.verdict == Verdict.NOT_CHAT else "unknown",
        verdict=row.verdict,
        quantized_from=original,
        verifier_version=row.verifier_version,
        revision=row.commit,
        head=row.head,
        moved_on=row.commit != row.head,
        ships_template=bool(row.shipped_sha256),
        shipped_sha256=row.shipped_sha256,
        evidence=f"/api/v1/verifications/{row.job_id}",
    )
    if not isinstance(served, _VerifiedReport):
        return lookup.model_copy(update=dict(served))
    facts = facts_of(store, served.template.source)
    if refusal := _refusal(facts):
        return lookup.model_copy(update={"verdict": Verdict.INCONCLUSIVE, "refusal": refusal})
    calls = facts.call_format
    return lookup.model_copy(
        update={
            **{key: value for key, value in served if key != "packaging"},
            "status": "shipped" if row.subject == "shipped" else "verified",
            "capabilities": facts.capabilities,
            "call_format": calls,
            "response_template": _response_template(calls, tuple(served.stop_tokens)) if calls else None,
            "usage": _usage(row, served),
        }
    )


@lru_cache(maxsize=256)
def _response_template(call_format: CallFormat, stops: tuple[str, ...]) -> dict[str, object]:
    return response_template(call_format, stops)


def _usage(row: VerdictRow, served: _VerifiedReport) -> Usage:
    """The code that runs the model, with the template from `/template/raw` saved as chat_template.jinja."""
    lines = Snippets(row.hub_id, row.commit, served.stop_tokens, served.stop_token_ids, served.packaging)
    return Usage(transformers=lines.transformers(), vllm=lines.vllm(), llama_cpp=lines.llama_cpp())
