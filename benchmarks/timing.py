"""What is timed, and how. A row has Chatplate's side and a peer's, and the two take turns."""

import hashlib
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

ENOUGH_SECONDS = 3  # for both sides of a row at one size
MAX_RUNS = 25


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int
    digest: str | None = None  # of the output, where both sides must give the same


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    sizes: Sequence[int]
    ours: Callable[..., Timing]  # takes the bench and a size
    peer_name: str
    peer: Callable[..., Timing]


def digest_of(texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def timed(work: Callable[[], object], pids: Iterable[object] = ("self",)) -> tuple[Timing, object]:
    """Times the work, and reads the peak memory of the largest of these processes during it. Linux only."""
    folders = [Path("/proc", str(pid)) for pid in pids]
    for folder in folders:
        (folder / "clear_refs").write_text("5")  # forgets the peak so far
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    lines = (line for folder in folders for line in (folder / "status").read_text().splitlines())
    return Timing(seconds, max(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))), result


def prepare_and_time(prepare, *arguments):
    timing, texts = timed(prepare(*arguments))
    return replace(timing, digest=digest_of(texts))


def in_turns(*sides: Callable[[], Timing]) -> list[Timing]:
    """Runs the sides in turn, so that a change in the machine's load hits all. Returns each one's median."""
    rounds, spent = [], 0.0
    while spent < ENOUGH_SECONDS and len(rounds) < MAX_RUNS:
        started = time.perf_counter()
        rounds.append([side() for side in sides])
        took = time.perf_counter() - started
        # The first round also makes the inputs and starts the servers, which is no reason to stop.
        spent += took if spent else sum(one.seconds for one in rounds[0])
    return [
        Timing(statistics.median(one.seconds for one in runs), max(one.peak_bytes for one in runs), runs[0].digest)
        for runs in zip(*rounds, strict=True)
    ]
