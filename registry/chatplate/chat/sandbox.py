"""Compiles and renders untrusted templates in a child process that can be killed.

Jinja's own sandbox bounds neither time nor memory, and even compiling can hang on a constant.
"""

import atexit
import json
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector
from typing import Any

from chatplate.chat.template import Message
from chatplate.errors import TemplateError

MAX_SOURCE_CHARS = 256_000  # vendors' longest templates are under 20,000
MAX_OUTPUT_CHARS = 16_000_000
MEMORY_BYTES = 512 * 2**20
CPU_SECONDS = 2
WALL_SECONDS = 15  # far above the CPU limit, so that a busy machine does not fail a sound template

_LIMITS = {
    "time": f"It ran for more than {CPU_SECONDS} seconds",
    "memory": f"It needed more than {MEMORY_BYTES >> 20} MiB of memory",
    "output": f"It wrote more than {MAX_OUTPUT_CHARS:,} characters",
    "depth": "It nests or recurses too deeply",
}


class _Child:
    """One child for the whole process, started on first use and again after it has been killed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        line = json.dumps(request).encode() + b"\n"
        with self._lock:
            answer = {"limit": "time"}
            try:
                if reply := self._exchange(line):
                    answer = json.loads(reply)
            finally:
                if "limit" in answer:
                    self.stop()
            return answer

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()

    def _exchange(self, line: bytes) -> bytes:
        """The child's reply, or nothing when it died or ran out of time."""
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = self._start()
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError), DefaultSelector() as selector:
            self._process.stdin.write(line)
            self._process.stdin.flush()
            selector.register(self._process.stdout, EVENT_READ)
            if selector.select(WALL_SECONDS):
                return self._process.stdout.readline()
        return b""

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        script = Path(__file__).with_name("sandbox_child.py")
        limits = map(str, (CPU_SECONDS, MEMORY_BYTES, MAX_OUTPUT_CHARS))
        # The environment holds tokens, so the child gets only the way to its imports.
        return subprocess.Popen(
            [sys.executable, "-P", "-S", "-B", script, *limits],
            env={"PYTHONPATH": ":".join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )


_child = _Child()


def _run(source: str, variables: dict[str, Any] | None) -> str:
    if len(source) > MAX_SOURCE_CHARS:
        raise TemplateError(
            f"The template is over {MAX_SOURCE_CHARS:,} characters long. Is it the right file?",
            code="template_limit",
        )
    answer = _child.ask({"source": source, "variables": variables})
    if limit := answer.get("limit"):
        raise TemplateError(
            f"The template was stopped. {_LIMITS[limit]}. Look for a runaway loop, macro or constant.",
            code="template_limit",
        )
    if "error" in answer:
        verb = "compile" if variables is None else "render"
        raise TemplateError(f"The template does not {verb}: {answer['error']}")
    return answer["text"]


def check_compiles(source: str) -> None:
    _run(source, None)


def render(
    source: str,
    messages: Sequence[Message],
    *,
    special_tokens: Mapping[str, str] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    add_generation_prompt: bool = False,
) -> str:
    variables = {
        **(special_tokens or {}),
        "messages": messages,
        "tools": tools,
        "documents": None,
        "add_generation_prompt": add_generation_prompt,
    }
    return _run(source, variables)
