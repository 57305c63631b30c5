"""Reads and runs an untrusted tokenizer in a process with limits. One JSON request comes in, and one answer goes out.

A tokenizer.json holds regular expressions and replacements, which can take any time and memory.
"""

import json
import resource
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from chatplate.chat.sandbox import Output
from chatplate.chat.tokens import TokenTable
from chatplate.errors import ChatplateError
from chatplate.hub.checkpoint import Checkpoint

CPU_SECONDS = 10
MEMORY_BYTES = 2 * 2**30


@dataclass(frozen=True)
class _Downloaded(Checkpoint):
    paths: dict[str, str] = field(default_factory=dict)

    def path(self, file: str) -> Path:
        return Path(self.paths[file])


def read(name: str, commit: str, paths: dict[str, str]) -> dict[str, Any]:
    from chatplate.hub.template_files import in_checkpoint

    files = in_checkpoint(_Downloaded(name, frozenset(paths), commit, paths=paths))
    table = files.load_tokenizer() or TokenTable(name)
    return {
        "templates": files.templates if files.copies else {},
        "table": vars(replace(table, load_encoder=None)),
        "encoder": table.load_encoder().to_str() if table.load_encoder else None,
    }


def tokenize(encoder: str, controls: dict[str, int], text: str, spans: list[tuple[int, int]]) -> dict[str, Any]:
    table = TokenTable("", control_tokens=controls, load_encoder=lambda: Tokenizer.from_str(encoder))
    return {"tokens": list(map(vars, table.tokens(Output(text, spans))))}


def main(task: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    request = json.load(sys.stdin.buffer)
    try:
        answer = read(**request) if task == "read" else tokenize(**request)
    except ChatplateError as error:
        answer = {"error": str(error)}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
