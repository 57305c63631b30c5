"""Compiles and renders untrusted templates in a child process that can be killed.

Jinja's own sandbox bounds neither time nor memory, and even compiling can hang on a constant.
"""

import atexit
import json
import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, to_json

from chatplate.errors import InvalidInputError, TemplateError, TemplateLimitError, summarize

MAX_SOURCE_CHARS = 256_000  # vendors' longest templates are under 20,000
MAX_OUTPUT_CHARS = 16_000_000
MEMORY_BYTES = 512 * 2**20
CPU_SECONDS = 2
WALL_SECONDS = 15  # far above the CPU limit, so that a busy machine does not fail a sound template
MAX_CHILDREN = min(os.cpu_count() or 1, 8)  # for one stream of chats
MAX_RUNNING = 12  # above what the server's slow routes can take, so that a lookup finds a child

Mode = Literal["jinja2", "watched", "minijinja"]  # `watched` is Jinja2 that reports to the checks
Places = Sequence[tuple[int, str]]  # texts, each with its line in the template

_LIMITS = {
    "time": f"It ran for more than {CPU_SECONDS} seconds",
    "memory": f"It needed more than {MEMORY_BYTES >> 20} MiB of memory",
    "output": f"It wrote more than {MAX_OUTPUT_CHARS:,} characters",
    "depth": "It nests or recurses too deeply",
}


@dataclass(slots=True)
class Output:
    """One rendered chat, or its error."""

    text: str = ""
    spans: Sequence[tuple[int, int]] = ()  # of the `generation` blocks
    error: TemplateError | None = None
    # The rest comes only from `watched`.
    lines: Sequence[tuple[int, int]] = ()  # where each piece of the text starts, and the line that wrote it
    layout: Places = ()  # the blank space between tags that it wrote
    sought: Places = ()  # the strings that it compared with the job's `marks`
    escapes: Places = ()  # the Python internals that it tried to read
    shadowed: Places = ()  # methods of a mapping that it called where the mapping has a key of that name


@dataclass(frozen=True)
class Outline:
    """The literals, names and switches in a template's source, whether or not a render reaches them."""

    literals: Places
    names: Sequence[str]
    escapes: Places
    numbers: Sequence[tuple[int, int]]  # each line and integer in a comparison
    switches: Sequence[tuple[str, Any]] = ()  # the variables that the caller may set, each with a value to try


class _Child:
    def __init__(self) -> None:
        limits = map(str, (CPU_SECONDS, MEMORY_BYTES, MAX_OUTPUT_CHARS))
        # The environment holds tokens, so the child gets only the import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", "-B", "-m", "chatplate.chat.child", *limits],
            env={"PYTHONPATH": ":".join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self.process.stdout
        self._replies = select.poll()
        self._replies.register(self.process.stdout, select.POLLIN)
        self.source: str | None = None

    def exchange(self, source: str, request: bytes) -> bytes:
        """Sends a request, which is JSON with no source. The reply is empty if the child died or ran out of time."""
        assert self.process.stdin
        assert self.process.stdout
        if source != self.source:  # sending a long one takes longer than rendering a chat with it
            request, self.source = b'{"source":%b,%b' % (_to_json(source), request[1:]), source
        with suppress(BrokenPipeError):
            self.process.stdin.write(request + b"\n")
            self.process.stdin.flush()
            if self._replies.poll(WALL_SECONDS * 1000):
                return self.process.stdout.readline()
        return b""

    def stop(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()


class _Pool:
    """Child processes, started on demand. The one that last compiled a template is preferred for it."""

    def __init__(self) -> None:
        self.idle: list[_Child] = []
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_RUNNING)
        atexit.register(self.stop)

    def ask(self, source: str, request: bytes) -> list[dict[str, Any]]:
        with self._slots:
            child = self._take(source)
            try:
                reply = child.exchange(source, request)
                answers: list[dict[str, Any]] = json.loads(reply) if reply.endswith(b"\n") else [{"limit": "time"}]
            except BaseException:
                child.stop()  # its answer would go to whoever asks next
                raise
            if _passed_limit(answers):
                child.stop()
            else:
                self._put_back(child)
            return answers

    def warm_up(self) -> None:
        """Starts a child unless one is idle, so that it can import Jinja while the caller does other work."""
        self._put_back(self._take(""))

    def _put_back(self, child: _Child) -> None:
        with self._lock:
            self.idle.append(child)

    def _take(self, source: str) -> _Child:
        with self._lock:
            while self.idle:
                self.idle.remove(child := next((one for one in self.idle if one.source == source), self.idle[-1]))
                if child.process.poll() is None:  # false too in a fork, which must not share its parent's pipes
                    return child
                child.stop()
        return _Child()

    def stop(self) -> None:
        with self._lock:
            while self.idle:
                self.idle.pop().stop()


_pool = _Pool()
warm_up = _pool.warm_up


def _passed_limit(answers: list[dict[str, Any]]) -> bool:
    """Whether the child passed a limit, and so must be replaced. Deep recursion fails cleanly, so it does not count."""
    return answers[-1].get("limit") not in (None, "depth")


def run_one(source: str, job: Mapping[str, Any], mode: Mode = "jinja2") -> Output:
    """Renders a job under the limits. A job has `variables`, and may pin the time as `now`."""
    return _output(_ask(source, [job], mode)[0], "render")


def run(
    source: str, jobs: Sequence[Mapping[str, Any]], mode: Mode = "jinja2", threads: Executor | None = None
) -> Iterator[Output]:
    """Renders jobs in one request to a child, with the same results as `run_one`.

    With `threads`, a child starts on them at once. Otherwise none does until an output is wanted.
    """
    ask = partial(_ask, source, jobs, mode)
    return _outputs(source, jobs, mode, threads.submit(ask).result if threads and jobs else ask)


def _outputs(
    source: str, jobs: Sequence[Mapping[str, Any]], mode: Mode, wait: Callable[[], list[dict[str, Any]]]
) -> Iterator[Output]:
    answers = wait() if jobs else []
    if len(jobs) > 1 and _passed_limit(answers):
        # They may only have passed a limit together, so each is tried alone when its output is wanted.
        yield from (run_one(source, job, mode) for job in jobs)
    else:
        yield from (_output(answer, "render") for answer in answers)


def check_compiles(source: str) -> None:
    """Raises TemplateError if the template does not compile."""
    _compile(source, "jinja2")


def outline_of(source: str) -> Outline:
    return Outline(**_compile(source, "watched")["outline"])


def _compile(source: str, mode: Mode) -> dict[str, Any]:
    [answer] = _ask(source, [{}], mode)
    if "outline" not in answer and (error := _output(answer, "compile").error):
        raise error
    return answer


def _ask(source: str, jobs: Sequence[Mapping[str, Any]], mode: Mode) -> list[dict[str, Any]]:
    if len(source) > MAX_SOURCE_CHARS:
        raise TemplateLimitError(f"The template is over {MAX_SOURCE_CHARS:,} characters long. Is it the right file?")
    return _pool.ask(source, _to_json({"mode": mode, "jobs": jobs}))


def _to_json(value: object) -> bytes:
    try:
        # Whatever is not plain data, such as an image, reaches the template as the name of its type.
        return to_json(value, fallback=lambda one: f"<{type(one).__name__}>")
    except PydanticSerializationError as error:
        raise InvalidInputError(
            f"The template or the conversation nests too deeply, or is not valid text ({summarize(error)}). Correct it."
        ) from error


def _output(answer: dict[str, Any], step: str) -> Output:
    if limit := answer.get("limit"):
        advice = "Look for a runaway loop, macro or constant."
        stopped = TemplateLimitError(f"The template was stopped. {_LIMITS[limit]}. {advice}")
        stopped.cause, stopped.limit = _LIMITS[limit].lower(), limit
        return Output(error=stopped)
    if "error" in answer or "line" in answer:
        cause, line = answer.get("error", "it gave no reason"), answer.get("line")
        where = f"line {line}: " if line else ""
        error = TemplateError(f"The template does not {step}: {where}{cause}")
        error.cause, error.line, error.is_refusal = cause, line, answer.get("refused", False)
        return Output(error=error, escapes=answer.get("escapes", ()))
    return Output(**answer)
