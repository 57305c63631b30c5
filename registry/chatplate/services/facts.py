"""The checks' results and the call format of each template, computed once and stored by its hash."""

from functools import lru_cache

from chatplate.chat.checks.findings import CHECKS_VERSION
from chatplate.chat.template import sha256_of
from chatplate.db.plain import Reader, query
from chatplate.errors import TemplateError, UnavailableError
from chatplate.schemas import Facts


@lru_cache(maxsize=256)
def facts_of(store: Reader, source: str) -> Facts:
    """Returns a template's findings and call format. It may write, so call it outside any transaction that does."""
    key = {"sha256": sha256_of(source), "checks_version": CHECKS_VERSION}
    if stored := query(
        store, "SELECT facts FROM template_facts WHERE sha256 = ? AND checks_version = ?", *key.values()
    ):
        return Facts.model_validate_json(stored[0].facts)
    if not store.may_wait:
        raise UnavailableError("This template has yet to be checked.")

    from chatplate.db.models import TemplateFacts  # slow to import, and most reads end above
    from chatplate.db.store import lock_or_create

    facts = _compute(source)
    if not any(finding.code == "template_limit" for finding in facts.findings):  # a busy machine may be to blame
        with store.write() as session:
            lock_or_create(session, TemplateFacts, key, facts=facts.model_dump_json())
    return facts


def _compute(source: str) -> Facts:
    from chatplate.chat.checks.prober import STAND_IN_TOKENS
    from chatplate.chat.checks.suite import check_template
    from chatplate.tools.derive import UnknownCallFormatError, derive_call_format

    facts = Facts(**dict(check_template(source)))
    if not any(finding.code in ("syntax_error", "template_limit") for finding in facts.findings):
        try:
            facts.call_format = derive_call_format(source, STAND_IN_TOKENS)
        except (UnknownCallFormatError, TemplateError) as error:
            facts.call_format_refusal = str(error)
    return facts
