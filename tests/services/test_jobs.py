from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import update

from chatplate.db.models import Job, now
from chatplate.errors import ChatplateError, ConflictError, NotFoundError, UnavailableError
from chatplate.services import jobs, leases, workers
from chatplate.services.registry import Registry
from tests.support.records import write
from tests.support.servers import free_port


def claim(registry, worker="one", memory=1):
    return write(registry, leases.claim_next, worker, memory)


def let_time_pass(registry):
    with registry.store.write() as session:
        session.execute(update(Job).values(due_at=now()))
        leases.sweep(session)


def stored(registry, job):
    return write(registry, jobs.get, job.id, signed_in=True)


def test_the_same_request_twice_is_one_job_even_in_a_race(registry):
    jobs.submit(registry, "warm/up", revision="other")
    with ThreadPoolExecutor(6) as pool:
        ids = {job.id for job in pool.map(lambda name: jobs.submit(registry, name), ["a/b", "A/B"] * 6)}
    assert ids == {jobs.submit(registry, "a/b", revision="main").id}
    assert jobs.submit(registry, "a/b", base="c/d").id not in ids


def test_racing_workers_take_each_job_once(registry):
    ids = [jobs.submit(registry, f"a/{number}").id for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        taken = [lease.job_id for lease in pool.map(lambda _: claim(registry), range(16)) if lease]
    assert sorted(taken) == sorted(ids)


def test_a_job_whose_worker_died_runs_again_and_the_old_worker_is_fenced_off(registry):
    jobs.submit(registry, "a/b")
    first = claim(registry)
    assert (write(registry, leases.sweep), claim(registry)) == (0, None)
    let_time_pass(registry)
    second = claim(registry)
    assert not write(registry, leases.update_held, first, step="stale")
    assert write(registry, leases.update_held, second, step="live")


def test_a_restarted_worker_takes_back_its_own_job_alone(registry):
    mine, theirs = (jobs.submit(registry, name) for name in ("a/1", "a/2"))
    claim(registry, "me")
    claim(registry, "other")
    write(registry, leases.sweep, restarted="me")
    assert [stored(registry, job).state for job in (mine, theirs)] == ["queued", "running"]


def test_a_job_that_keeps_killing_its_worker_fails_and_can_be_retried(registry):
    job = jobs.submit(registry, "a/b")
    while claim(registry):
        let_time_pass(registry)
    job = stored(registry, job)
    assert (job.state, job.error_code, job.attempts) == ("failed", "worker_lost", 6)
    assert jobs.retry(registry, job.id, "test").error is None
    assert claim(registry).job_id == job.id
    with pytest.raises(ConflictError, match="Only a failed one"):
        jobs.retry(registry, job.id, "test")


def test_only_an_outage_is_retried_and_not_at_once(registry):
    for error, state in [(UnavailableError("Down."), "queued"), (NotFoundError("Gone."), "failed")]:
        job = jobs.submit(registry, f"a/{state}")
        error.retry_after = 60
        write(registry, leases.fail, claim(registry), error)
        assert (stored(registry, job).state, stored(registry, job).error, claim(registry)) == (state, str(error), None)


def test_a_cancelled_job_cannot_be_finished_by_its_worker_even_after_a_retry(registry):
    job = jobs.submit(registry, "a/b")
    lease = claim(registry)
    assert jobs.cancel(registry, job.id, "test").error_code == "cancelled"
    jobs.retry(registry, job.id, "test")
    assert claim(registry)
    assert not write(registry, leases.update_held, lease)


def test_people_go_before_a_scan_and_move_its_job_up(registry):
    for name, place in (("a/rare", 30), ("a/common", 10), ("a/wanted", 20)):
        write(registry, jobs.add, Job(model=name, ignore_template=False), "scan", place=place)
    jobs.submit(registry, "a/wanted")
    order = [write(registry, jobs.get, claim(registry).job_id, signed_in=True).model for _ in range(3)]
    assert order == ["a/wanted", "a/common", "a/rare"]


def test_a_large_job_waits_for_the_largest_worker(registry):
    for name, memory in (("small", 10), ("large", 80)):
        write(registry, workers.beat, name, "gpu", "card", memory)
    large, small = (jobs.submit(registry, name) for name in ("a/large", "a/small"))
    write(registry, leases.hand_back, claim(registry, "small", 10), memory_bytes=500)
    assert (claim(registry, "small", 10).job_id, claim(registry, "small", 10)) == (small.id, None)
    assert claim(registry, "large", 80).job_id == large.id
    assert stored(registry, large).failures == 0


def test_a_job_survives_a_broker_that_is_down(registry):
    down = Registry(registry.settings.model_copy(update={"broker_url": f"redis://127.0.0.1:{free_port()}"}))
    assert jobs.submit(down, "a/b").id == claim(registry).job_id


def test_a_job_that_ran_out_of_memory_goes_to_a_larger_worker(registry):
    for name, memory in (("small", 10), ("large", 80)):
        write(registry, workers.beat, name, "gpu", "card", memory)
    jobs.submit(registry, "a/b")
    write(registry, leases.fail, claim(registry, "small", 10), ChatplateError("Killed.", code="out_of_memory"))
    assert claim(registry, "small", 10) is None
    assert claim(registry, "large", 80)
