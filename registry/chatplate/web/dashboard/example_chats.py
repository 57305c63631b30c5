"""The conversations that the playground offers, as the values of its fields."""

import json
from typing import Any

from chatplate.chat.checks import probes
from chatplate.chat.rendering import Chat


def as_json(document: object) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False)


def _fields(chat: Chat) -> dict[str, Any]:
    messages = ",\n".join(f"  {json.dumps(message, ensure_ascii=False)}" for message in chat.messages)
    return {
        "messages": f"[\n{messages}\n]",
        "tools": as_json(chat.tools) if chat.tools else "",
        "generation_prompt": chat.add_generation_prompt,
        "prefill": bool(chat.continue_final_message),
    }


EXAMPLES = {
    "A question": _fields(probes.SYSTEM),
    "Several turns": _fields(probes.SYSTEM_SECOND_PROMPT),
    "A reply to continue": _fields(probes.PREFILL),
    "Reasoning": _fields(probes.THOUGHTS[1][1]),
    "Content parts": _fields(probes.PARTS),
    "A tool call and its result": _fields(probes.CALL_RESULT),
}
