"""Controls: near misses of a format. An imprint counts only if changing a marker weakens it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from os.path import commonprefix
from statistics import fmean
from typing import Literal

from chatplate_workers.runtime.model import LanguageModel, Query, Sensor
from chatplate_workers.verify import thresholds
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.layout import lay_out_pieces

# Scrambled first, then the words that other formats use.
_USER_WORDS = ("Zork", "Question", "Human", "User", "Instruction", "Input", "Query")
_REPLY_WORDS = ("Zork", "Answer", "Assistant", "Response", "Output", "Reply", "Bot")
_WORD = re.compile(r"[^\W\d_]+")
_FIRST_WAVE = 4  # most formats fail one of these, which saves running the rest

Marks = list[tuple[int, float]]  # tokens, each with its imprint


@dataclass(frozen=True)
class Control:
    in_reply_header: bool
    text: str
    kind: Literal["word", "blank", "case", "frame"] = "word"  # what was changed


def objection_from_controls(
    model: LanguageModel, sensor: Sensor, candidate: Candidate, *, is_backed: bool
) -> str | None:
    """`is_backed` says that the card vouches for the format, so its words need only not lose clearly."""
    originals = [Control(True, candidate.shape.header), Control(False, candidate.user_header)]
    sides = [list(_controls(candidate, original.in_reply_header)) for original in originals]
    controls = [control for pair in zip_longest(*sides) for control in pair if control]
    reply_marks, user_marks = _sense(model, sensor, candidate, originals)
    for wave in (controls[:_FIRST_WAVE], controls[_FIRST_WAVE:]):
        for control, marks in zip(wave, _sense(model, sensor, candidate, wave), strict=True):
            change = _Change(marks, reply_marks if control.in_reply_header else user_marks)
            if control in sides[0][:1] and change.own_word < thresholds.WORD_IMPRINT:
                return "The word in its reply header bears no imprint."
            if control in sides[1][:1] and change.own_word < thresholds.USER_WORD_IMPRINT and not is_backed:
                return "The word in its user header bears no imprint."
            if not change.is_void and _wins(control, change, is_backed):
                return f"A control, {control.text!r}, has as strong an imprint."
    return None


class _Change:
    """A control's imprint as a share of the format's own, over the tokens that the change can reach."""

    def __init__(self, changed: Marks, own: Marks) -> None:
        tokens = [[token for token, _ in marks] for marks in (changed, own)]
        start = len(commonprefix(tokens))
        after = len(commonprefix([ids[start:][::-1] for ids in tokens]))

        def share(part: Callable[[Marks], Marks]) -> float:
            return _strength(part(changed) or changed[-1:]) / _strength(part(own) or own[-1:])

        self.is_void = tokens[0] == tokens[1]  # a closing space, which went into the reply's first token
        self.own_word = _strength(own[start : len(own) - after] or own[-1:])
        self.in_word = share(lambda marks: marks[start : len(marks) - after])
        self.onward = share(lambda marks: marks[start:])
        self.at_end = share(lambda marks: marks[-2:])


def _strength(marks: Marks) -> float:
    return max(fmean([mark for _, mark in marks] or [0.0]), 1e-9)


def _wins(control: Control, change: _Change, is_backed: bool) -> bool:
    if control.kind == "frame":
        return change.at_end > (thresholds.OTHER_CONTROL if control.in_reply_header else thresholds.USER_FRAME_CONTROL)
    if control.kind == "blank":
        return change.onward > thresholds.OTHER_CONTROL
    if not control.in_reply_header:  # no loss falls near the user's header, so its imprint is faint and noisy
        limit = thresholds.USER_CONTROL_WITH_CARD if is_backed else thresholds.USER_CONTROL
        return max(change.in_word, change.onward) > limit
    # A header's last token can bear the imprint of starting a reply whatever word precedes it.
    must_weaken = control.kind == "word" and not is_backed
    return change.in_word > (thresholds.WORD_CONTROL if must_weaken else thresholds.OTHER_CONTROL)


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
    frames = ("{}:", "### {}:", "[{}]", "<|{}|>", "**{}:**")
    controls = [
        *(Control(in_reply_header, before + swap + after) for swap in swaps),
        *(Control(True, text.rstrip() + space, "blank") for space in (" ", "\n", "\n\n") if in_reply_header),
        *(
            Control(in_reply_header, before + case(word[0]) + after, "case")
            for case in (str.upper, str.lower, str.title)
        ),
        *(Control(in_reply_header, blank + frame.format(word[0]) + ending, "frame") for frame in frames),
    ]
    yield from (control for control in controls if control.text != text)


def _sense(model: LanguageModel, sensor: Sensor, candidate: Candidate, controls: list[Control]) -> list[Marks]:
    """Each token of the changed header, with its imprint. The user's is read where it follows a reply."""
    shape, (question, reply, follow_up) = candidate.shape, PROBES[0]
    gaps, queries = [], []
    for control in controls:
        if control.in_reply_header:
            layout = lay_out_pieces(model.vocabulary, shape.opening, question, control.text, reply, "")
        else:
            opening, between = (
                control.text.join(text.rsplit(candidate.user_header, 1)) if candidate.user_header else text
                for text in (shape.opening, shape.between)
            )
            layout = lay_out_pieces(model.vocabulary, opening, question, shape.header, reply, between, follow_up, "")
        gaps.append(layout.gaps[-2])
        queries.append(Query(layout.ids[: gaps[-1].stop][-model.context_length :]))
    return [
        list(zip(query.ids, prediction.sensed, strict=True))[-len(gap) :]
        for query, gap, prediction in zip(queries, gaps, model.predict(queries, sensor), strict=True)
    ]
