"""A template instrumented for the checks: it renders the same, and records its comparisons and blank space."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.parser import Parser

from chatplate.chat.child import engine
from chatplate.chat.child.switches import SwitchFinder

MAX_VALUES = 200
_SEARCHES = {"startswith", "endswith", "find", "rfind", "index", "count", "split", "rsplit", "partition", "replace"}
_COMPARISONS = {"in", "eq", "equalto", "ne", "replace", "select", "reject", "selectattr", "rejectattr"}
_INTERNAL = re.compile(r"__\w+|_[A-Z]\w*__\w+|mro|(gi|cr|ag|tb|f)_(frame|code|globals|locals|builtins|back)")
_INTERNAL_IN_TEXT = re.compile(r"__(class|globals|builtins|import|subclasses|mro|bases?|init|getattribute|dict)__")
_LOADING = (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)
_MAPPING_METHODS = {"items", "keys", "values", "get"}
_NEEDLESS_GLOBALS = {"lipsum", "cycler", "joiner", "self"}


@dataclass
class _Notes:
    """What the instrumentation has recorded of the render that is running."""

    records_operands: bool = False
    without_layout: bool = False
    operands: dict[int, list[Any]] = field(default_factory=dict)
    layout: dict[int, str] = field(default_factory=dict)
    shadowed: dict[int, str] = field(default_factory=dict)
    escapes: list[tuple[int, str]] = field(default_factory=list)


_notes = _Notes()


class _Environment(engine.Environment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        if _INTERNAL.fullmatch(attribute):
            _notes.escapes.append((0, attribute))
        return super().unsafe_undefined(obj, attribute)


@jinja2.pass_context  # so that Jinja does not run it while compiling
def _operand(_context: object, value: Any, site: int) -> Any:
    if _notes.records_operands:
        _notes.operands.setdefault(site, []).append(value)
    return value


@jinja2.pass_context
def _layout(_context: object, blank: str, line: int) -> str:
    _notes.layout[line] = blank
    return "" if _notes.without_layout else blank


@jinja2.pass_context
def _owner(_context: object, value: Any, place: tuple[int, str]) -> Any:
    """Records `.items` and the like on a mapping with such a key: Jinja2 finds the method, other engines the key."""
    if isinstance(value, dict) and place[1] in value:
        _notes.shadowed[place[0]] = place[1]
    return value


_ENVIRONMENT = _Environment()
_ENVIRONMENT.filters.update(watch_operand=_operand, watch_layout=_layout, watch_owner=_owner)


class Watched:
    """A compiled, instrumented template, with the outline of its source."""

    def __init__(self, source: str) -> None:
        self._sites: list[tuple[int, list[Any]]] = []  # each comparison's line and constants
        self.outline: dict[str, list[Any]] = {"literals": [], "names": [], "escapes": [], "numbers": []}
        self._switches, self._kinds = SwitchFinder(), set[type]()
        # `parse` would walk the tree once more, to set the environment that `_visit` sets.
        tree = nodes.Template(Parser(_ENVIRONMENT, source).subparse(), lineno=1)
        self._visit(tree)
        self.outline["switches"] = list(self._switches.switches(_ENVIRONMENT.globals))
        self._template = _ENVIRONMENT.from_string(tree)

    def render(self, job: dict[str, Any], max_chars: int) -> dict[str, Any]:
        _notes.records_operands, _notes.without_layout = bool(job.get("marks")), bool(job.get("without_layout"))
        _notes.operands, _notes.layout, _notes.shadowed = {}, {}, {}
        answer = engine.render(self._template, job["variables"], max_chars, trace=bool(job.get("trace")))
        answer["shadowed"] = list(_notes.shadowed.items())
        return answer | {"layout": list(_notes.layout.items()), "sought": self._sought(job.get("marks") or [])}

    def _sought(self, marks: list[str]) -> list[tuple[int, str]]:
        """The strings that the template compared with a text that holds one of the marks, each with its line."""
        found: dict[str, int] = {}
        for site, operands in _notes.operands.items():
            line, constants = self._sites[site]
            values = [
                item
                for value in (*operands, *constants)
                for item in _items(value)
                if isinstance(item, str) and item.strip()
            ]
            unmarked = [value for value in values if not any(mark in value.lower() for mark in marks)]
            if len(unmarked) < len(values):
                found |= {value[:200]: line for value in unmarked}
        return [(line, value) for value, line in found.items()][:MAX_VALUES]

    def _visit(self, node: Any) -> None:
        for child in node.iter_child_nodes():
            self._visit(child)
        self._switches.note(node)
        kind, node.environment = type(node), _ENVIRONMENT
        self._kinds.add(kind)
        if kind in (nodes.Template, nodes.For):
            node.find_all = partial(self._find_all, node)
        if kind is nodes.Name:
            self.outline["names"].append(node.name)
        elif kind is nodes.TemplateData:
            self._note_text(node.lineno, node.data)
        elif kind is nodes.Const and isinstance(node.value, str):
            self._note_text(node.lineno, node.value)
        elif kind is nodes.Output:
            node.nodes = [_watching_layout(child) for child in node.nodes]
        else:
            self._note_escape(node)
            self._watch_comparison(node)
            if kind is nodes.Getattr and node.attr in _MAPPING_METHODS:
                node.node = _filtered(node.node, "watch_owner", (node.lineno, node.attr))

    def _find_all(self, node: nodes.Node, kind: Any) -> Iterator[Any]:
        """`Node.find_all`, skipped for absent kinds: the compiler searches for blocks and imports many times."""
        return nodes.Node.find_all(node, kind) if any(issubclass(one, kind) for one in self._kinds) else iter(())

    def _note_text(self, line: int, text: str) -> None:
        self.outline["literals"].append((line, text))
        if internal := _INTERNAL_IN_TEXT.search(text):
            self.outline["escapes"].append((line, internal[0]))

    def _note_escape(self, node: Any) -> None:
        name: object = None
        if isinstance(node, nodes.Getattr | nodes.Getitem):
            name = node.attr if isinstance(node, nodes.Getattr) else _constant(node.arg)
            if isinstance(node.node, nodes.Name) and node.node.name in _NEEDLESS_GLOBALS:
                self.outline["escapes"].append((node.lineno, f"the insides of {node.node.name}"))
        elif isinstance(node, nodes.Filter) and node.name == "attr" and node.args:
            name = _constant(node.args[0])
        elif isinstance(node, _LOADING):
            self.outline["escapes"].append((node.lineno, "another file"))
        if isinstance(name, str) and _INTERNAL.fullmatch(name):
            self.outline["escapes"].append((node.lineno, name))

    def _watch_comparison(self, node: Any) -> None:
        if isinstance(node, nodes.Compare):
            if not any(map(_is_role, (node.expr, node.ops[0].expr))):
                node.expr, *others = self._watch(node.lineno, [node.expr, *(operand.expr for operand in node.ops)])
                for operand, other in zip(node.ops, others, strict=True):
                    operand.expr = other
        elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr) and node.node.attr in _SEARCHES:
            node.node.node, *node.args[:1] = self._watch(node.lineno, [node.node.node, *node.args[:1]])
        elif isinstance(node, nodes.Test | nodes.Filter) and node.name in _COMPARISONS and node.node:
            node.node, *node.args = self._watch(node.lineno, [node.node, *node.args])

    def _watch(self, line: int, operands: list[Any]) -> list[Any]:
        constants = [operand.value for operand in operands if isinstance(operand, nodes.Const)]
        self.outline["numbers"] += [(line, value) for value in constants if type(value) is int]
        self._sites.append((line, constants))
        site = len(self._sites) - 1
        return [one if isinstance(one, nodes.Const) else _filtered(one, "watch_operand", site) for one in operands]


def _items(value: Any) -> list[Any]:
    """The values in a comparison's operand. A message counts as its content."""
    items = value if isinstance(value, list | tuple | dict) else [value]
    return [item.get("content") if isinstance(item, dict) else item for item in items]


def _constant(node: Any) -> object:
    with suppress(nodes.Impossible):
        return node.as_const()
    return None


def _is_role(node: Any) -> bool:
    key = node.attr if isinstance(node, nodes.Getattr) else getattr(getattr(node, "arg", None), "value", None)
    return key in ("role", "type")


def _watching_layout(node: Any) -> Any:
    """Instruments blank space that stands between tags, as opposed to blank space in a string."""
    if isinstance(node, nodes.TemplateData) and node.data.isspace():
        blank = nodes.Const(node.data, lineno=node.lineno, environment=_ENVIRONMENT)
        return _filtered(blank, "watch_layout", node.lineno)
    return node


def _filtered(node: Any, name: str, argument: object) -> nodes.Filter:
    arguments = [nodes.Const(argument, environment=_ENVIRONMENT)]
    return nodes.Filter(node, name, arguments, [], None, None, lineno=node.lineno, environment=_ENVIRONMENT)


@lru_cache(maxsize=8)
def watched(source: str) -> Watched:
    return Watched(source)


def take_escapes() -> list[tuple[int, str]]:
    """Returns and forgets the Python internals that the last render tried to read."""
    escapes, _notes.escapes = _notes.escapes[:MAX_VALUES], []
    return escapes
