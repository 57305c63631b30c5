"""Jinja2, set up as transformers sets it up."""

from collections.abc import Callable
from functools import lru_cache
from types import BuiltinMethodType, SimpleNamespace
from typing import Any

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from chatplate.chat.child import helpers

_DICT_ATTRIBUTES = frozenset(dir(dict))
# The commonest attributes that Jinja's sandbox allows. Asking it each time is slow.
_SAFE_ATTRIBUTES: dict[type, set[str]] = {
    dict: {"get", "items", "keys", "values"},
    str: {"split", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace"},
    jinja2.runtime.LoopContext: {"first", "last", "index", "index0"},
}


class Progress:
    """The output's length and `generation` spans so far, in the render that is running."""

    length = 0
    spans: list[tuple[int, int]]


_progress = Progress()


class GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the loss mask. Inside a macro its place comes out too early, as in transformers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    def _mark(self, caller: Callable[[], str]) -> str:
        text = caller()
        _progress.spans.append((_progress.length, _progress.length + len(text)))
        return text


class PublicNamespace(Namespace):
    """Python looks some underscore names up on the instance, so a template may set none."""

    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        Namespace.__init__(self, {_public(name): value for name, value in dict(*arguments, **named).items()})

    def __setitem__(self, name: str, value: Any) -> None:
        Namespace.__setitem__(self, _public(name), value)


def _public(name: Any) -> Any:
    if str(name).startswith("_"):
        raise SecurityError(f"a namespace cannot hold {name!r}, which starts with an underscore")
    return name


class DictMaker(SimpleNamespace):
    """The `dict` function for templates, which gives no access to the class behind it."""

    def __call__(self, /, *arguments: Any, **named: Any) -> dict[Any, Any]:
        return dict(*arguments, **named)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        extensions = [GenerationTag, jinja2.ext.loopcontrols]
        # The optimizer doubles the time to compile, and gains nothing on these templates.
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        self.filters["tojson"] = helpers.to_json
        self.globals.update(
            raise_exception=helpers.refuse,
            strftime_now=lambda format: helpers.CLOCK.strftime(format),
            dict=DictMaker(),
            namespace=PublicNamespace,
        )

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is the commonest expression, and Jinja reaches it only after catching an exception.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        if type(obj) is PublicNamespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: jinja2.runtime.Context, callee: Any, /, *arguments: Any, **named: Any) -> Any:
        # Jinja asks every callable whether it is safe and what it wants passed. For these the answers are known.
        if type(callee) is jinja2.runtime.Macro:
            arguments = (context.eval_ctx, *arguments)
        elif type(callee) is not BuiltinMethodType and callee is not PublicNamespace:
            return super().call(context, callee, *arguments, **named)
        named.pop("_loop_vars", None)
        named.pop("_block_vars", None)
        return callee(*arguments, **named)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (str, jinja2.runtime.LoopContext, PublicNamespace):  # neither containers nor internals
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def make_globals(self, d: Any) -> dict[str, Any]:
        return dict(self.globals)  # Jinja's ChainMap is slow to copy, which every render does


ENVIRONMENT = Environment()


@lru_cache(maxsize=128)
def compile_source(source: str) -> jinja2.Template:
    return ENVIRONMENT.from_string(source)


def render(template: jinja2.Template, variables: dict[str, Any], max_chars: int, *, trace: bool) -> dict[str, Any]:
    """Renders one chat. `trace` adds the line that wrote each piece; a macro's output counts for its caller."""
    pieces, lines = [], []
    _progress.length, _progress.spans = 0, []
    writer: Any = template.root_render_func(template.new_context(variables))
    for piece in writer:
        if trace:
            lines.append((_progress.length, _source_line(template, writer.gi_frame.f_lineno)))
        _progress.length += len(piece)
        if _progress.length > max_chars:
            raise helpers.OutputLimitError
        pieces.append(piece)
    return {"text": "".join(pieces), "spans": _progress.spans, "lines": lines}


@lru_cache(maxsize=1024)
def _source_line(template: jinja2.Template, compiled_line: int) -> int:
    return template.get_corresponding_lineno(compiled_line)  # which parses the whole table of lines each time


def failing_line(error: BaseException) -> int | None:
    line, step = getattr(error, "lineno", None), error.__traceback__
    while step:
        if template := step.tb_frame.f_globals.get("__jinja_template__"):
            line = _source_line(template, step.tb_lineno)
        step = step.tb_next
    return line
