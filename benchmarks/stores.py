"""Registries of a given size, written straight into the tables."""

from datetime import timedelta
from itertools import islice

from sqlalchemy import insert

from chatplate.chat.catalogue import find_template
from chatplate.db.models import Job, Model, Revision, Verification, now
from chatplate.report import VERIFIER_VERSION, Report
from chatplate.services.version_reads import publish_catalogue
from chatplate.services.versions import TEMPLATES

BATCH_ROWS = 20_000


def model_id(number):
    return f"owner-{number * 7919 % 9973}/model-{number}"


LUA_MODEL_ID = "function id(n) return string.format('owner-%d/model-%d', n * 7919 % 9973, n) end"


def fill(store, checkpoints):
    """Each checkpoint has a job and a verdict. The evidence is cut to what a lookup serves, to spare the disk."""
    publish_catalogue(store)
    template, commit, began = find_template("chatml"), "c" * 40, now() - timedelta(seconds=checkpoints)
    verdict = {"subject": "inferred", "verdict": "verified", "verifier_version": VERIFIER_VERSION}
    report = Report(model="", template=template, stop_tokens=["<|im_end|>"], reasons=[], **verdict)
    verdict["evidence"] = report.model_dump_json()
    model = {"restricted": False, "head": commit, "verdict": "verified"}
    job = {"ignore_template": False, "restricted": False, "state": "done", "due_at": now()}
    tables = (
        (Model, lambda n: {"id": n, "key": model_id(n), "hub_id": model_id(n), "name_key": f"model-{n}", **model}),
        (Revision, lambda n: {"id": n, "checkpoint_id": n, "commit": commit}),
        (Job, lambda n: {"id": f"{n:032}", "model": model_id(n), **job}),
        (Verification, lambda n: {"id": n, "revision_id": n, "job_id": f"{n:032}", **verdict}),
    )
    with store.write() as session:
        verdict["template_version_id"] = TEMPLATES.get(session, "chatml").id
        for table, row in tables:
            numbers = range(1, checkpoints + 1)
            rows = (row(number) | {"created_at": began + timedelta(seconds=number)} for number in numbers)
            while batch := list(islice(rows, BATCH_ROWS)):
                session.connection().execute(insert(table), batch)
