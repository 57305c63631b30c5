"""The checks' results and the call format of each template, worked out once and stored by its hash."""

from contextlib import suppress
from functools import cache, lru_cache

from sqlalchemy import select

from chatplate.chat import catalogue
from chatplate.chat.checks.prober import STAND_IN_TOKENS
from chatplate.chat.checks.suite import CHECKS_VERSION, check_template
from chatplate.chat.shape import shape_of
from chatplate.chat.template import sha256_of
from chatplate.db.models import TemplateFacts
from chatplate.db.store import Store, lock_or_create
from chatplate.errors import TemplateError
from chatplate.schemas import Facts
from chatplate.tools.derive import UnknownCallFormatError, derive_call_format


@lru_cache(maxsize=256)
def facts_of(store: Store, source: str) -> Facts:
    """It may write, so call it outside any transaction that does."""
    key = {"sha256": sha256_of(source), "checks_version": CHECKS_VERSION}
    with store.read() as session:
        if stored := session.scalar(select(TemplateFacts.facts).filter_by(**key)):
            return Facts.model_validate_json(stored)
    facts = _work_out(source)
    if not any(finding.code == "template_limit" for finding in facts.findings):  # a busy machine may be to blame
        with store.write() as session:
            lock_or_create(session, TemplateFacts, key, facts=facts.model_dump_json())
    return facts


def _work_out(source: str) -> Facts:
    facts = Facts(**dict(check_template(source)))
    if not any(finding.code in ("syntax_error", "template_limit") for finding in facts.findings):
        with suppress(TemplateError):
            facts.format = _formats_by_turns().get(_turns(source))
        try:
            facts.call_format = derive_call_format(source, STAND_IN_TOKENS)
        except (UnknownCallFormatError, TemplateError) as error:
            facts.call_format_refusal = str(error)
    return facts


def _turns(source: str) -> tuple[str, str]:
    shape = shape_of(source, STAND_IN_TOKENS)
    return shape.header, shape.between


@cache
def _formats_by_turns() -> dict[tuple[str, str], str]:
    """Of those that differ only in their opening, the first stands for all."""
    return {_turns(one.template().source): name for name, one in reversed(catalogue.formats().items())}
