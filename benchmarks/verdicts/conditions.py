"""What a verification is given besides the weights: a base model, and a card that tells the truth or lies."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from benchmarks.verdicts import recipes, training
from benchmarks.verdicts.checkpoints import Checkpoint
from chatplate.chat import catalogue
from chatplate.chat.formats import ChatFormat
from chatplate.chat.shape import shape_of
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.verify.metadata import Options

LIES = ("chatml", "alpaca", "vicuna", "zephyr", "llama-2")


@dataclass(frozen=True)
class Condition:
    has_base: bool
    card: str  # no card, truthful card, lying card or nearly true card
    claim: ChatFormat | None

    @property
    def name(self) -> str:
        return f"{'base' if self.has_base else 'no base'}, {self.card}"


def conditions(checkpoint: Checkpoint) -> Iterator[Condition]:
    chooser, truth, known = random.Random(checkpoint.name), checkpoint.format, catalogue.formats()
    others = [known[name] for name in LIES if not truth or known[name].assistant[0] != truth.assistant[0]]
    cards = {"no card": None, "lying card": chooser.choice(others)}
    if truth and checkpoint.kind in ("real, hidden", "real, renamed"):
        cards = {"no card": None}
    elif truth:
        is_changed = truth.name.startswith("near-")
        near = known[truth.name.removeprefix("near-")] if is_changed else recipes.change_slot(truth, chooser)
        cards |= {"truthful card": truth, "nearly true card": near}
    for has_base in (True, False) if checkpoint.base else (False,):
        yield from (Condition(has_base, card, claim) for card, claim in cards.items())


@contextmanager
def staged(checkpoint: Checkpoint, condition: Condition, special_tokens: dict[str, str]):
    """The checkpoint and the options for one verification."""
    truth = checkpoint.format
    visible = {
        name: one for name, one in catalogue.formats().items() if not truth or one.assistant[0] != truth.assistant[0]
    }
    hiding = patch.object(catalogue, "formats", lambda: visible) if checkpoint.hides_format else nullcontext()
    with tempfile.TemporaryDirectory() as copy, hiding:
        for file in checkpoint.folder().iterdir():
            Path(copy, file.name).symlink_to(file)
        if condition.claim:
            shape = shape_of(condition.claim.template().source, special_tokens)
            prompt = f"{shape.opening}{{prompt}}{shape.prompt_header.rstrip()}"
            Path(copy, "README.md").write_text(f"## Prompt format\n\n```\n{prompt}\n```\n")
        base = str(training.base_folder(checkpoint.base)) if condition.has_base else None
        yield open_folder(Path(copy)), Options(weights_only=not condition.claim, base=base, tool_trial=False)
