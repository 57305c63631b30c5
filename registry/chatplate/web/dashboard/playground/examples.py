"""The conversations and the template that the playground offers, as the values of its fields."""

import json
from importlib.resources import files
from typing import Any

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Example
from chatplate.chat.checks.prober import example_of

TOOL_TEMPLATE = files(__package__).joinpath("tools_example.jinja").read_text(encoding="utf-8")
_OWN_FIELDS = {"messages", "tools", "add_generation_prompt", "prompt"}


def as_json(document: object) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False)


def fields_of(example: Example) -> dict[str, Any]:
    """An example as the fields' values. Options with no field go beside the messages, as for `chatplate render`."""
    options = example.model_dump(exclude=_OWN_FIELDS, exclude_defaults=True)
    if is_prefill := example.continue_final_message is True:
        del options["continue_final_message"]
    rows = ",\n".join(f"  {json.dumps(message, ensure_ascii=False)}" for message in example.messages)
    opening = f'{json.dumps(options, ensure_ascii=False)[:-1]}, "messages": ' if options else ""
    return {
        "messages": f"{opening}[\n{rows}\n]{'}' * bool(options)}",
        "tools": as_json(example.tools) if example.tools else "",
        "generation_prompt": example.add_generation_prompt,
        "prefill": is_prefill,
    }


EXAMPLES = {
    label: fields_of(example_of(chat))
    for label, chat in {
        "A question": probes.SYSTEM,
        "Several turns": probes.SYSTEM_SECOND_PROMPT,
        "A reply to continue": probes.PREFILL,
        "Reasoning": probes.THOUGHTS[1][1],
        "Content parts": probes.PARTS,
        "A tool call and its result": probes.CALL_RESULT,
    }.items()
}
