"""`chatplate call --batch` beside unconstrained decoding and llama.cpp's server, on the same BFCL cases.

python -m benchmarks.tool_call_speed PATH_OF_LLAMA_SERVER [--cases N] [--shared-tools N] [--sides NAME...]

Each side is a process of its own, timed from its start to its last answer, with `auto` and the same token limit.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import httpx2

from benchmarks import CACHE, bfcl
from benchmarks.llama_cpp import llama_server, write_gguf
from benchmarks.tool_calls import BOUNDED, GRANITE, report
from chatplate.hub.checkpoint import open_checkpoint
from chatplate.tools.calls import Completion, ToolCall
from chatplate_workers.runtime.loading import load_model

SLOTS = 4
GGUF = CACHE / "granite-q8_0.gguf"


def row(case):
    return {"messages": [{"role": "user", "content": case.question}], "tools": [one.as_openai() for one in case.tools]}


def by_command(cases, *options):
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(*(json.dumps(row(case)) for case in cases), sep="\n", file=file, flush=True)
        command = ["call", GRANITE, "--batch", file.name, "--json", f"--max-new-tokens={BOUNDED.max_new_tokens}"]
        done = subprocess.run([sys.executable, "-m", "chatplate", *command, *options], capture_output=True, check=False)
    assert done.returncode < 2, done.stderr.decode()
    return list(map(Completion.model_validate, json.loads(done.stdout)))


def by_llama_cpp(cases, program):
    def ask(case):
        body = row(case) | {"temperature": 0, "max_tokens": BOUNDED.max_new_tokens, "parallel_tool_calls": True}
        try:
            [choice] = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=3600).json()["choices"]
            made = [one["function"] for one in choice["message"].get("tool_calls", [])]
            calls = [ToolCall(name=one["name"], arguments=json.loads(one["arguments"])) for one in made]
        except (KeyError, ValueError):
            return Completion(finish_reason="invalid_call")
        tools = {tool.name: tool for tool in case.tools}
        if any(call.name not in tools or tools[call.name].fault_in(call.arguments) for call in calls):
            return Completion(finish_reason="invalid_call")
        return Completion(tool_calls=calls, finish_reason=choice["finish_reason"])

    with llama_server(program, GGUF, SLOTS) as url, ThreadPoolExecutor(SLOTS) as pool:
        return list(pool.map(ask, cases))


def main():
    sides = {
        "ToolDec": by_command,
        "unconstrained": lambda cases: by_command(cases, "--unconstrained"),
        "llama.cpp": lambda cases: by_llama_cpp(cases, arguments.program),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--cases", type=int, default=32)
    parser.add_argument("--shared-tools", type=int, default=0, help="offer each run of N cases all of their tools")
    parser.add_argument("--sides", nargs="*", choices=sides, default=list(sides))
    arguments = parser.parse_args()
    cases = bfcl.load("simple_python")[: arguments.cases]
    if size := arguments.shared_tools:
        sets = [{one.tools[0].name: one.tools[0] for one in cases[at : at + size]} for at in range(0, len(cases), size)]
        cases = [replace(case, tools=list(sets[at // size].values())) for at, case in enumerate(cases)]
    if not GGUF.exists():
        checkpoint = open_checkpoint(GRANITE)
        write_gguf(load_model(checkpoint), GGUF, checkpoint.shipped_template, gguf.GGMLQuantizationType.Q8_0)
    for name in arguments.sides:
        started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        completions = sides[name](cases)
        processor = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
        report(
            f"{name}, {time.perf_counter() - started:.0f} s ({processor:.0f} s of processor time)", cases, completions
        )


if __name__ == "__main__":
    main()
