"""A checkpoint's verdicts, and which of them is current. It answers from verifications alone, and never guesses."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from chatplate.db.plain import Source, SqlRow, query
from chatplate.errors import NotFoundError
from chatplate.hub.ids import is_hub_id

# Someone's failed try with another template says nothing of the checkpoint.
IS_ABOUT_CHECKPOINT = "(verifications.subject <> 'given' OR verifications.verdict IN ('verified', 'not_chat'))"
# A commit's first verdict in this order is current, unless it is yanked: a yank must not bring back one it overruled.
PRECEDENCE = """
    verifications.verdict = 'unsupported',
    verifications.verifier_version DESC,
    verifications.verdict <> 'verified',
    template_versions.yanked_at IS NOT NULL,
    CASE verifications.subject WHEN 'shipped' THEN 0 WHEN 'inferred' THEN 1 ELSE 2 END,
    verifications.id DESC
"""
# No evidence: a lookup of 1,000 models is one query, and then reads only the evidence that it serves.
_VERDICTS = f"""
    SELECT checkpoints.key, checkpoints.former_key, checkpoints.hub_id, checkpoints.restricted, checkpoints.head,
        revisions."commit", revisions.shipped_sha256, revisions.quantized_from,
        verifications.id, verifications.job_id, verifications.subject, verifications.verdict,
        {IS_ABOUT_CHECKPOINT} AS is_about_checkpoint,
        verifications.verifier_version, verifications.created_at, jobs.revision AS asked,
        template_versions.name, template_versions.version, template_versions.yanked_at
    FROM checkpoints
    JOIN checkpoint_revisions AS revisions ON revisions.checkpoint_id = checkpoints.id
    JOIN verifications ON verifications.revision_id = revisions.id
    JOIN jobs ON jobs.id = verifications.job_id
    LEFT JOIN template_versions ON template_versions.id = verifications.template_version_id
    WHERE checkpoints.key IN (?) OR checkpoints.former_key IN (?)
    ORDER BY {PRECEDENCE}
"""

type VerdictRow = SqlRow  # a row of that query


@dataclass(frozen=True)
class History:
    """All the verdicts on one checkpoint, in order of precedence."""

    rows: Sequence[VerdictRow]

    def at(self, revision: str | None) -> VerdictRow | None:
        """The current verdict at a commit, a branch or a tag, or by default at the default branch.

        If that branch has moved to a commit with no verdict, the answer is about where it last had one.
        """
        if not self.rows:
            return None
        on_default = revision in (None, "", "main")
        if on_default and any(row.is_about_checkpoint and row.commit == row.head for row in self.rows):
            return self.current(self.rows[0].head)
        asked = [row for row in self.rows if row.asked in ((None, "main") if on_default else (revision,))]
        return self.current(max(asked, key=lambda row: row.id).commit if asked else self.full_commit(revision or ""))

    def full_commit(self, start: str) -> str | None:
        """The one commit with this prefix. Pages show commits cut to 7 or 12 characters."""
        found = {row.commit for row in self.rows if row.commit.startswith(start.lower())}
        return found.pop() if len(found) == 1 and len(start) >= 7 else None

    def current(self, commit: str | None) -> VerdictRow | None:
        """The verdict that counts at this commit. None if there is none, or if its template is yanked."""
        best = next((row for row in self.rows if row.is_about_checkpoint and row.commit == commit), None)
        return None if best is None or best.yanked_at else best


def histories(source: Source, hub_ids: Collection[str], *, signed_in: bool) -> dict[str, History]:
    """Each model's history, by its id as it was given. A hidden model's is empty, like an unknown one's."""
    rows: dict[str, list[VerdictRow]] = defaultdict(list)
    keys = list({hub_id.lower() for hub_id in hub_ids if is_hub_id(hub_id)})
    for row in query(source, _VERDICTS, keys, keys):
        if signed_in or not row.restricted:
            rows[row.key].append(row)
            rows[row.former_key].append(row)
    return {hub_id: History(rows[hub_id.lower()]) for hub_id in hub_ids}


def look_up(source: Source, hub_id: str, revision: str | None, *, signed_in: bool) -> VerdictRow:
    history = histories(source, [hub_id], signed_in=signed_in)[hub_id]
    if current := history.at(revision):
        return current
    if not history.rows:
        raise unknown_model()
    cause = " Its template was yanked." if any(row.yanked_at for row in history.rows) else ""
    raise NotFoundError(
        f"{history.rows[0].hub_id} has no verdict at this revision.{cause} Queue it with POST /api/v1/verifications.",
        code="unknown_revision",
    )


def unknown_model() -> NotFoundError:
    message = "Nothing is known of this model. Queue it with POST /api/v1/verifications."
    return NotFoundError(message, code="unknown_model")
