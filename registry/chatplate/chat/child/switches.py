"""Finds a template's switches: the variables that its caller may set, such as `enable_thinking`."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

from jinja2 import nodes

MAX_VALUES = 4  # for one switch
_CHAT_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt", "continue_final_message"}
_SCOPED = {"loop", "caller", "varargs", "kwargs"}


class SwitchFinder:
    """Collects switches from the nodes of a syntax tree, which `note` is given in the source's order."""

    def __init__(self) -> None:
        self._read: dict[str, None] = {}
        self._bound: set[str] = set()
        self._optional: set[str] = set()  # given a default before they are bound
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._aliases: dict[str, str] = {}

    def note(self, node: Any) -> None:
        kind = type(node)
        if kind is nodes.Name and node.ctx == "load":
            self._read[node.name] = None
        elif kind in (nodes.Name, nodes.Macro):
            self._bound.add(node.name)
        elif kind is nodes.Assign and isinstance(node.target, nodes.Name) and (name := _variable_of(node.node)):
            self._aliases[node.target.name] = name
            if name == node.target.name:
                self._optional.add(name)
        elif kind is nodes.Test and node.name in ("defined", "undefined"):
            self._optional |= {_variable_of(node.node)} - self._bound
        elif kind is nodes.Compare and (name := _variable_of(node.expr)):
            self._values[self._aliases.get(name, name)] += _constants(node.ops[0].expr)

    def switches(self, known: Container[str]) -> Iterator[tuple[str, Any]]:
        """Yields (name, value) to try: the constants that a switch is compared to, and true and false if no number."""
        for name in self._read:
            is_given = name in known or name in _CHAT_VARIABLES or name in _SCOPED or name.endswith("_token")
            if not is_given and (name not in self._bound or name in self._optional):
                values = [*dict.fromkeys(self._values[name])][:MAX_VALUES]
                truths = () if any(type(value) is int for value in values) else (False, True)
                yield from ((name, value) for value in (*truths, *values))


def _variable_of(node: Any) -> str:
    """The variable whose value an expression is, past filters and defaults."""
    while isinstance(node, nodes.Filter | nodes.CondExpr | nodes.Or):
        node = getattr(node, "node", None) or getattr(node, "expr1", None) or getattr(node, "left", None)
    return node.name if isinstance(node, nodes.Name) else ""


def _constants(node: Any) -> list[Any]:
    items = node.items if isinstance(node, nodes.List | nodes.Tuple) else [node]
    return [item.value for item in items if isinstance(item, nodes.Const) and type(item.value) in (str, int)]
