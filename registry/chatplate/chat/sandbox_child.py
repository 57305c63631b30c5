"""The process in which untrusted templates are compiled and rendered. sandbox.py starts it as a script.

It reads one JSON request a line and writes one JSON answer a line. It imports nothing of Chatplate's, so that
it starts fast and holds nothing worth stealing.
"""

import json
import math
import resource
import sys
import time
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


class GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the loss mask in transformers, and leaves the text as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class OutputLimitError(Exception):
    pass


def refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def template_compiler() -> Callable[[str], jinja2.Template]:
    """Jinja with the settings and helpers that transformers gives chat templates."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: time.strftime(pattern)
    return lru_cache(maxsize=128)(environment.from_string)


def render(template: jinja2.Template, variables: dict[str, Any], max_chars: int) -> str:
    pieces, length = [], 0
    for piece in template.generate(variables):
        length += len(piece)
        if length > max_chars:
            raise OutputLimitError
        pieces.append(piece)
    text = "".join(pieces)
    text.encode()  # a lone surrogate would crash whatever handles the prompt next
    return text


def describe(error: Exception) -> str:
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename in ("<template>", "<unknown>")
    ]
    return (f"line {lines[-1]}: " if lines else "") + str(error).partition("\n")[0][:500]


def renew_cpu_limit(seconds: float) -> None:
    # The limit counts the process's whole life. It ends a busy child whose parent has been killed.
    _, hard = resource.getrlimit(resource.RLIMIT_CPU)
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(time.process_time() + seconds), hard))


def main(cpu_seconds: int, memory_bytes: int, max_chars: int) -> None:
    compile_template = template_compiler()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    if sys.platform == "linux":  # macOS refuses to lower it
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    for line in sys.stdin.buffer:
        renew_cpu_limit(cpu_seconds)
        answer: dict[str, str]
        try:
            request = json.loads(line)
            template = compile_template(request["source"])
            variables = request["variables"]
            answer = {"text": "" if variables is None else render(template, variables, max_chars)}
        except MemoryError:
            answer = {"limit": "memory"}
        except RecursionError:
            answer = {"limit": "depth"}
        except OutputLimitError:
            answer = {"limit": "output"}
        except Exception as error:
            answer = {"error": describe(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
