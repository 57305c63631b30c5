from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import update

from chatplate.db.models import Job, now
from chatplate.errors import ChatplateError, NotFoundError, UnavailableError
from chatplate.services import jobs, leases, queue, workers
from chatplate.services.registry import Registry
from chatplate.services.sweep import sweep
from tests.support.commands import chatplate
from tests.support.records import COMMIT, record, write
from tests.support.records import claim_next as claim
from tests.support.servers import free_port

GIB = 2**30


def sent(registry, *queues):
    """Takes all that waits in these queues of the embedded broker, as a worker would, and names the checkpoints."""
    ids = []
    with registry.celery.connection_for_read() as connection, suppress(TimeoutError):
        taken = [registry.celery.amqp.queues[name] for name in queues]
        with connection.Consumer(taken, callbacks=[lambda body, _: ids.extend(body[0])], no_ack=True):
            while True:
                connection.drain_events()
    return [write(registry, jobs.get, job_id, signed_in=True).model for job_id in ids]


def scanned(registry, name, place):
    return write(registry, jobs.add, Job(model=name, ignore_template=False), "scan", place=place)


def let_time_pass(registry):
    with registry.store.write() as session:
        session.execute(update(Job).values(due_at=now()))
        leases.reclaim(session)


def stored(registry, job):
    return write(registry, jobs.get, job.id, signed_in=True)


def test_the_same_request_twice_is_one_job_even_in_a_race(registry):
    jobs.submit(registry, "warm/up", revision="other")
    with ThreadPoolExecutor(6) as pool:
        ids = {job.id for job in pool.map(lambda name: jobs.submit(registry, name), ["a/b", "A/B"] * 6)}
    assert ids == {jobs.submit(registry, "a/b", revision="main").id}
    assert jobs.submit(registry, "a/b", base="c/d").id not in ids


def test_a_pasted_address_and_a_short_commit_name_the_same_request():
    record(registry := Registry(), "a/b")
    job = jobs.submit(registry, "a/b", revision=COMMIT, base="a/base")
    for pasted in (f"hf.co/a/b/tree/{COMMIT[:12]}", f"a/b@{COMMIT[:7]}"):
        assert job.id in chatplate("jobs", "submit", pasted, "--base=https://huggingface.co/a/base").stdout


def test_racing_workers_take_each_job_once(registry):
    ids = [jobs.submit(registry, f"a/{number}").id for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        taken = [lease.job_id for lease in pool.map(lambda _: claim(registry), range(16)) if lease]
    assert sorted(taken) == sorted(ids)


def test_a_job_whose_worker_died_runs_again_and_the_old_worker_is_fenced_off(registry):
    jobs.submit(registry, "a/b")
    first = claim(registry)
    assert (write(registry, leases.reclaim), claim(registry)) == (0, None)
    let_time_pass(registry)
    second = claim(registry)
    assert not write(registry, leases.update_held, first, step="stale")
    assert write(registry, leases.update_held, second, step="live")


def test_a_restarted_worker_takes_back_its_own_job_alone(registry):
    mine, theirs = (jobs.submit(registry, name) for name in ("a/1", "a/2"))
    claim(registry, "me")
    claim(registry, "other")
    write(registry, leases.reclaim, restarted="me")
    assert [stored(registry, job).state for job in (mine, theirs)] == ["queued", "running"]


def test_a_job_that_keeps_killing_its_worker_fails_and_can_be_retried(registry):
    job = jobs.submit(registry, "a/b")
    while claim(registry):
        let_time_pass(registry)
    job = stored(registry, job)
    assert (job.state, job.error_code, job.attempts) == ("failed", "worker_lost", 6)
    assert jobs.retry(registry, job.id, "test").error is None
    assert claim(registry).job_id == job.id
    assert jobs.retry(registry, job.id, "test").state == "running"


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
        scanned(registry, name, place)
    sweep(registry)
    jobs.submit(registry, "a/wanted")
    assert sent(registry, *queue.queues_of("gpu", GIB)) == ["a/wanted", "a/common", "a/wanted", "a/rare"]


def test_a_large_job_is_routed_to_its_memory_class(registry):
    for name, memory in (("small", 15 * GIB), ("large", 79 * GIB)):
        write(registry, workers.heartbeat, name, "gpu", "card", memory)
    for name, needed in (("a/medium", 17 * GIB), ("a/too-large", 500 * GIB)):
        scanned(registry, name, 1)
        write(registry, leases.hand_back, claim(registry, "small", 15 * GIB), memory_bytes=needed)
    sweep(registry)
    assert (sent(registry, *queue.queues_of("gpu", 15 * GIB)), claim(registry, "small", 15 * GIB)) == ([], None)
    assert sent(registry, *queue.queues_of("gpu", 22 * GIB)) == ["a/medium"]
    assert sent(registry, *queue.queues_of("gpu", 79 * GIB)) == ["a/too-large"]
    assert all(claim(registry, "large", 79 * GIB) for _ in range(2))


@given(st.integers(1, 2**40), st.lists(st.integers(1, 2**40), min_size=1))
def test_some_worker_takes_from_the_queue_of_any_job(needed, memories):
    route = queue.job_route(needed, max(memories), is_urgent=False)
    takers = [memory for memory in memories if route.queue in queue.queues_of("gpu", memory)]
    assert max(memories) in takers
    assert all(one >= needed or queue.memory_class(one) == queue.memory_class(max(memories)) for one in takers)


def test_a_sweep_sends_again_only_what_the_broker_lacks(registry):
    down = Registry(registry.settings.model_copy(update={"broker_url": f"redis://127.0.0.1:{free_port()}"}))
    jobs.submit(down, "a/unsent")
    assert [sweep(registry) for _ in range(2)] == [1, 0]
    registry.settings.in_home("broker.sqlite").unlink()
    assert (sweep(registry), sent(registry, "gpu")) == (1, ["a/unsent"])
    assert (bool(claim(registry)), sweep(registry)) == (True, 0)


def test_a_job_that_ran_out_of_memory_goes_to_a_larger_worker(registry):
    for name, memory in (("small", 16 * GIB), ("large", 80 * GIB)):
        write(registry, workers.heartbeat, name, "gpu", "card", memory)
    jobs.submit(registry, "a/b")
    write(registry, leases.fail, claim(registry, "small", 16 * GIB), ChatplateError("Killed.", code="out_of_memory"))
    assert claim(registry, "small", 16 * GIB) is None
    assert claim(registry, "large", 80 * GIB)


def test_the_download_allowance_costs_no_try_and_holds_a_scans_jobs(registry):
    first, other = scanned(registry, "a/first", 1), scanned(registry, "a/other", 2)
    for _ in range(leases.RETRY_BUDGET + 1):
        let_time_pass(registry)
        write(registry, leases.fail, claim(registry), UnavailableError("Used up.", code="download_limit"))
    assert (claim(registry), sweep(registry)) == (None, 0)
    assert all("allow downloads" in jobs.waiting_for(stored(registry, job)).text for job in (first, other))
    jobs.retry(registry, other.id, "test")
    assert claim(registry).job_id == other.id
