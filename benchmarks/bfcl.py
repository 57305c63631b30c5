"""The Berkeley Function Calling Leaderboard's cases (the Gorilla team, Apache-2.0), and its rules for a right call."""

import json
import random
import re
from dataclasses import dataclass

from benchmarks import DATA
from chatplate.tools.schemas import Tool, parse_tools

TYPES = {"dict": "object", "float": "number", "tuple": "array"}
TUNING_CASES = 60  # of each shuffled set; the prompt's wording was chosen on these, and they are never reported


@dataclass(frozen=True)
class Case:
    question: str
    tools: list[Tool]
    accepted: list[dict]  # for each call, its tool's name and the accepted values of each argument


def json_schema(node: dict) -> dict:
    schema = {key: value for key, value in node.items() if key != "optional" and (key, value) != ("type", "any")}
    if "type" in schema:
        schema["type"] = TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        schema["properties"] = {name: json_schema(inner) for name, inner in schema["properties"].items()}
    return schema | ({"items": json_schema(schema["items"])} if "items" in schema else {})


def load(name: str, *, tuning: bool = False) -> list[Case]:
    """In a fixed random order."""

    def rows(path):
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []

    file = f"BFCL_v4_{name}.json"
    answers = {row["id"]: row["ground_truth"] for row in rows(DATA / "bfcl/possible_answer" / file)}
    cases = rows(DATA / "bfcl" / file)
    random.Random(0).shuffle(cases)
    return [
        Case(
            row["question"][0][-1]["content"],
            parse_tools([one | {"parameters": json_schema(one["parameters"])} for one in row["function"]]),
            answers.get(row["id"], []),
        )
        for row in (cases[:TUNING_CASES] if tuning else cases[TUNING_CASES:])
    ]


def matches(value, accepted) -> bool:
    if isinstance(accepted, dict):
        return isinstance(value, dict) and arguments_match(value, accepted)
    if isinstance(accepted, list):
        return isinstance(value, list) and len(value) == len(accepted) and all(map(matches, value, accepted))
    if isinstance(accepted, str) and isinstance(value, str):
        return len({re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"') for text in (value, accepted)}) == 1
    return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)


def arguments_match(arguments: dict, accepted: dict) -> bool:
    """An empty string among the accepted values makes an argument optional."""
    options = {key: values if isinstance(values, list) else [values] for key, values in accepted.items()}
    return arguments.keys() <= options.keys() and all(
        any(matches(arguments[key], one) for one in values) if key in arguments else "" in values
        for key, values in options.items()
    )


def is_right(case: Case, calls) -> bool:
    waiting = list(case.accepted)
    for call in calls:
        found = next(
            (one for one in waiting if call.name in one and arguments_match(call.arguments, one[call.name])), None
        )
        if found is None:
            return False
        waiting.remove(found)
    return not waiting
