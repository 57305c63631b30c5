"""Alembic's entry point. The store passes its own connection, already in a transaction."""

from alembic import context

from chatplate.db.models import Base

context.configure(
    connection=context.config.attributes["connection"], target_metadata=Base.metadata, render_as_batch=True
)
context.run_migrations()
