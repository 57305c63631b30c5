"""The bound on the work that a document may cause, in proportion to its own size.

A small one can stand for a huge one, through YAML's aliases, a schema's `$ref`s or a pattern's repeats. Whatever
writes those out, or evaluates them, charges a budget.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

CHARACTERS = 8_000_000  # and ten for each of the document's own
SECONDS = 1  # of this thread's CPU time, and one for each 20,000 characters
MAX_SECONDS = 60


class OverBudgetError(ValueError):
    """A document has used up its budget. The message is a clause that names the limit."""


class Budget:
    """The characters and CPU time that expanding or evaluating one document may take."""

    def __init__(self, own_characters: int = 0, max_seconds: int = MAX_SECONDS) -> None:
        self._characters = self._room = CHARACTERS + 10 * own_characters
        self._seconds = min(SECONDS + own_characters // 20_000, max_seconds)
        self._deadline = time.thread_time() + self._seconds

    def spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise OverBudgetError(f"written out in full, it would have over {self._characters:,} characters")

    def seconds_left(self) -> float:
        """Returns the CPU time that is left, or raises OverBudgetError."""
        if (left := self._deadline - time.thread_time()) <= 0:
            raise self.out_of_time()
        return left

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for work that is slow but grows no faster than the document."""
        started = time.thread_time()
        yield
        self._deadline += time.thread_time() - started

    def out_of_time(self) -> OverBudgetError:
        return OverBudgetError(f"it took over {self._seconds} s to evaluate")
