"""YAML read as JSON data. PyYAML's own rules would turn `on`, `no` and dates into other things than text."""

import re
from typing import Any

import yaml

MAX_VALUES = 1_000_000  # aliases can make a small file huge


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


for _tag, _pattern in {
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "null|Null|NULL|~|",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?|-?[0-9]+[eE][-+]?[0-9]+",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def load_yaml(text: str) -> Any:
    if not text.strip():
        raise ValueError("it is empty")
    room = MAX_VALUES

    def plain(value: Any) -> Any:
        nonlocal room
        if (room := room - 1) < 0:
            raise ValueError(f"it holds over {MAX_VALUES:,} values")
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"it holds a {type(value).__name__}, which JSON cannot")
        return value

    try:
        return plain(yaml.load(text, _Loader))
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>",', "at").split())) from error
