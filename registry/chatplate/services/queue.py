"""The Celery application, its tasks' names and its queues. A message carries only a row's id."""

import logging
from typing import TYPE_CHECKING, Any, NamedTuple

from chatplate.errors import summarize
from chatplate.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

VERIFY_TASK = "chatplate.verify"
PROPOSE_TASK = "chatplate.propose"
HINT_TASK = "chatplate.follow_hint"
VISIBILITY_TASK = "chatplate.check_visibility"
SCAN_TASK = "chatplate.scan"
SWEEP_TASK = "chatplate.sweep"

QUEUES = {VERIFY_TASK: "gpu", PROPOSE_TASK: "hub"}  # the workers that a registry needs
SCAN_QUEUE = "scan"
SWEEP_QUEUE = "sweep"  # every worker takes from it
BACKGROUND_QUEUE = "gpu.background"  # a scan's jobs
MEMORY_CLASSES = [gib * 2**30 for gib in (2, 4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 256)]
URGENT, BACKGROUND = 0, 9  # priorities, as on Redis: the lower goes first

logger = logging.getLogger(__name__)


class Route(NamedTuple):
    queue: str
    priority: int = URGENT


def memory_class(memory_bytes: int) -> int:
    """The largest class that fits in a worker's memory, or 0."""
    return max((size for size in MEMORY_CLASSES if size <= memory_bytes), default=0)


def _class_queue(size: int) -> str:
    return f"gpu.{size >> 30}gib"


def job_route(needed_bytes: int, most_memory: int, *, is_urgent: bool) -> Route:
    """The queue and priority for a job. One that fits no worker goes to the largest, which gives it its verdict."""
    fitting = [size for size in MEMORY_CLASSES if size >= needed_bytes]
    size = min([*fitting, memory_class(most_memory)]) if needed_bytes else 0
    queue = _class_queue(size) if size else "gpu" if is_urgent else BACKGROUND_QUEUE
    return Route(queue, URGENT if is_urgent else BACKGROUND)


def queues_of(role: str, memory_bytes: int) -> list[str]:
    """The queues that a worker consumes."""
    classes = [_class_queue(size) for size in MEMORY_CLASSES if size <= memory_bytes]
    return [role, SWEEP_QUEUE, *([BACKGROUND_QUEUE, *classes] if role == "gpu" else [])]


def make_celery(settings: Settings) -> "Celery":
    from celery import Celery  # slow to import, and most commands send nothing

    app = Celery("chatplate", set_as_current=False)
    routes = QUEUES | {HINT_TASK: "hub", VISIBILITY_TASK: "hub", SCAN_TASK: SCAN_QUEUE, SWEEP_TASK: SWEEP_QUEUE}
    app.conf.update(
        task_routes={task: {"queue": queue} for task, queue in routes.items()},
        task_ignore_result=True,
        task_publish_retry=False,
        # Together, a busy worker holds no message that an idle one could take.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        result_expires=None,
        # The embedded broker has no broadcasts, which events and remote control need.
        worker_send_task_events=bool(settings.broker_url),
        task_send_sent_event=bool(settings.broker_url),
        worker_enable_remote_control=bool(settings.broker_url),
    )
    if settings.broker_url:
        options = {"max_retries": 0, "socket_connect_timeout": 5}  # a sender must not wait
        visibility = {"visibility_timeout": settings.job_time_limit + 2 * 3600}
        app.conf.update(broker_url=settings.broker_url, broker_transport_options=options | visibility)
    else:
        app.conf.update(
            broker_url="embedded",  # a host name, which kombu wants and the transport ignores
            broker_transport="chatplate.services.embedded_broker:Transport",
            broker_transport_options={"path": str(settings.in_home("broker.sqlite"))},
        )
    return app


def send(app: "Celery", task: str, row_id: str | int, **options: Any) -> None:
    """Sends a task. Call this after the row is committed. If the broker is down, a sweep sends it later."""
    try:
        app.send_task(task, args=[row_id], **options)
    except Exception as error:
        logger.warning("The broker did not take a message", extra={"task": task, "cause": summarize(error)})


def length(app: "Celery", queue: str) -> int:
    """How many messages wait in a queue."""
    with app.connection_for_write() as connection:
        declared: Any = app.amqp.queues[queue](connection.default_channel).queue_declare()
    return int(declared.message_count)
