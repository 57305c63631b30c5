"""Tool calls, and what a model's reply amounts to."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from chatplate.chat.template import Message

FinishReason = Literal["tool_calls", "stop", "length", "invalid_call"]


class ToolCall(BaseModel):
    name: str
    arguments: dict[str, Any]
    id: str | None = Field(default=None, exclude_if=lambda value: value is None)  # the model's own, or ours


class Step(BaseModel):
    """One token of a constrained reply."""

    text: str
    forced: bool  # the grammar left no choice, so it needed no forward pass of its own
    allowed: float  # the probability that the model gave to all that the grammar allowed
    log_probability: float = 0  # that the model gave to this token
    overruled: str | None = None  # the model's first choice, if that was not allowed


class Completion(BaseModel):
    """A parsed reply. An invalid or cut-off call is never listed: its text is `content`, and `error` says why."""

    role: Literal["assistant"] = "assistant"  # a template drops a message that has none
    content: str | None = None
    tool_calls: list[ToolCall] = []
    finish_reason: FinishReason
    error: str | None = None
    reasoning: str | None = None
    unenforced: list[str] = []  # schema keywords that were only checked once the call was finished
    steps: list[Step] = []  # only when asked for
    text: str = Field(default="", exclude=True)  # the whole reply, as the model wrote it

    @property
    def removed_probability(self) -> float:
        """How much of its probability the grammar took from the model, as a mean over the tokens."""
        return sum(1 - step.allowed for step in self.steps) / max(len(self.steps), 1)

    def message(self) -> Message:
        """The reply as an OpenAI-style message, to be appended to the chat."""
        calls = as_message(self.tool_calls, as_strings=True) if self.tool_calls else {}
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return calls | {"role": "assistant", "content": self.content} | reasoning


def call_id(call: ToolCall, index: int) -> str:
    return call.id or f"call{index:05}"  # Mistral's templates insist on nine letters and digits


def as_message(calls: Sequence[ToolCall], *, as_strings: bool = False) -> Message:
    """The assistant's turn that makes these calls."""
    listed = [
        {
            "id": call_id(call, index),
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False) if as_strings else call.arguments,
            },
        }
        for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}
