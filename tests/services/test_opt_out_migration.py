from alembic import command
from sqlalchemy import text

from chatplate.db.store import _create_engine, migration_config
from chatplate.services.bot_controls import OPTED_OUT


def test_an_old_stores_opt_outs_come_to_mean_what_was_asked(postgres_url, tmp_path):
    for url in (f"sqlite:///{tmp_path}/old.sqlite", postgres_url):
        with (engine := _create_engine(url)).begin() as connection:

            def add(table, connection=connection, **row):
                row["created_at"] = "2026-01-01 00:00:00"
                columns, values = ", ".join(f'"{key}"' for key in row), ", ".join(f":{key}" for key in row)
                connection.execute(text(f"INSERT INTO {table} ({columns}) VALUES ({values})"), row)

            command.upgrade(migration_config(connection), "0003")
            for target in ("huggingface.co/a", "hf.co/a", "hf.co/b", "b", "c/one"):
                add("opt_outs", target=target, reason="", actor="test")
            due = {"due_at": "2026-01-01 00:00:00", "attempts": 0}
            for number, key in enumerate(("a/model", "ab/model", "c/one", "c/one-more"), 1):
                add("checkpoints", key=key, hub_id=key, restricted=False)
                add("checkpoint_revisions", checkpoint_id=number, commit="c")
                add("jobs", id=key, model=key, ignore_template=False, state="done", step="", progress=1, **due)
                verdict = {"subject": "inferred", "verdict": "verified", "verifier_version": 1, "evidence": "{}"}
                add("verifications", revision_id=number, job_id=key, **verdict)
                add("proposals", checkpoint_id=number, verification_id=number, state="skipped", note=OPTED_OUT, **due)
            command.upgrade(migration_config(connection), "head")
            assert sorted(connection.scalars(text("SELECT target FROM opt_outs"))) == ["a", "b", "c/one"]
            states = connection.scalars(text("SELECT state FROM proposals ORDER BY id")).all()
            assert states == ["skipped", "pending", "skipped", "pending"]
        engine.dispose()
