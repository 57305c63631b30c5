"""What is wrong with a template whatever the weights say."""

import re

from chatplate.chat.checks.suite import security_findings
from chatplate.chat.formats import DELIMITER, REASONING_DELIMITER
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.candidates import Candidate


def security_fault(candidate: Candidate) -> str | None:
    findings = [] if candidate.origin == "catalogue" else security_findings(candidate.template.source)
    return next((f"it has a security finding, {one.code}. {one.message.removesuffix('.')}" for one in findings), None)


def structural_fault(candidate: Candidate, representative: Candidate, vocabulary: Vocabulary) -> str | None:
    """Why the template is unusable, or None. What a catalogue format with the same token ids does is no fault."""
    shape, parts = candidate.shape, candidate.delimiters
    listed = [one.shape for one in representative.members if one.origin == "catalogue"]
    if vocabulary.encode(shape.opening)[:2] == [vocabulary.bos_id] * 2:
        return "it writes the BOS token twice"
    if _without_numbers(parts.user.strip()) not in _without_numbers(shape.opening):
        return f"it does not open the first user turn with {parts.user!r}"
    if not (_prompt_fits(candidate) or any(shape.prompt_header == one.prompt_header for one in listed)):
        return f"its generation prompt is {shape.prompt_header!r}, but it writes {shape.header!r} before a reply"
    # Text that goes into the user's turn has no header of its own, and can be written in any way.
    before = shape.system[0].removeprefix(parts.bos) if shape.system else ""
    has_special_tokens = [bool(vocabulary.control_text(vocabulary.encode(text))) for text in (parts.user, before)]
    is_listed = any(shape.system == one.system for one in listed)
    if listed and not is_listed and before.strip() and has_special_tokens == [True, False]:
        return f"it opens a system message with {before!r}, where its other turns have special tokens"
    return None


def _prompt_fits(candidate: Candidate) -> bool:
    """Whether the generation prompt matches a reply's header, apart from opening the reasoning."""
    shape = candidate.shape
    shorter, longer = sorted((shape.prompt_header, shape.header.rstrip(" ")), key=len)
    extra = longer.removeprefix(shorter)
    is_reasoning = REASONING_DELIMITER.search(extra) and not DELIMITER.sub("", extra).strip()
    return shape.prompt_is_regular or bool(longer.startswith(shorter) and is_reasoning)


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)  # some formats count their rounds
