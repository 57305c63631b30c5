from sqlalchemy import update

from chatplate.db.models import Job, now
from chatplate.errors import NotFoundError, UnavailableError
from chatplate.services import jobs
from chatplate.services.registry import Registry
from tests.support.servers import free_port


def claim(registry, job):
    with registry.store.write() as session:
        return jobs.claim(session, job.id)


def let_time_pass(registry):
    with registry.store.write() as session:
        session.execute(update(Job).values(due_at=now()))
    jobs.sweep(registry)


def stored(registry, job):
    with registry.store.read() as session:
        return jobs.get(session, job.id, signed_in=True)


def messages(registry):
    with (
        registry.celery.connection_for_read() as connection,
        connection.SimpleQueue(registry.celery.amqp.queues["gpu"]) as queue,
    ):
        taken = [queue.get_nowait() for _ in range(queue.qsize())]
        for message in taken:
            message.ack()
        return [message.payload[0][0] for message in taken]


def test_the_same_request_twice_is_one_job_and_a_doubled_message_runs_once(registry):
    job = jobs.submit(registry, "a/b")
    assert jobs.submit(registry, "a/b").id == job.id
    assert messages(registry) == [job.id]
    assert claim(registry, job)
    assert claim(registry, job) is None


def test_a_job_whose_worker_died_runs_again_and_the_old_worker_is_fenced_off(registry):
    job = jobs.submit(registry, "a/b")
    first = claim(registry, job)
    messages(registry)
    jobs.sweep(registry)
    assert messages(registry) == []
    let_time_pass(registry)
    assert messages(registry) == [job.id]
    second = claim(registry, job)
    with registry.store.write() as session:
        assert not jobs.update_held(session, first, step="stale")
        assert jobs.update_held(session, second, step="live")


def test_a_long_queue_is_not_sent_again_as_a_whole(registry):
    oldest, *_ = [jobs.submit(registry, f"a/{number}") for number in range(5)]
    messages(registry)
    let_time_pass(registry)
    assert messages(registry) == [oldest.id]


def test_a_job_that_keeps_killing_its_worker_fails(registry):
    job = jobs.submit(registry, "a/b")
    while claim(registry, job):
        let_time_pass(registry)
    job = stored(registry, job)
    assert (job.state, job.error_code, job.attempts) == ("failed", "worker_lost", jobs.MAX_ATTEMPTS)


def test_only_an_outage_is_retried(registry):
    for error, state in [(UnavailableError("Down."), "queued"), (NotFoundError("Gone."), "failed")]:
        job = jobs.submit(registry, f"a/{state}")
        lease = claim(registry, job)
        with registry.store.write() as session:
            jobs.fail(session, lease, error)
        assert (stored(registry, job).state, stored(registry, job).error) == (state, str(error))


def test_a_job_survives_a_broker_that_is_down(registry):
    down = Registry(registry.settings.model_copy(update={"broker_url": f"redis://127.0.0.1:{free_port()}"}))
    job = jobs.submit(down, "a/b")
    let_time_pass(registry)
    assert messages(registry) == [job.id]
