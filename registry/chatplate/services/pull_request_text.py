"""A pull request's title, description and comments. Text from the model or its files goes in code fences."""

import re

from chatplate.db.models import Proposal, ProposalState
from chatplate.hub.checkpoint import GENERATION_CONFIG
from chatplate.hub.edit import stops_left, stops_to_add
from chatplate.report_text import percent
from chatplate.settings import Settings
from chatplate.snippets import Snippets

# The bot knows its own pull requests by this title. Changing it would make the bot repeat them.
TITLE = "Add a chat template, verified against the weights"
OPT_OUT_WORDS = "chatplate opt-out"
MAX_QUOTED_CHARS = 1500
# A pull request has no number until it is open. The bot then puts that in.
_UNNUMBERED = 'revision="refs/pr/N")  # N is this pull request\'s number'


def is_update(proposal: Proposal) -> bool:
    return bool(proposal.number) and proposal.state in (ProposalState.PENDING, ProposalState.APPROVED)


def text_of(proposal: Proposal, settings: Settings) -> str:
    """What waits to be sent, or else the description as it was sent."""
    if proposal.sent_description and proposal.state not in (ProposalState.PENDING, ProposalState.APPROVED):
        return proposal.sent_description
    return describe(proposal, settings)


def with_number(description: str, number: int) -> str:
    before, found, after = description.rpartition(_UNNUMBERED)  # the model's own words come earlier
    return f'{before}revision="refs/pr/{number}"){after}' if found and "### Not tested" not in after else description


def describe(proposal: Proposal, settings: Settings) -> str:
    """The description of its pull request or, while an update waits, the comment that goes with that."""
    report, model = proposal.verification.report, proposal.model.hub_id
    assert report.template
    sample = min(report.samples, key=lambda sample: not sample.stopped, default=None)
    added = stops_to_add(report) if GENERATION_CONFIG in proposal.hashes else {}
    unfixed = stops_left(report, proposal.hashes)
    evidence = f"{(settings.public_url or '').rstrip('/')}/models/{model}?revision={report.revision}"
    updates, credit = is_update(proposal), report.template_credit
    snippets = Snippets(model, report.revision, report.stop_tokens, report.stop_token_ids, report.packaging)
    tool_facts = [*report.tools_reasons, *([report.tool_trial.summary()] if report.tool_trial else [])]
    sections = [
        updates and "The checkpoint was verified again, and this pull request is updated.",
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
        credit
        and "The template is copied byte for byte from:\n\n"
        + _bullets([credit.provenance, f"Author: {credit.author}", f"Licence: {credit.licence or 'not stated'}"]),
        "### Tool use",
        f"The template's tool syntax was tested against the weights too: `{report.tools_verdict}`."
        if report.tools_verdict
        else "This template does not write tools or tool calls.",
        tool_facts and _bullets(tool_facts),
        "### Not tested",
        _bullets([*report.undetermined, "The quality of the model's answers, and any runtime but transformers."]),
        unfixed and "Generation does not stop by itself at the following. Pass it as a stop string.",
        unfixed and _bullets(unfixed),
        "### Try it",
        _fenced(snippets.pull_request(proposal.number), "python"),
        "---\nOpened by Chatplate, a bot that tests chat templates against model weights. It is run by "
        f"{settings.bot_operator or 'the account that opened this'}. To decline, close this: the bot opens no second "
        f"one here. To keep it from all your repositories, comment `{OPT_OUT_WORDS}`.",
    ]
    return "\n\n".join(section for section in sections if section and isinstance(section, str)) + "\n"


def closing_comment(reason: str) -> str:
    return f"The bot is closing this pull request, and will open no other here.\n\n{_quoted(reason)}\n"


def asks_to_opt_out(comment: str) -> bool:
    """Whether a comment asks to opt out. A quotation of our own description does not."""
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
