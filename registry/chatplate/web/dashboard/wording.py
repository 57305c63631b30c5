"""The dashboard's words for verdicts and states, each with the tone that colours it."""

import math
from datetime import datetime
from typing import Literal, NamedTuple

from chatplate.db.models import Proposal, now
from chatplate.report_text import columns_of as columns_of
from chatplate.report_text import origin_label as origin_label
from chatplate.report_text import percent as percent
from chatplate.services.proposals import waiting_for


class Term(NamedTuple):
    label: str
    tone: Literal["good", "bad", "unsure", "busy", "quiet"]
    meaning: str = ""


VERDICTS = {
    "verified": Term("Verified", "good", "The evidence singles this format out."),
    "mismatch": Term("Mismatch", "bad", "Prompts in this template cost quality, with no error to show it."),
    "inconclusive": Term("Inconclusive", "unsure", "Chatplate does not guess, so it serves no template."),
    "not_chat": Term("Base model", "quiet", "Having no chat template is right for it."),
    "unsupported": Term("Unsupported", "quiet", "Its weights were not tested, so this says nothing of its template."),
}
TOOLS_VERDICTS = {
    "verified": Term("Verified", "good"),
    "mismatch": Term("Mismatch", "bad"),
    "not_trained": Term("Not trained", "quiet"),
    "inconclusive": Term("Inconclusive", "unsure"),
}
JOB_STATES = {
    "queued": Term("Queued", "quiet"),
    "running": Term("Running", "busy"),
    "done": Term("Done", "good"),
    "failed": Term("Failed", "bad"),
    "cancelled": Term("Cancelled", "quiet"),
}
PROPOSAL_STATES = {
    "pending": Term("Pending", "unsure", "Nothing has been sent to the Hub."),
    "approved": Term("Approved", "busy", "It waits for the hub worker, which looks at the repository again first."),
    "sending": Term("Sending", "busy"),
    "unconfirmed": Term(
        "Unconfirmed", "unsure", "The Hub's reply was lost. Look at the repository before you approve it again."
    ),
    "open": Term("Open", "busy", "It is open on the Hub, and waits for the owner."),
    "merged": Term("Merged", "good", "The owner merged it."),
    "closed": Term("Closed", "quiet", "It is closed on the Hub, or gone. The bot opens no second one."),
    "rejected": Term("Rejected", "quiet", "An admin rejected it. It will never be sent."),
    "skipped": Term("Skipped", "quiet", "It was not sent, because the bot's rules forbid it."),
    "failed": Term("Failed", "bad", "It was not sent. Fix the cause, then approve it again."),
}
# Where a pull request exists already, these states are of an update to it.
UPDATE_MEANINGS = {
    "pending": "A pull request is open on the Hub. This update to it has not been sent.",
    "approved": "A pull request is open on the Hub. This update to it is approved, and waits for the hub worker.",
    "rejected": "An admin rejected an update, so the bot closes its pull request.",
    "skipped": "The pull request no longer holds, so the bot closes it.",
    "failed": "A pull request is open on the Hub, but this update failed. Fix the cause, then approve it again.",
}
SEVERITIES = {"error": Term("Error", "bad"), "warning": Term("Warning", "unsure"), "info": Term("Note", "quiet")}
SUPPORT = {"yes": Term("Yes", "good"), "no": Term("No", "quiet"), "refused": Term("Refuses", "unsure")}
COMPATIBILITY = {
    "yes": Term("Compatible", "good", "Every call that was valid still is."),
    "unknown": Term("Not known", "unsure", "Some changes are beyond what can be compared. Check them by hand."),
    "no": Term("Breaking", "bad", "Some calls that were valid no longer are."),
}
CAPABILITIES = {
    "system_role": "System messages",
    "tools": "Tools",
    "parallel_calls": "Parallel calls",
    "content_parts": "Content parts",
    "reasoning": "Reasoning",
    "prefill": "Prefill",
    "stable_prefix": "Stable prefix",
    "loss_mask": "Loss mask",
}
ORIGINS = {
    origin: Term(origin_label(origin), "quiet")
    for origin in ("catalogue", "published", "imported", "reference", "parent", "card", "dictated", "edited")
}
SUBJECTS = {"inferred": "Inferred from the weights", "shipped": "The one that it ships", "given": "One that was given"}
_UNITS = ((86_400, "day"), (3600, "hour"), (60, "minute"))
_RECENT_DAYS = 30


def ago(moment: datetime) -> str:
    age = now() - moment
    if age.days > _RECENT_DAYS:
        return f"{moment.day} {moment:%b %Y}"
    for seconds, unit in _UNITS:
        if (count := int(age.total_seconds() // seconds)) > 0:
            return f"{counted(count, unit)} ago"
    return "just now"


def label_of(proposal: Proposal) -> str:
    """A proposal's label. After a call that the Hub did not confirm, `sending` is shown as Looking."""
    wait = waiting_for(proposal)
    return "Looking" if wait and wait.until else PROPOSAL_STATES[proposal.state].label


def meaning_of(proposal: Proposal) -> str:
    if proposal.number and proposal.state in UPDATE_MEANINGS:
        return UPDATE_MEANINGS[proposal.state]
    if proposal.state == "rejected" and proposal.sent_at:
        return "An admin rejected it after a call to the Hub had failed. The bot has found no pull request there."
    return PROPOSAL_STATES[proposal.state].meaning


def clock(moment: datetime) -> str:
    """A time to come, with its date unless that is today."""
    return f"{moment:%H:%M:%S} UTC" + ("" if moment.date() == now().date() else f" on {moment.day} {moment:%b %Y}")


def candidate_name(name: str, origin: str) -> str:
    """A candidate's label, which sets the template under test apart from a known one of the same name."""
    return f"{name} (under test)" if origin in ("given", "shipped") else name


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def probability(log_probability: float) -> str:
    return percent(math.exp(log_probability))
