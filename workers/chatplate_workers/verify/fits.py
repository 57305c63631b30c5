"""How well a model predicts a candidate's markers. Scores are log-probabilities in nats.

The replies' own likelihood is never used: plain `User:` and `Assistant:` often beat the true format on it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from chatplate.chat.formats import REASONING_MARKER
from chatplate.errors import TemplateError
from chatplate_workers.runtime.model import LanguageModel, Prediction, Query, Sensor
from chatplate_workers.verify import conversations, thresholds
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.layout import Layout, lay_out


@dataclass(frozen=True)
class Fit:
    candidate: Candidate
    conversations: int
    header: float  # the markers between a user message and the reply, which nothing earlier gives away
    header_tail: float  # the same without the first token, which pays for the message perhaps going on
    end_of_turn: float
    next_turn: float = 0.0  # from the stop to the next user message
    # The same two without blank space and the stop token, which a loss on replies alone teaches as well.
    header_roles: float = 0.0
    next_turn_roles: float = 0.0
    any_stop: float = -math.inf  # of any control token right after a reply
    opening: float | None = None  # a token's mean, before the first message
    wants_in_header: str | None = None  # what the model is sure of instead
    wants_before_reply: str | None = None
    wants_in_next_turn: str | None = None
    imprint: float = 0.0

    @property
    def score(self) -> float:
        return self.header + self.end_of_turn + self.next_turn

    @property
    def ends_turn(self) -> bool:
        return self.end_of_turn >= thresholds.END_OF_TURN

    def header_is_likely(self, slack: float = 0.0) -> bool:
        return self.header + slack >= thresholds.HEADER and self.header_tail + slack >= thresholds.HEADER_TAIL

    @property
    def writes_header(self) -> bool:
        return self.header_is_likely() and not self.wants_in_header

    @property
    def writes_next_turn(self) -> bool:
        return self.next_turn >= thresholds.NEXT_TURN and not self.wants_in_next_turn

    @property
    def writes_whole_turn(self) -> bool:
        return self.writes_header and self.writes_next_turn and self.candidate.stop.token_id is not None

    @property
    def recites_opening(self) -> bool:
        return self.opening is not None and self.opening >= thresholds.RECITED


@dataclass(frozen=True)
class _Reading:
    layout: Layout
    prediction: Prediction


def screen(model: LanguageModel, candidates: Sequence[Candidate], sensor: Sensor | None) -> list[Fit]:
    """One short exchange each, enough to prune. Candidates that write it alike share a forward pass."""
    layouts, queries = {}, {}
    for candidate in candidates:
        if layout := _readable(model, candidate, [*conversations.SCREEN, "Thanks."]):
            stop = layout.tokens_after(1, candidate.stop.reach)
            ids = tuple(layout.ids[: stop.stop])
            layouts[candidate] = layout, stop, ids
            queries[ids] = Query(ids, [*layout.gaps[1], *stop])
    predictions = dict(zip(queries, model.predict(list(queries.values()), sensor), strict=True))
    fits = []
    for candidate, (layout, stop, ids) in layouts.items():
        header, prediction = layout.gaps[1], predictions[ids]
        whole, tail, end = map(prediction.total, (header, header[1:], stop))
        fits.append(
            Fit(
                candidate,
                1,
                whole,
                tail,
                end,
                any_stop=_any_stop(model, prediction, stop.start),
                imprint=header_imprint(prediction, header),
            )
        )
    return fits


def measure(model: LanguageModel, candidates: Sequence[Candidate], sensor: Sensor | None = None) -> list[Fit]:
    """On all the probe conversations. A candidate that the model cannot read is left out."""
    layouts = {}
    for candidate in candidates:
        laid_out = [_readable(model, candidate, texts) for texts in conversations.PROBES]
        if not candidate.shape.prompt_is_regular:
            laid_out += [_readable(model, candidate, texts[:1], texts[1]) for texts in conversations.PROBES]
        if all(laid_out):
            layouts[candidate] = list(filter(None, laid_out))
    queries = {tuple(layout.ids): _query(layout) for group in layouts.values() for layout in group}
    predictions = dict(zip(queries, model.predict(list(queries.values()), sensor), strict=True))
    return [
        _fit(model, candidate, [_Reading(layout, predictions[tuple(layout.ids)]) for layout in group])
        for candidate, group in layouts.items()
    ]


def system_turn_score(model: LanguageModel, candidate: Candidate) -> float | None:
    """Of the markers around a system message, less the first token of each side. None if it has no place for one."""
    if candidate.shape.system is None:
        return None
    question = conversations.SCREEN[0]
    chats = [conversations.chat(question, system=prompt) for prompt in conversations.SYSTEM_PROMPTS]
    layouts = [lay_out(model.vocabulary, candidate.template.source, messages) for messages in chats]
    queries = [Query(layout.ids, [*layout.gaps[0][1:], *layout.gaps[1][1:]]) for layout in layouts]
    if not all(model.can_read(query.ids) for query in queries):
        return -math.inf
    return fmean(sum(prediction.log_probs.values()) for prediction in model.predict(queries))


def header_imprint(prediction: Prediction, header: range) -> float:
    """The last token, which predicts the reply, counts as much as the whole."""
    values = prediction.sensed[header.start : header.stop]
    return math.sqrt(values[-1] * fmean(values)) if values else 0.0


def _any_stop(model: LanguageModel, prediction: Prediction, position: int) -> float:
    favourites = prediction.favourites.get(position, {})
    return math.log(sum(favourites[token] for token in model.vocabulary.control_ids & favourites.keys()) or 1e-20)


def _readable(model: LanguageModel, candidate: Candidate, texts: Sequence[str], reply: str = "") -> Layout | None:
    try:
        layout = lay_out(model.vocabulary, candidate.template.source, conversations.chat(*texts), reply)
    except TemplateError:
        return None
    return layout if model.can_read(layout.ids) else None


def _query(layout: Layout) -> Query:
    """Each marker before the last message, and the first token of each later message."""
    opening, *later = layout.gaps[:-1]
    positions = [*opening[1:], *(position for gap in later for position in (*gap, gap.stop))]
    return Query(layout.ids[: positions[-1] + 1], positions)


def _fit(model: LanguageModel, candidate: Candidate, readings: list[_Reading]) -> Fit:
    histories, prompts = readings[: len(conversations.PROBES)], readings[-len(conversations.PROBES) :]
    stops = [reading.layout.tokens_after(1, candidate.stop.reach) for reading in histories]
    turns = [range(stop.stop, reading.layout.gaps[2].stop) for reading, stop in zip(histories, stops, strict=True)]
    headers = [reading.layout.gaps[1] for reading in prompts]

    def mean_total(group: list[_Reading], spans: Sequence[range]) -> float:
        return fmean(reading.prediction.total(span) for reading, span in zip(group, spans, strict=True))

    def roles_total(group: list[_Reading], spans: Sequence[range]) -> float:
        return fmean(
            reading.prediction.total([at for at in span if names_role(reading.layout.ids[at])])
            for reading, span in zip(group, spans, strict=True)
        )

    def names_role(token: int) -> bool:
        return token != candidate.stop.token_id and bool(model.vocabulary.decode([token]).strip())

    first = histories[0]
    opening = first.layout.gaps[0][1:]
    # After a reply, a model that was trained on single exchanges starts a new document.
    new_document = {*model.eos_ids, model.vocabulary.bos_id, first.layout.ids[0]}
    reply_starts = [range(header.stop, header.stop + 1) for header in headers]
    wanted = _wanted_instead(model, prompts, reply_starts)
    # A habit such as "Sure", or the opening of its thoughts, is part of its reply, not a marker that we left out.
    if wanted and (wanted.strip().isalnum() or REASONING_MARKER.search(wanted)):
        wanted = None
    return Fit(
        candidate,
        len(histories),
        header=mean_total(prompts, headers),
        header_tail=mean_total(prompts, [header[1:] for header in headers]),
        end_of_turn=mean_total(histories, stops),
        next_turn=mean_total(histories, turns),
        header_roles=roles_total(prompts, headers),
        next_turn_roles=roles_total(histories, turns),
        any_stop=fmean(
            _any_stop(model, one.prediction, stop.start) for one, stop in zip(histories, stops, strict=True)
        ),
        opening=first.prediction.total(opening) / len(opening) if opening else None,
        wants_in_header=_wanted_instead(model, prompts, headers),
        wants_before_reply=wanted or _wanted_spacing(model, prompts),
        wants_in_next_turn=_wanted_instead(
            model, histories, [range(turn.start, turn.stop + 1) for turn in turns], new_document
        ),
        imprint=fmean(header_imprint(reading.prediction, reading.layout.gaps[1]) for reading in histories),
    )


def _wanted_instead(
    model: LanguageModel,
    readings: list[_Reading],
    spans: Sequence[range],
    excused: set[int | None] | None = None,
) -> str | None:
    """The token that the model is sure of, in nearly every conversation, where the template writes another."""
    votes: Counter[int] = Counter()
    for reading, span in zip(readings, spans, strict=True):
        for position in span:
            favourite, probability = next(iter(reading.prediction.favourites[position].items()))
            if probability >= thresholds.SURE and reading.prediction.log_probs[position] < thresholds.UNEXPECTED:
                votes[favourite] += 1
                break
    for token, count in votes.most_common(1):
        if count >= len(readings) - 1 and token not in (excused or ()):
            return model.vocabulary.decode([token])
    return None


def _wanted_spacing(model: LanguageModel, readings: list[_Reading]) -> str | None:
    """A space before a reply merges into its first word, so it shows only in which words the model expects."""
    starts_word = model.vocabulary.starts_with_space
    agreeing = total = 0.0
    for reading in readings:
        position = reading.layout.gaps[1].stop
        written = starts_word(reading.layout.ids[position])
        for token, probability in reading.prediction.favourites[position].items():
            if token not in model.vocabulary.control_ids:
                total += probability
                agreeing += probability * (starts_word(token) == written)
    if total < 0.1 * len(readings) or agreeing >= thresholds.SPACING_SHARE * total:
        return None
    return "no space" if written else " "
