"""The words of a pull request. Whatever came from the model or its files goes inside code fences."""

import re

from chatplate.report import Report

# The bot knows its own pull requests by this title. Changing it would make the bot repeat them.
TITLE = "Add a chat template, verified against the weights"


def describe(report: Report) -> str:
    assert report.template
    sample = report.samples[0]
    sections = [
        "This checkpoint ships no chat template, so `apply_chat_template` fails on it and servers have to "
        f"guess its prompt format. This adds the **{report.template.name}** format as `chat_template.jinja`, "
        "and the same text under `chat_template` in `tokenizer_config.json`. Tools differ in which copy they "
        "read, so keep the two equal.",
        f"### Evidence\n\nVerdict: **{report.verdict}**, from the weights at commit `{report.revision}`.",
        _fenced(_bullets(report.reasons)),
        "A prompt in this format, and the model's reply:",
        _fenced(sample.prompt + sample.reply),
    ]
    if report.tool_trial:
        sections += [
            "### Tool trial\n\nThe tools were described in the prompt. This does not bear on the verdict.",
            _fenced(report.tool_trial.summary()),
        ]
    if report.warnings():
        sections += ["### Also worth fixing", _fenced(_bullets(report.warnings()))]
    if report.undetermined:
        sections += ["### Not determined", _fenced(_bullets(report.undetermined))]
    sections.append(
        "---\nOpened automatically by Chatplate, a bot that tests chat templates against model weights. "
        "To decline, close this pull request: the bot opens no second one for a repository."
    )
    return "\n\n".join(sections) + "\n"


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
