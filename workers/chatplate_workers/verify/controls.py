"""Controls: near misses of a format. An imprint counts only if changing a marker weakens it."""

import re
from collections.abc import Iterator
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


@dataclass(frozen=True)
class Control:
    in_reply_header: bool
    text: str
    kind: Literal["word", "blank", "case", "frame"] = "word"  # what was changed


def failed_control(model: LanguageModel, sensor: Sensor, candidate: Candidate, *, is_backed: bool) -> Control | None:
    """A near miss whose imprint is too strong beside the format's own, if there is one."""
    originals = [Control(True, candidate.shape.header), Control(False, candidate.user_header)]
    sides = [list(_controls(candidate, original.in_reply_header)) for original in originals]
    controls = [control for pair in zip_longest(*sides) for control in pair if control]
    own = _sense(model, sensor, candidate, originals)
    for wave in (controls[:_FIRST_WAVE], controls[_FIRST_WAVE:]):
        for control, marks in zip(wave, _sense(model, sensor, candidate, wave), strict=True):
            if _share(marks, own[not control.in_reply_header], control) > _limit(control, is_backed):
                return control
    return None


def _limit(control: Control, is_backed: bool) -> float:
    if control.kind == "word":
        return thresholds.WORD_CONTROL_WITH_CARD if is_backed else thresholds.WORD_CONTROL
    if control.kind == "frame" and not control.in_reply_header:
        return thresholds.USER_FRAME_CONTROL
    return thresholds.OTHER_CONTROL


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


def _sense(
    model: LanguageModel, sensor: Sensor, candidate: Candidate, controls: list[Control]
) -> list[list[tuple[int, float]]]:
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


def _share(changed: list[tuple[int, float]], own: list[tuple[int, float]], control: Control) -> float:
    """The control's imprint as a share of the format's, over the tokens that the change can reach."""
    tokens = [[token for token, _ in marks] for marks in (changed, own)]
    if tokens[0] == tokens[1]:  # a closing space, which went into the reply's first token
        return 0.0
    same = len(commonprefix(tokens))

    def strength(marks: list[tuple[int, float]]) -> float:
        return fmean(mark for _, mark in marks[-2 if control.kind == "frame" else min(same, len(marks) - 1) :])

    return strength(changed) / max(strength(own), 1e-9)
