"""Sign-ins and secrets; the catalogue apart from users' names; renames and visibility checks; what the bot has sent."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("checkpoints", sa.Column("former_key", sa.Text()))
    op.add_column("checkpoints", sa.Column("checked_at", _TIME))
    op.execute("UPDATE checkpoints SET checked_at = created_at")
    op.create_index("ix_checkpoints_former_key", "checkpoints", ["former_key"])
    op.create_index("ix_checkpoints_checked_at", "checkpoints", ["checked_at"])
    op.add_column("checkpoint_revisions", sa.Column("quantized_from", sa.Text()))
    op.add_column("jobs", sa.Column("model_key", sa.Text()))
    op.execute("UPDATE jobs SET model_key = lower(model)")
    op.create_index("ix_jobs_model_key", "jobs", ["model_key"])
    op.drop_index("ix_jobs_model", "jobs")
    for name in ("hub_error", "sent_description", "sent_comment"):
        op.add_column("proposals", sa.Column(name, sa.Text()))
    op.create_table(
        "secrets",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_secrets")),
        sa.UniqueConstraint("name", name=op.f("uq_secrets_name")),
    )
    op.create_table(
        "sign_ins",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("token_id", sa.Integer(), nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_sign_ins")),
        sa.ForeignKeyConstraint(["token_id"], ["api_tokens.id"], name=op.f("fk_sign_ins_token_id")),
        sa.UniqueConstraint("sha256", name=op.f("uq_sign_ins_sha256")),
    )
    _separate_catalogue()
    _correct_opt_outs()


def _separate_catalogue() -> None:
    """Where users published under a catalogue format's name, they keep it. The format goes on as `catalogue:NAME`."""
    shared = "origin = 'catalogue' AND name IN (SELECT name FROM template_versions WHERE origin <> 'catalogue')"
    kept = "version, source, sha256, origin, author, message, licence, provenance, yanked_at, yank_reason, created_at"
    op.execute(
        "INSERT INTO templates (name, created_at) SELECT 'catalogue:' || name, min(created_at) "
        f"FROM template_versions WHERE {shared} GROUP BY name"
    )
    op.execute(
        f"INSERT INTO template_versions (name, {kept}) SELECT 'catalogue:' || name, {kept} "
        f"FROM template_versions WHERE {shared} ORDER BY id"
    )


def _correct_opt_outs() -> None:
    """An owner's address was stored as a repository, and opting back in left proposals skipped."""
    for host in ("huggingface.co/", "www.huggingface.co/", "hf.co/", "www.hf.co/"):
        owner = f"substr(opt_outs.target, {len(host) + 1})"
        is_address = f"substr(target, 1, {len(host)}) = '{host}'"
        op.execute(f"DELETE FROM opt_outs WHERE {is_address} AND {owner} IN (SELECT o.target FROM opt_outs o)")
        op.execute(f"UPDATE opt_outs SET target = {owner} WHERE {is_address}")
    op.execute(
        "UPDATE proposals SET state = 'pending', note = 'It waits for approval.' "
        "WHERE state = 'skipped' AND note = 'Its owner has opted out.' AND NOT EXISTS ("
        "SELECT 1 FROM opt_outs o, checkpoints c WHERE c.id = proposals.checkpoint_id "
        "AND substr(c.key || '/', 1, length(o.target) + 1) = o.target || '/')"
    )
