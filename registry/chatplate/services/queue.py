"""The broker. Tasks are sent by name and carry only a row's id."""

import logging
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
        worker_enable_remote_control=False,
    )
    return app


def send(app: "Celery", task: str, row_id: str | int) -> None:
    """Call this after the row is committed. If the broker is down, a worker's sweep sends the task later."""
    try:
        app.send_task(task, args=[row_id])
    except Exception as error:
        logger.warning("The broker did not take %s(%s): %s", task, row_id, summarize(error))


def declare_queues(app: "Celery") -> None:
    """The embedded broker makes its tables on first use, and processes that race to do so fail."""
    with app.connection_for_write() as connection:
        for queue in QUEUES.values():
            app.amqp.queues[queue](connection.default_channel).declare()
