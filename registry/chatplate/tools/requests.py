"""What is asked of a model that has tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from chatplate.chat.template import Message
from chatplate.tools.history import read_history
from chatplate.tools.schemas import Tool, choose_tools
from chatplate.tools.shortlist import rank_tools

MAX_LISTED = 32  # tools; of a larger set, only a shortlist is listed
SHORTLIST = 5


@dataclass(frozen=True)
class ToolRequest:
    messages: Sequence[Message]
    tools: Sequence[Tool]
    choice: str = "auto"  # or `required`, `none` or a tool's name
    parallel: bool | None = None  # by default, only where the template's own format has several calls in a turn
    shortlist: int | None = None  # how many tools to list at most

    @cached_property
    def history(self) -> list[Message]:
        return read_history(self.messages)

    @cached_property
    def offered(self) -> list[Tool]:
        """The tools that the prompt lists and the grammar allows."""
        tools = choose_tools(self.tools, self.choice)
        count = self.shortlist or (len(tools) if len(tools) <= MAX_LISTED else SHORTLIST)
        if len(tools) <= count:
            return tools
        # A follow-up such as "And in Rome?" names no tool, but the turns before it do.
        turns = [one for one in self.history if one["role"] == "user" or "tool_calls" in one][-4:]
        texts = [" ".join([one["content"], *(call.name for call in one.get("tool_calls", ()))]) for one in turns]
        return rank_tools(tools, texts)[:count]

    def check(self) -> None:
        """Refuses a faulty chat or tool choice, with no need of a model."""
        choose_tools(self.tools, self.choice)
        read_history(self.messages)

    @classmethod
    def asking(
        cls, question: str, tools: Sequence[Tool], choice: str = "auto", parallel: bool | None = None
    ) -> "ToolRequest":
        return cls([{"role": "user", "content": question}], tools, choice, parallel)
