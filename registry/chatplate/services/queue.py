"""The broker. A message carries only a row's id, and wakes a worker. The tables say what that does next."""

import fcntl
import logging
import sqlite3
from contextlib import closing
from typing import TYPE_CHECKING

from chatplate.errors import summarize
from chatplate.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

VERIFY_TASK = "chatplate.verify"
PROPOSE_TASK = "chatplate.propose"
QUEUES = {VERIFY_TASK: "gpu", PROPOSE_TASK: "hub"}

logger = logging.getLogger(__name__)


def make_celery(settings: Settings) -> "Celery":
    from celery import Celery  # slow to import, and most commands send nothing
    from kombu.transport.sqlalchemy import Transport as SqlTransport

    # As a transport option this would be passed on to create_engine, which refuses it.
    SqlTransport.polling_interval = 0.2
    app = Celery("chatplate", broker=settings.queue_url(), set_as_current=False)
    app.conf.update(
        task_routes={task: {"queue": queue} for task, queue in QUEUES.items()},
        task_ignore_result=True,
        task_publish_retry=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={"max_retries": 0} if settings.broker_url else {},  # a sender must not wait
        worker_enable_remote_control=False,
    )
    return app


def send(app: "Celery", task: str, row_id: str | int) -> None:
    """Call this after the row is committed. If the broker is down, a worker finds the row within seconds anyway."""
    try:
        app.send_task(task, args=[row_id])
    except Exception as error:
        logger.warning("The broker did not take a message", extra={"task": task, "cause": summarize(error)})


def prepare_embedded(app: "Celery", settings: Settings) -> None:
    """The embedded broker makes its tables on first use, and processes that race to do so fail."""
    if settings.broker_url:
        return
    with settings.in_home("broker.lock").open("w") as lock, app.connection_for_write() as connection:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for queue in QUEUES.values():
            app.amqp.queues[queue](connection.default_channel).declare()


def prune_embedded(settings: Settings) -> None:
    """It never deletes a message that it has delivered."""
    if not settings.broker_url:
        with closing(sqlite3.connect(settings.in_home("broker.sqlite"), isolation_level=None)) as connection:
            connection.execute("DELETE FROM kombu_message WHERE NOT visible")
