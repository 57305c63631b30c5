"""Inputs made from a seed, which is new in each run, so that nothing can be tuned to them."""

import json
import random
import string
from pathlib import Path
from uuid import uuid4

from benchmarks import DATA, training_sets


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

    def chats_file(self, rows):
        return self.file("".join(json.dumps({"messages": chat}) + "\n" for chat in self.chats(rows)), ".jsonl")

    def training_set(self, rows):
        """Rows of real prose, since the few words of `chats` would flatter a tokenizer's cache."""
        if not (path := self._folder / f"chats-{rows}.jsonl").exists():
            training_sets.write_rows(path, rows)
        return path

    def vendors_templates(self, count):
        return self.chooser("vendors").sample(sorted(DATA.glob("templates/*/*.jinja")), count)
