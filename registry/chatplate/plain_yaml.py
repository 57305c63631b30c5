"""YAML 1.2 read as JSON data, within a budget. All YAML is read here."""

from typing import Any

import yaml
from yamlcore import CoreLoader  # type: ignore[import-untyped]

from chatplate.budget import Budget, OverBudgetError

_NODE_CHARACTERS = 32  # what a value is charged besides its text
_COLLECTION_TAGS = ("tag:yaml.org,2002:map", "tag:yaml.org,2002:seq")


def load_yaml(text: str, *, lenient: bool = False) -> Any:
    """Parses YAML, or raises ValueError. `lenient` lets the last of two equal keys win, as trainers and the Hub do."""
    if not text.strip():
        raise ValueError("it is empty")
    try:
        reader = _Loader(text, lenient)
        root = reader.get_single_node()
        return root and reader.plain(root)
    except OverBudgetError as error:
        raise ValueError(f"{error}; use fewer aliases and less nesting") from error
    except RecursionError as error:
        raise ValueError("it nests too deeply, or an alias holds itself") from error
    except (yaml.YAMLError, OverflowError) as error:  # the second from an escape out of range
        raise ValueError(" ".join(str(error).replace('in "<unicode string>",', "at").split())) from error


class _Loader(CoreLoader):  # type: ignore[misc]
    def __init__(self, text: str, lenient: bool) -> None:
        super().__init__(text)
        self._budget, self._lenient = Budget(len(text)), lenient

    def compose_node(self, parent: yaml.Node | None, index: object) -> Any:
        self._budget.seconds_left()  # each open bracket slows every later token
        return super().compose_node(parent, index)

    def plain(self, node: yaml.Node) -> Any:
        """Converts a node to JSON data. An alias is charged to the budget each time that it is expanded."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._budget.spend(_NODE_CHARACTERS + is_scalar * len(node.value))
        if is_scalar:
            try:
                return self.construct_object(node, deep=True)
            except (LookupError, ValueError) as error:
                raise _fault(node, f"{node.value[:40]!r} is not a valid {node.tag.rpartition(':')[2]}") from error
        if node.tag not in _COLLECTION_TAGS:
            raise _fault(node, f"JSON has nothing for the tag {node.tag[:60]}")
        return self._mapping(node) if isinstance(node, yaml.MappingNode) else list(map(self.plain, node.value))

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        """Converts a mapping. Keys stay text, as in JSON, and `<<` merges, as most readers still let it."""
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key is not text")
            self._budget.spend(len(key.value))
            if key.value == "<<" and not key.style:
                sources = self.plain(value)
                for source in reversed(sources) if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise _fault(key, "`<<` can merge only mappings")
                    merged |= source
            elif key.value in own and not self._lenient:
                raise _fault(key, f"the key {key.value[:40]!r} is repeated")
            else:
                own[key.value] = self.plain(value)
        return merged | own


def _fault(node: yaml.Node, cause: str) -> ValueError:
    return ValueError(f"at line {node.start_mark.line + 1}, {cause}")
