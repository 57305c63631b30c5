"""Caveats shown beside a verdict that is superseded, yanked, unsafe or not about the shipped template."""

from collections.abc import Iterable

from chatplate.db.models import Revision, Verification, Version
from chatplate.report import Verdict
from chatplate.services import answers
from chatplate.services.history import History, VerdictRow, histories
from chatplate.web.context import registry, session, signed_in

UNSAFE = "security finding"


def _histories(revisions: Iterable[Revision]) -> dict[str, History]:
    return histories(session(), {revision.model.key for revision in revisions}, signed_in=signed_in())


def refusals(verdicts: Iterable[VerdictRow | Verification | None]) -> dict[int, str]:
    return answers.refusals(registry().store, session(), filter(None, verdicts))


def shipped_test(history: History, commit: str) -> VerdictRow | None:
    """The latest test of the template that this commit ships, even if another template's verdict is current."""
    return next((row for row in history.rows if row.commit == commit and row.subject == "shipped"), None)


def ships_mismatch(history: History, commit: str) -> bool:
    return (test := shipped_test(history, commit)) is not None and test.verdict == Verdict.MISMATCH


def ships_another(verification: Verification) -> bool:
    """Whether the checkpoint ships another template than the one that was verified."""
    if verification.subject == "shipped" or not (shipped := verification.revision.shipped_sha256):
        return False
    return (template := verification.report.template) is not None and template.sha256 != shipped


def of_results(verifications: Iterable[Verification | None]) -> dict[int, str]:
    """A caveat, by id, for each verification that is not simply its checkpoint's current verdict."""
    tests = list(filter(None, verifications))
    by_model = _histories(test.revision for test in tests)
    caveats = {test.id: caveat for test in tests if (caveat := _of_result(test, by_model[test.revision.model.key]))}
    return caveats | dict.fromkeys(refusals(tests), UNSAFE)


def _of_result(test: Verification, history: History) -> str | None:
    commit = test.revision.commit
    current = history.current(commit)
    if any(row.id == test.id and row.yanked_at for row in history.rows):
        return "template yanked"
    if not current or current.id != test.id:
        if test.subject == "given" and test.verdict != Verdict.VERIFIED:
            return "not its own template"
        of_shipped = shipped_test(history, commit)
        if not (of_shipped and of_shipped.id == test.id and test.verdict == Verdict.MISMATCH):
            return "superseded"
    if commit != test.revision.model.head:
        return "another commit"
    return "not its own template" if ships_another(test) else None


def verdicts_on(template: Version, revisions: Iterable[Revision]) -> dict[int, str]:
    """This template's current verdict on each revision, by the revision's id."""
    by_model, verdicts = _histories(revisions := list(revisions)), {}
    for revision in revisions:
        history = by_model[revision.model.key]
        current = history.current(revision.commit)
        used = session().get_one(Verification, current.id).template_version if current and current.name else None
        if current and used and used.sha256 == template.sha256:
            verdicts[revision.id] = current.verdict
        elif revision.shipped_sha256 == template.sha256 and (test := shipped_test(history, revision.commit)):
            is_overruled = test.verdict == Verdict.VERIFIED and test is not current
            verdicts |= {} if is_overruled else {revision.id: test.verdict}
    return verdicts
