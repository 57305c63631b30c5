"""The settings, store and Celery app that one process works with."""

from functools import cached_property
from typing import TYPE_CHECKING

from chatplate.db.store import Store
from chatplate.services.queue import make_celery
from chatplate.settings import Settings, load_settings

if TYPE_CHECKING:
    from celery import Celery


class Registry:
    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or load_settings()
        self.store = Store(self.settings.store_url())

    @cached_property
    def celery(self) -> "Celery":
        return make_celery(self.settings)
