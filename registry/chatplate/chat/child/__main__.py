"""Reads one JSON request a line, and writes a JSON list of answers a line: one for each of its jobs."""

import gc
import json
import math
import resource
import sys
import time
from functools import lru_cache
from typing import Any

from chatplate.chat.child import engine, helpers, watch

_LIMITS: dict[type[Exception], str] = {
    MemoryError: "memory",
    RecursionError: "depth",
    helpers.OutputLimitError: "output",
}


def run(source: str, mode: str, job: dict[str, Any], max_chars: int) -> dict[str, Any]:
    helpers.CLOCK.pinned = job.get("now")
    if mode == "minijinja":
        from chatplate.chat.child import second_engine

        return second_engine.render(source, job["variables"], max_chars)
    if mode == "watched":
        template = watch.watched(source)
        return template.render(job, max_chars) if job else {"outline": template.outline}
    compiled = engine.compile_source(source)
    return engine.render(compiled, job["variables"], max_chars, trace=False) if job else {}


def answer(source: str, mode: str, job: dict[str, Any], max_chars: int) -> dict[str, Any]:
    """Runs one job, and returns its output, error or limit. An empty job only compiles."""
    try:
        result = run(source, mode, job, max_chars)
        result.get("text", "").encode()  # a lone surrogate would crash whatever handles the prompt next
    except Exception as error:
        if limit := _LIMITS.get(type(error)):
            return {"limit": limit}
        message = str(error).strip().partition("\n")[0][:500].encode(errors="replace").decode()
        result = {"error": message, "line": engine.failing_line(error)}
        result["refused"] = isinstance(error, helpers.RefusalError)
    result["escapes"] = watch.take_escapes()
    return {key: value for key, value in result.items() if value}


@lru_cache(maxsize=1)  # it changes only once in a second of work
def limit_cpu(total_seconds: int) -> None:
    """Limits the CPU time of the process's whole life. This also ends a busy child whose parent has been killed."""
    resource.setrlimit(resource.RLIMIT_CPU, (total_seconds, resource.getrlimit(resource.RLIMIT_CPU)[1]))


def main(cpu_seconds: int, memory_bytes: int, max_chars: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    if sys.platform == "linux":  # macOS refuses to lower it
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    gc.freeze()
    gc.set_threshold(50_000)  # compiling makes many objects and few cycles
    source = ""  # a request leaves it out when it is the same as the last
    for line in sys.stdin.buffer:
        limit_cpu(math.ceil(time.process_time() + cpu_seconds))
        request = json.loads(line.decode())
        source, answers, room = request.get("source", source), [], max_chars
        for job in request["jobs"]:
            answers.append(answer(source, request["mode"], job, room))
            room -= len(answers[-1].get("text", ""))
            if answers[-1].get("limit", "depth") != "depth":
                break
        sys.stdout.buffer.write(json.dumps(answers).encode() + b"\n")
        sys.stdout.buffer.flush()


main(*map(int, sys.argv[1:]))
