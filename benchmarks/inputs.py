"""Inputs made from a seed, which is new in each run, so that nothing can be tuned to them."""

import json
import random
import string
from pathlib import Path
from uuid import uuid4

from benchmarks import DATA
from chatplate.chat.formats import ChatFormat

ARGUMENTS = [
    {"type": "string"},
    {"type": "boolean"},
    {"type": "integer", "minimum": 0, "maximum": 100},
    {"type": "string", "enum": ["low", "medium", "high"]},
    {"type": "array", "items": {"type": "number"}},
    {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]},
]


def unseen(source: str) -> str:
    """With a hash that no cache or store has met."""
    return f"{source}{{#- {uuid4().hex} #}}"


class Inputs:
    """The same call gives the same input, so both sides of a row get it."""

    def __init__(self, seed: int, folder: Path) -> None:
        self._seed, self._folder = seed, folder
        chooser = self.chooser("words")
        letters = string.ascii_lowercase * 4 + "é"
        self._words = ["".join(chooser.choices(letters, k=chooser.randint(2, 9))) for _ in range(5000)]

    def chooser(self, *purpose):
        return random.Random(repr((self._seed, *purpose)))

    def file(self, content, suffix=""):
        path = self._folder / f"{uuid4().hex}{suffix}"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8", newline="")
        return path

    def _text(self, chooser, fewest, most):
        return " ".join(chooser.choices(self._words, k=chooser.randint(fewest, most))).capitalize() + "."

    def _messages(self, chooser, count):
        roles = ("user", "assistant")
        return [{"role": roles[turn % 2], "content": self._text(chooser, 5, 60)} for turn in range(count)]

    def chat(self, messages):
        return self._messages(self.chooser("chat"), messages)

    def chats(self, count):
        chooser = self.chooser("chats")
        return [self._messages(chooser, chooser.choice([2, 4, 6])) for _ in range(count)]

    def training_set(self, rows):
        path = self._folder / f"chats-{rows}.jsonl"
        if not path.exists():
            lines = (json.dumps({"messages": chat}, ensure_ascii=False) + "\n" for chat in self.chats(rows))
            path.write_text("".join(lines), encoding="utf-8")
        return path

    def vendors_templates(self, count):
        return self.chooser("vendors").sample(sorted(DATA.glob("templates/*/*.jinja")), count)

    def made_up_format(self, number):
        chooser = self.chooser("format", number)
        frame = chooser.choice(["<|{}|>\n", "### {}:\n", "[{}] ", "{}: "])
        user, assistant = (frame.format(word) for word in chooser.sample(self._words, 2))
        return ChatFormat(name=f"made-up-{number}", user=(user, "\n"), assistant=(assistant, "{eos}\n"))

    def template(self, lines, *, edited=False):
        """A sound format after so many lines of optional settings. An edit rewords a tenth of them, and a delimiter."""
        chooser, blocks = self.chooser("template"), []
        for number in range(lines // 3):
            name, text = f"option_{number}", self._text(chooser, 1, 6)
            text = text.upper() if chooser.random() < 0.1 and edited else text
            blocks.append(f"{{%- if {name} is defined -%}}\n    {{{{- '{text}' ~ {name} -}}}}\n{{%- endif -%}}\n")
        return "".join(blocks) + self.made_up_format(int(edited)).template().source

    def tools(self, count, *, edited=False):
        """An edit gives the first and a tenth of the rest another optional argument."""
        chooser, tools = self.chooser("tools"), []
        for number in range(count):
            names = chooser.sample(self._words, chooser.randint(1, 6))
            properties = {
                name: chooser.choice(ARGUMENTS) | {"description": self._text(chooser, 3, 12)} for name in names
            }
            if (chooser.random() < 0.1 or not number) and edited:
                properties["added_later"] = {"type": "string"}
            parameters = {"type": "object", "properties": properties, "required": names[:2]}
            tools.append(
                {"name": f"tool_{number}", "description": self._text(chooser, 5, 25), "parameters": parameters}
            )
        return tools
