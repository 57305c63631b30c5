"""Authors, tags, yanks, stored checks, revoked tokens and the audit trail."""

import hashlib

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_BATCH_ROWS = 1000


def upgrade() -> None:
    for table in ("template_versions", "tool_set_versions"):
        for name in ("author", "message", "licence", "provenance", "yank_reason"):
            op.add_column(table, sa.Column(name, sa.Text()))
        op.add_column(table, sa.Column("yanked_at", sa.DateTime(timezone=True)))
        op.create_index(f"ix_{table}_sha256", table, ["sha256"])
    op.add_column("api_tokens", sa.Column("revoked_at", sa.DateTime(timezone=True)))
    op.add_column("jobs", sa.Column("base", sa.Text()))
    op.add_column("checkpoint_revisions", sa.Column("shipped_sha256", sa.String(64)))
    _hash_shipped_templates()
    op.create_index("ix_checkpoint_revisions_shipped_sha256_id", "checkpoint_revisions", ["shipped_sha256", "id"])
    op.drop_index("ix_verifications_template_version_id", "verifications")
    op.create_index(
        "ix_verifications_template_version_id_revision_id", "verifications", ["template_version_id", "revision_id"]
    )
    if op.get_bind().dialect.name == "postgresql":
        op.alter_column("checkpoints", "key", type_=sa.Text(collation="C"))

    _create(
        "tags",
        *map(_text, ("kind", "name", "tag")),
        sa.Column("version", sa.Integer(), nullable=False),
        unique=("kind", "name", "tag"),
    )
    _create(
        "template_facts",
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("checks_version", sa.Integer(), nullable=False),
        _text("facts"),
        unique=("sha256", "checks_version"),
    )
    _create("events", *map(_text, ("actor", "action", "subject", "detail")))
    changes = _create("changes", sa.Column("count", sa.BigInteger(), nullable=False))
    op.execute(changes.insert().values(id=1, count=0, created_at=sa.func.current_timestamp()))


def _text(name: str) -> sa.Column[str]:
    return sa.Column(name, sa.Text(), nullable=False)


def _create(table: str, *columns: sa.schema.SchemaItem, unique: tuple[str, ...] = ()) -> sa.Table:
    return op.create_table(
        table,
        sa.Column("id", sa.Integer(), nullable=False),
        *columns,
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f(f"pk_{table}")),
        *([sa.UniqueConstraint(*unique, name=op.f(f"uq_{table}_{'_'.join(unique)}"))] if unique else []),
    )


def _hash_shipped_templates() -> None:
    revisions = sa.table("checkpoint_revisions", *map(sa.column, ("id", "shipped_template", "shipped_sha256")))
    shipping = sa.select(revisions.c.id, revisions.c.shipped_template).where(revisions.c.shipped_template.is_not(None))
    hashing = (
        revisions.update().where(revisions.c.id == sa.bindparam("row")).values(shipped_sha256=sa.bindparam("hash"))
    )
    connection, last = op.get_bind(), 0
    while rows := connection.execute(shipping.where(revisions.c.id > last).order_by("id").limit(_BATCH_ROWS)).all():
        connection.execute(
            hashing, [{"row": row, "hash": hashlib.sha256(text.encode()).hexdigest()} for row, text in rows]
        )
        last = rows[-1].id
