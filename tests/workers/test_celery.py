"""Real workers on Redis, as Celery's own tools see them."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack

from celery import Celery
from flask import request
from redis import Redis

from chatplate.services import jobs, queue
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from tests.support import servers
from tests.support.large_hub import FILES


def test_two_workers_share_a_queue_and_events_carry_each_tasks_real_state(hub, tmp_path):
    fine, flaky = hub.add(FILES), hub.add(FILES)
    both_running, outages = threading.Barrier(3, timeout=240), [503]

    def hold_until_both_run(route):
        if route == "info" and not both_running.broken and not released.is_set():
            both_running.wait()
            released.wait(240)
        return outages.pop() if outages and flaky.id in request.path else None

    released, hub.chaos = threading.Event(), hold_until_both_run
    with ExitStack() as stack:
        broker = stack.enter_context(servers.redis())
        monitor, events = stack.enter_context(Celery(broker=broker, set_as_current=False)), []
        receiver = monitor.events.Receiver(monitor.connection(), handlers={"*": events.append})
        listening = threading.Event()
        receiver.on_consume_ready = lambda *_, **__: listening.set()
        (listener := threading.Thread(target=receiver.run, daemon=True)).start()
        stack.callback(listener.join)
        stack.callback(setattr, receiver, "should_stop", True)
        assert listening.wait(60)
        environment = os.environ | {"CHATPLATE_BROKER_URL": broker, "CHATPLATE_HUB_TIMEOUT": "240"}
        registry = Registry(Settings(broker_url=broker))
        ids = [jobs.submit(registry, name).id for name in (fine.id, flaky.id, "owner/missing")]
        for _ in range(2):
            command = [sys.executable, "-m", "chatplate", "worker", "--queue=gpu"]
            stack.callback(stack.enter_context(subprocess.Popen(command, env=environment)).terminate)

        both_running.wait()
        active = monitor.control.inspect(timeout=60, limit=2).active()
        assert sorted(task["args"] for [task] in active.values()) == sorted([[ids[0]], [ids[1]]])
        released.set()

        def history(job_id):
            sent = next(one for one in events if one["type"] == "task-sent" and job_id in one["args"])
            assert (sent["name"], sent["queue"]) == (queue.VERIFY_TASK, "gpu")
            kinds = [one["type"] for one in list(events) if one.get("uuid") == sent["uuid"]]
            return {kind.removeprefix("task-") for kind in kinds} - {"sent", "received"}

        expected = [{"started", "succeeded"}, {"started", "retried", "succeeded"}, {"started", "failed"}]
        servers.wait_for(lambda: all(history(job_id) & {"succeeded", "failed"} for job_id in ids))
        assert list(map(history, ids)) == expected
        assert "no model owner/missing" in next(one["exception"] for one in events if one["type"] == "task-failed")


def test_a_worker_outlasts_an_error_from_the_broker_that_is_no_lost_connection(hub):
    with servers.redis() as broker, Redis.from_url(broker) as redis:
        command = [sys.executable, "-m", "chatplate", "worker", "--queue=hub"]
        with subprocess.Popen(command, env=os.environ | {"CHATPLATE_BROKER_URL": broker}) as worker:

            def waiting():
                assert worker.poll() is None
                return {one["id"] for one in redis.client_list() if one["cmd"] == "brpop" and "b" in one["flags"]}

            try:
                # As when Redis fails over, and its old primary ends every wait with an error.
                failed = servers.wait_for(lambda: {one for one in waiting() if redis.client_unblock(one, error=True)})
                servers.wait_for(lambda: waiting() - failed)
            finally:
                worker.terminate()
