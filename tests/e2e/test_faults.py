"""The short form of `python -m benchmarks.faults`."""

import pytest

from tests.support.fault_run import FaultRun
from tests.support.hub import DROP_REPLY


@pytest.mark.parametrize("set_up", ["embedded", "postgresql"])
def test_no_job_is_lost_and_no_pull_request_is_doubled(set_up, request, tiny_base, tiny_chatml, tmp_path):
    url = request.getfixturevalue("postgres_url") if set_up == "postgresql" else None
    run = FaultRun(tmp_path, (tiny_base, tiny_chatml), count=6, seed=bool(url), database_url=url, workers=1)
    run.hub.faults["commit"] = [DROP_REPLY, 500, 429]
    faults, facts = run.run()
    assert not any(faults.values()), (faults, facts, run.log()[-5000:])
    assert facts["pull requests"] == 3
    assert facts["kill gpu worker"] == facts["kill hub worker"] == facts["restart broker"] == 1
