"""Controls: near misses of a format. An imprint counts only if changing a marker weakens it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from statistics import fmean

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
    in_context: bool = False  # it differs before the marker's word, not in or after it


def failed_control(model: LanguageModel, sensor: Sensor, candidate: Candidate, limit: float) -> Control | None:
    """A near miss whose imprint is as strong as the format's own, if there is one."""
    sides = [list(_controls(model, candidate, in_reply_header)) for in_reply_header in (True, False)]
    controls = sorted((*sides[0], *sides[1]), key=lambda control: sides[not control.in_reply_header].index(control))
    originals = {True: Control(True, candidate.shape.header), False: Control(False, candidate.user_header)}
    own = dict(zip(originals, _sense(model, sensor, candidate, list(originals.values())), strict=True))
    for wave in (controls[:_FIRST_WAVE], controls[_FIRST_WAVE:]):
        for control, marks in zip(wave, _sense(model, sensor, candidate, wave), strict=True):
            share = _share(marks, own[control.in_reply_header], control)
            if share > (thresholds.CONTEXT_CONTROL if control.in_context else limit):
                return control
    return None


def _controls(model: LanguageModel, candidate: Candidate, in_reply_header: bool) -> Iterator[Control]:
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
    changed = [before + swap + after for swap in swaps]
    recased = [before + swap + after for swap in (word[0].upper(), word[0].lower(), word[0].capitalize())]
    if in_reply_header:
        changed += [text.rstrip() + blank for blank in (" ", "\n", "\n\n")]
    blank = text[: len(text) - len(text.lstrip())]
    ending = text[len(text.rstrip()) :]
    reframed = [blank + frame.format(word[0]) + ending for frame in ("{}:", "### {}:", "[{}]", "<|{}|>", "**{}:**")]
    for variant in dict.fromkeys(changed + recased + reframed):
        if variant != text:
            yield Control(in_reply_header, variant, in_context=variant not in changed)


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


def _share(control: list[tuple[int, float]], own: list[tuple[int, float]], kind: Control) -> float:
    """The control's imprint as a share of the format's, over the tokens that the change can reach."""
    same = len(commonprefix([[token for token, _ in marks] for marks in (control, own)]))

    def strength(marks: list[tuple[int, float]]) -> float:
        return fmean(mark for _, mark in marks[-2 if kind.in_context else min(same, len(marks) - 1) :])

    return strength(control) / max(strength(own), 1e-9)
