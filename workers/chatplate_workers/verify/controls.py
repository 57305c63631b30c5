"""Controls: near misses of a format. An imprint counts only if changing a marker weakens it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify import thresholds
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.imprint import Imprint, Markup

# Scrambled first, then the words that other formats use.
_USER_WORDS = ("Zork", "Question", "Human", "User", "Instruction", "Input", "Query")
_REPLY_WORDS = ("Zork", "Answer", "Assistant", "Response", "Output", "Reply", "Bot")
_FRAMES = ("{}:", "### {}:", "[{}]", "<|{}|>")
_NEUTRAL = "% "
_BLANKS = (" ", "\n", "\n\n")
_WORD = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class Control:
    in_reply_header: bool
    text: str
    kind: str  # `word`, or else whether the change makes it `shorter` or `longer`


def objection_from_controls(imprint: Imprint, candidate: Candidate, *, is_backed: bool) -> str | None:
    """`is_backed` says that the card vouches for the format, so it need only not lose clearly."""
    header = candidate.shape.header
    endings = [header, *(header.rstrip() + space for space in _BLANKS)]
    at_ends = imprint.at_header_ends([candidate.bare_markup._replace(header=ending) for ending in endings])
    if max(at_ends) > thresholds.ENDING_CONTROL * at_ends[0]:
        return f"Replies seem to follow {endings[at_ends.index(max(at_ends))]!r}, which bears a stronger imprint."
    swaps = [control for control in _controls(candidate, True) if control.kind == "word"]
    if spelled := [one for one in swaps if not _keeps_tokens(imprint.vocabulary, candidate, one)]:
        at_spelled_ends = imprint.at_header_ends([_markup(candidate, control) for control in spelled])
        if max(at_spelled_ends) * thresholds.SINGLE_TOKEN_LEAD > at_ends[0] and not is_backed:
            return "The token of its reply header bears no more imprint than other words in its place."
    [own] = imprint.shares([candidate.bare_markup])
    # In waves, since most formats fail the first.
    for kind, in_reply_header in thresholds.CONTROL_LIMITS:
        wave = [control for control in _controls(candidate, in_reply_header) if control.kind == kind]
        wave = [control for control in wave if _keeps_tokens(imprint.vocabulary, candidate, control)]
        shares = imprint.shares([_markup(candidate, control) for control in wave])
        is_user_word = kind == "word" and not in_reply_header
        usual = own.overall
        if kind == "longer" and not in_reply_header and wave:
            # A chat's first token is not read, so anything in front of the header uncovers its word.
            [shifted] = imprint.shares([_markup(candidate, Control(False, _NEUTRAL + candidate.user_header, kind))])
            usual = max(usual, shifted.overall)
        ratios = [one.attended / own.attended if is_user_word else one.overall / usual for one in shares]
        limit = thresholds.CONTROL_LIMITS[kind, in_reply_header]
        if is_backed:
            limit = 1.0 if kind == "word" and in_reply_header else thresholds.CONTROL_WITH_CARD
        if ratios and max(ratios) > limit:
            return f"A control, {wave[ratios.index(max(ratios))].text!r}, explains the weights as well."
        drop = own.overall - max((one.overall for one in shares), default=0)
        if kind == "word" and in_reply_header and not is_backed and drop < thresholds.REPLY_WORD_SHARE:
            return "The word in its reply header bears no imprint."
        if ratios and is_user_word and not is_backed and fmean(ratios) > thresholds.USER_WORD_CONTROLS:
            return "The word in its user header bears no imprint."
    return None


def _keeps_tokens(vocabulary: Vocabulary, candidate: Candidate, control: Control) -> bool:
    """Spelled out, a marker of one token becomes several, whose share is greater by their number alone."""
    own = candidate.shape.header if control.in_reply_header else candidate.user_header
    tokens = vocabulary.control_ids.intersection(vocabulary.encode(own)) - {vocabulary.eos_id}
    return tokens.issubset(vocabulary.encode(control.text))


def _controls(candidate: Candidate, in_reply_header: bool) -> Iterator[Control]:
    headers = (candidate.shape.header, candidate.user_header)
    text, other = headers if in_reply_header else headers[::-1]
    # The role's word is the one that the other header, and the stop, do not share.
    words = list(_WORD.finditer(text))
    shared = _WORD.findall(other + " " + candidate.stop.text)
    if not words:
        return
    word = ([match for match in words if match[0] not in shared] or words)[-1]
    before, after = text[: word.start()], text[word.end() :]
    restyle = str.upper if word[0].isupper() else str.lower if word[0].islower() else str
    swaps = [restyle(swap) for swap in (_REPLY_WORDS if in_reply_header else _USER_WORDS)]
    blank, ending = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
    others = [
        *(space + text.lstrip() for space in _BLANKS if in_reply_header and blank),
        *(before + case(word[0]) + after for case in (str.upper, str.lower, str.title)),
        *(blank + frame.format(word[0]) + ending for frame in _FRAMES),
    ]
    yield from (Control(in_reply_header, before + swap + after, "word") for swap in swaps if swap != word[0])
    for other in [other for other in others if other != text]:
        yield Control(in_reply_header, other, "longer" if len(other) > len(text) else "shorter")


def _markup(candidate: Candidate, control: Control) -> Markup:
    own = candidate.bare_markup
    if control.in_reply_header:
        return own._replace(header=control.text)
    opening, between = (control.text.join(text.rsplit(candidate.user_header, 1)) for text in (own.opening, own.between))
    return Markup(opening, own.header, between)
