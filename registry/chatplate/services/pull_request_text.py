"""The words of a pull request. Whatever came from the model or its files goes inside code fences."""

import re

from chatplate.db.models import Proposal, ProposalState
from chatplate.hub.checkpoint import GENERATION_CONFIG
from chatplate.hub.edit import stops_left, stops_to_add
from chatplate.report_text import percent
from chatplate.settings import Settings

# The bot knows its own pull requests by this title. Changing it would make the bot repeat them.
TITLE = "Add a chat template, verified against the weights"
OPT_OUT_WORDS = "chatplate opt-out"
MAX_QUOTED_CHARS = 1500
_TRY_IT = """\
from transformers import pipeline

chat = pipeline("text-generation", "{model}", revision="refs/pr/N")  # N is this pull request's number
"""
# The pull request's branch still holds the weights that it was opened on.
_TRY_UPDATE = """\
from huggingface_hub import hf_hub_download
from transformers import pipeline

chat = pipeline("text-generation", "{model}", revision="{commit}"{stops})
template = hf_hub_download("{model}", "chat_template.jinja", revision="refs/pr/{number}")
chat.tokenizer.chat_template = open(template, encoding="utf-8").read()
"""
_ASK = """\
messages = [{"role": "user", "content": "What is the capital of France?"}]
print(chat(messages, do_sample=False)[0]["generated_text"][-1])"""


def describe(proposal: Proposal, settings: Settings) -> str:
    """The description of its pull request or, while an update waits, the comment that goes with that."""
    report, model = proposal.verification.report, proposal.model.hub_id
    assert report.template
    sample = min(report.samples, key=lambda sample: not sample.stopped, default=None)
    added = stops_to_add(report) if GENERATION_CONFIG in proposal.hashes else {}
    unmended = stops_left(report, proposal.hashes)
    evidence = f"{(settings.public_url or '').rstrip('/')}/models/{model}?revision={report.revision}"
    is_update = proposal.number and proposal.state in (ProposalState.PENDING, ProposalState.APPROVED)
    stops = f", eos_token_id={[token for token in report.stop_token_ids or [] if token is not None]}" if added else ""
    trial = (_TRY_UPDATE if is_update else _TRY_IT).format(
        model=model, commit=report.revision, number=proposal.number, stops=stops
    )
    sections = [
        is_update and "The checkpoint was verified again, and this pull request is updated.",
        "This checkpoint has no chat template, so `apply_chat_template` fails on it and servers have to guess its "
        f"prompt format. This adds the `{report.template.name}` format as `chat_template.jinja`, and the same text in "
        "`tokenizer_config.json`. Tools differ in which copy they read, so keep the two equal.",
        added
        and f"It also adds the end-of-turn id ({', '.join(map(str, added.values()))}) to `eos_token_id` in "
        "`generation_config.json`. Without that, generation runs past the end of a reply.",
        f"### Why this format\n\nIt was verified against the weights at commit `{report.revision}`"
        + ("." if report.confidence is None else f", with a confidence of {percent(report.confidence)}.")
        + (f" [See all the evidence]({evidence})." if settings.public_url else ""),
        _bullets(report.reasons),
        sample and f"A prompt in this format, and the model's reply:\n\n{_quoted(sample.prompt + sample.reply)}",
        report.tool_trial
        and f"### Tool trial\n\nThis does not bear on the verdict.\n\n{_quoted(report.tool_trial.summary())}",
        "### Not tested",
        _bullets([*report.undetermined, "The quality of the model's answers, and any runtime but transformers."]),
        unmended and "Generation does not stop by itself at the following. Pass it as a stop string.",
        unmended and _bullets(unmended),
        "### Try it",
        _fenced(trial + _ASK, "python"),
        "---\nOpened by Chatplate, a bot that tests chat templates against model weights. It is run by "
        f"{settings.bot_operator or 'the account that opened this'}. To decline, close this: the bot opens no second "
        f"one here. To keep it from all your repositories, comment `{OPT_OUT_WORDS}`.",
    ]
    return "\n\n".join(section for section in sections if section and isinstance(section, str)) + "\n"


def farewell(reason: str) -> str:
    return f"The bot is closing this pull request, and will open no other here.\n\n{_quoted(reason)}\n"


def asks_to_opt_out(comment: str) -> bool:
    """A quotation of our own description does not."""
    own = (line for line in comment.splitlines() if not line.lstrip().startswith(">") and "To keep it" not in line)
    return any(re.search(r"chatplate\W{0,3}opt\W?out", line, re.IGNORECASE) for line in own)


def _bullets(lines: list[str]) -> str:
    return _fenced("\n".join(f"- {_shortened(line)}" for line in lines), "text")


def _quoted(text: str) -> str:
    return _fenced(_shortened(text), "text")


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_QUOTED_CHARS else f"{text[:MAX_QUOTED_CHARS]} [...]"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
