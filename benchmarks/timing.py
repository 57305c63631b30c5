"""What is timed, and how: a row has Chatplate's side and perhaps a peer's, each run at every size."""

import hashlib
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

ENOUGH_SECONDS = 0.5  # of timed runs, for one side at one size
MAX_RUNS = 25
TOO_STEEP = 1.5  # how much faster than its input a time may grow before it is flagged


class NotInstalledError(Exception):
    pass


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int
    digest: str | None = None  # of the output, where both sides must give the same


@dataclass(frozen=True)
class Row:
    feature: str
    interface: str
    unit: str
    sizes: Sequence[int]  # the last is ten times the one before it, which is the usual size
    ours: Callable[..., Timing]  # takes the bench and a size
    peer_name: str = ""
    peer: Callable[..., Timing] | None = None

    @property
    def name(self):
        return f"{self.feature}, {self.interface}"


def digest_of(texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def timed(work: Callable[[], object], pids: Iterable[object] = ("self",)) -> tuple[Timing, object]:
    """With the peak of the largest of these processes while the work lasted. Linux only."""
    folders = [Path("/proc", str(pid)) for pid in pids]
    for folder in folders:
        (folder / "clear_refs").write_text("5")  # forgets the peak so far
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    lines = (line for folder in folders for line in (folder / "status").read_text().splitlines())
    return Timing(seconds, max(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))), result


def prepare_and_time(prepare, *arguments):
    try:
        work = prepare(*arguments)
    except ModuleNotFoundError as error:
        raise NotInstalledError(error.name) from None
    timing, texts = timed(work)
    return replace(timing, digest=texts and digest_of(texts))


def median_of(run: Callable[[], Timing]) -> Timing:
    started, timings = time.perf_counter(), [run()]
    while time.perf_counter() - started < ENOUGH_SECONDS and len(timings) < MAX_RUNS:
        timings.append(run())
    seconds = statistics.median(one.seconds for one in timings)
    return replace(timings[0], seconds=seconds, peak_bytes=max(one.peak_bytes for one in timings))


def grows_too_fast(sizes: Sequence[int], seconds: Sequence[float]) -> bool:
    """From the usual size to the largest. A fixed cost would hide it, so the small input's time is taken off."""
    if len(sizes) < 2:
        return False
    # No more than half, or the noise in a nearly flat row would decide.
    fixed = min(seconds[0], seconds[-2] / 2) if len(sizes) > 2 else 0
    return (seconds[-1] - fixed) / (seconds[-2] - fixed) > TOO_STEEP * sizes[-1] / sizes[-2]
