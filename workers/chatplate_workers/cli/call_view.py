"""A completion, for a person at a terminal. The result goes to standard output, and how it came about to error."""

import json
import sys
from itertools import groupby

import click

from chatplate.cli.output import printable
from chatplate.tools.calls import Completion, Step

SHOWN_OVERRULINGS = 8


def show(completion: Completion, *, wants_call: bool, as_json: bool, place: int | None) -> bool:
    """Prints a completion, and returns whether it is a good one. In a batch, each takes a single line."""
    if not as_json:
        calls = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in completion.tool_calls]
        text = "\n".join(filter(None, [completion.content, *calls]))
        click.echo(printable(" ".join(text.splitlines()) if place else text))
        if completion.steps and (completion.tool_calls or wants_call):
            _explain(completion)
        if completion.unenforced:
            _note(f"Checked only once the call was finished: {', '.join(completion.unenforced)}.")
    if completion.tool_calls or (not wants_call and completion.finish_reason == "stop"):
        return True
    cause = completion.error or {"length": "it ran out of tokens"}.get(completion.finish_reason, "it wrote text")
    _note(f"No valid call{f' for question {place}' if place else ''} ({completion.finish_reason}): {cause}.")
    return False


def _note(text: str) -> None:
    click.echo(printable(text), err=True)


def _explain(completion: Completion) -> None:
    steps, in_colour = completion.steps, sys.stderr.isatty()

    def run(is_forced: bool, group: list[Step]) -> str:
        text = printable("".join(step.text for step in group))
        return text if is_forced else click.style(text, fg="green", bold=True) if in_colour else f"«{text}»"

    click.echo(
        "\n" + "".join(run(key, list(group)) for key, group in groupby(steps, lambda step: step.forced)), err=True
    )
    _note(
        f"The grammar forced {sum(step.forced for step in steps)} of {len(steps)} tokens, and the model chose those "
        f"in {'green' if in_colour else '«»'}. It removed {completion.removed_probability:.0%} of a token's "
        "probability on average."
    )
    overruled = [(number, step) for number, step in enumerate(steps, 1) if step.overruled is not None]
    for number, step in overruled[:SHOWN_OVERRULINGS]:
        _note(
            f"  Token {number}: {step.text!r} in place of the model's {step.overruled!r} ({step.allowed:.0%} allowed)"
        )
    if len(overruled) > SHOWN_OVERRULINGS:
        _note(f"  and {len(overruled) - SHOWN_OVERRULINGS} more, which --json lists")
