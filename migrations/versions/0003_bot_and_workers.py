"""Workers, scans, opt-outs and the pause switch; a job's place; a pull request's edit; a checkpoint's verdict."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_TIME = sa.DateTime(timezone=True)
_UNFINISHED = sa.text("state IN ('queued', 'running')")
_FILL_VERDICTS = """
UPDATE checkpoints SET verdict = (
    SELECT CASE WHEN t.yanked_at IS NULL THEN v.verdict END
    FROM checkpoint_revisions r
    JOIN verifications v ON v.revision_id = r.id
    LEFT JOIN template_versions t ON t.id = v.template_version_id
    WHERE r.checkpoint_id = checkpoints.id AND r."commit" = checkpoints.head
        AND (v.subject != 'given' OR v.verdict IN ('verified', 'not_chat'))
    ORDER BY v.verdict = 'unsupported', v.verifier_version DESC, v.verdict != 'verified', t.yanked_at IS NOT NULL,
        CASE v.subject WHEN 'shipped' THEN 0 WHEN 'inferred' THEN 1 ELSE 2 END, v.id DESC
    LIMIT 1
), name_key = substr(key, {find}(key, '/') + 1)
"""


def upgrade() -> None:
    op.add_column("checkpoints", sa.Column("verdict", sa.Text()))
    op.add_column("checkpoints", sa.Column("name_key", sa.Text().with_variant(sa.Text(collation="C"), "postgresql")))
    op.execute(_FILL_VERDICTS.format(find="strpos" if op.get_bind().dialect.name == "postgresql" else "instr"))
    _index("checkpoints", "verdict", "key", "restricted")
    _index("checkpoints", "name_key")

    for name in ("request_key", "worker"):
        op.add_column("jobs", sa.Column(name, sa.Text()))
    for name, kind in (("place", sa.BigInteger()), ("memory_bytes", sa.BigInteger()), ("failures", sa.Integer())):
        op.add_column("jobs", sa.Column(name, kind, nullable=False, server_default="0"))
    _index("jobs", "state", "place", "created_at")
    op.create_index(
        "ix_jobs_request_key",
        "jobs",
        ["request_key"],
        unique=True,
        sqlite_where=_UNFINISHED,
        postgresql_where=_UNFINISHED,
    )

    op.add_column("proposals", sa.Column("number", sa.Integer()))
    op.add_column("proposals", sa.Column("sent_at", _TIME))
    for name in ("approver", "edit", "diff", "checked_commit", "recheck_id"):
        op.add_column("proposals", sa.Column(name, sa.Text()))
    op.execute("UPDATE proposals SET sent_at = created_at WHERE url IS NOT NULL OR state IN ('sending', 'unconfirmed')")
    op.execute(
        "UPDATE proposals SET number = CAST(substr(url, length(rtrim(url, '0123456789')) + 1) AS INTEGER) "
        "WHERE url IS NOT NULL"
    )
    _index("proposals", "state", "number")
    _index("proposals", "sent_at")

    _create(
        "workers",
        "name",
        *map(_required, ("queue", "device")),
        _required("memory_bytes", sa.BigInteger()),
        _required("seen_at", _TIME),
    )
    _create("scans", "name", sa.Column("next_url", sa.Text()), sa.Column("finished_at", _TIME))
    _create("opt_outs", "target", *map(_required, ("reason", "actor")))
    _create("switches", "name", _required("is_on", sa.Boolean()))
    _create(
        "sightings",
        "key",
        sa.Column("commit", sa.Text()),
        sa.Column("job_id", sa.String(32), sa.ForeignKey("jobs.id", name=op.f("fk_sightings_job_id"))),
        sa.Column("hinted_at", _TIME),
    )
    _index("sightings", "hinted_at")


def _required(name: str, kind: sa.types.TypeEngine[Any] | None = None) -> sa.schema.SchemaItem:
    return sa.Column(name, kind or sa.Text(), nullable=False)


def _index(table: str, *columns: str) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, list(columns))


def _create(table: str, key: str, *columns: sa.schema.SchemaItem) -> None:
    op.create_table(
        table,
        _required("id", sa.Integer()),
        _required(key),
        *columns,
        _required("created_at", _TIME),
        sa.PrimaryKeyConstraint("id", name=op.f(f"pk_{table}")),
        sa.UniqueConstraint(key, name=op.f(f"uq_{table}_{key}")),
    )
