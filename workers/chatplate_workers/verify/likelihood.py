"""What a model's next-token probabilities say of a candidate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import EXCHANGES, GREETING, PROBES, SHORT_MESSAGES
from chatplate_workers.verify.layout import lay_out

FLOOR = 12  # in nats
WRITES_STOP = -3  # the log-probability of a stop that was trained, at the least


def predicted(log_probability: float) -> float:
    """Maps a log-probability to 0..1. All very unlikely text counts alike, as the loss may never have covered it."""
    return max(0, 1 + log_probability / FLOOR)


@dataclass(frozen=True)
class Likelihood:
    """Log-probabilities of tokens in a first exchange. Later ones say little, since any model can copy delimiters."""

    preamble: list[float]
    first_user: list[float]
    header: list[float]
    reply_start: float
    stop: float
    next_turn: list[float]  # from the first stop to the second question
    blank_start: float = 0  # the probability that the reply starts with blank space, which the header then lacks

    @property
    def header_predicted(self) -> float:
        """How well the header is predicted. Its first token counts for less, as the user might have gone on."""
        return predicted(sum(self.header[:1]) / 2 + sum(self.header[1:]))

    @property
    def header_sure(self) -> float:
        """From 0 to 1, and near 1 only if the model knows the header by heart once it has begun."""
        return math.exp(sum(self.header[:1]) / 4 + 2 * sum(self.header[1:])) if self.header[1:] else 0

    @property
    def stop_written(self) -> float:
        """From 0 to 1. It falls more gently than the stop's probability, as the model might have said more."""
        return math.exp(self.stop / 2)

    @property
    def both_headers(self) -> float:
        """The log-probability of the user's header and the reply's, with less weight on the latter's first token."""
        return sum(self.first_user) + sum(self.header[:1]) / 3 + sum(self.header[1:])


@dataclass(frozen=True)
class FirstToken:
    """How a model starts its replies to short messages."""

    mutual_information: float  # between the message and the reply's first token, in nats
    entropy: float
    echo: float  # the probability that it starts to repeat the message
    leak: float  # and that it starts with blank space, a special token or a piece of a delimiter


def measure_likelihoods(model: LanguageModel, candidates: Sequence[Candidate]) -> list[Likelihood]:
    pairs = zip(measure_headers(model, candidates), score_exchange(model, candidates, GREETING), strict=True)
    return [replace(its, stop=max(its.stop, greeting.stop)) for its, greeting in pairs]


def measure_headers(model: LanguageModel, candidates: Sequence[Candidate]) -> list[Likelihood]:
    """A model may find one question or reply unfinished, so a delimiter gets the better of two exchanges."""
    firsts, seconds = (score_exchange(model, candidates, texts) for texts in (PROBES[0], EXCHANGES[-1]))
    return [
        replace(
            first,
            header=max(first.header, second.header, key=sum),
            reply_start=(first.reply_start + second.reply_start) / 2,
            stop=max(first.stop, second.stop),
            blank_start=second.blank_start,
        )
        for first, second in zip(firsts, seconds, strict=True)
    ]


def score_exchange(model: LanguageModel, candidates: Sequence[Candidate], texts: Sequence[str]) -> list[Likelihood]:
    queries, groups = [], []
    for candidate in candidates:
        layout = lay_out(model.vocabulary, candidate.delimiters, texts)
        end = max(layout.stops[0].stop, min(layout.positions("question", turn=1), default=0))
        delimiters = [layout.positions(part, turn=0) for part in ("preamble", "user", "header")]
        groups.append([*delimiters, layout.positions("reply")[:1], layout.stops[0], range(layout.stops[0].stop, end)])
        queries.append(Query(layout.ids[:end], sorted({at for positions in groups[-1] for at in positions})))
    results = []
    for parts, prediction in zip(groups, model.predict(queries), strict=True):
        preamble, user, header, reply, stop, next_turn = ([prediction.log_probs[at] for at in one] for one in parts)
        starts = [one for at in parts[3] for one in prediction.top_tokens[at].items()]
        blank = sum(probability for token, probability in starts if token in model.vocabulary.blank_ids)
        results.append(Likelihood(preamble, user, header, sum(reply), sum(stop), next_turn, blank))
    return results


def measure_first_tokens(model: LanguageModel, candidates: Sequence[Candidate]) -> list[FirstToken]:
    vocabulary = model.vocabulary
    echoes = [
        {vocabulary.encode(text)[0] for text in (message, f" {message}")} - vocabulary.blank_ids
        for message in SHORT_MESSAGES
    ]
    layouts = [[lay_out(vocabulary, one.delimiters, [message]) for message in SHORT_MESSAGES] for one in candidates]
    leaks = [
        {first.ids[at] for at in first.positions("user", "header")} | vocabulary.control_ids | vocabulary.blank_ids
        for first, *_ in layouts
    ]
    queries = [Query(layout.ids, [len(layout.ids)]) for group in layouts for layout in group]
    # Means over the messages: of the distribution, and of its entropy, echo and leak.
    mixtures, means = (torch.zeros(len(candidates), size, device=model.device) for size in (model.size, 3))
    for index, log_probs in model.distributions(queries):
        (candidate, message), row = divmod(index, len(SHORT_MESSAGES)), log_probs[0].exp()
        shares = (row[[one for one in tokens if one < model.size]] for tokens in (echoes[message], leaks[candidate]))
        mixtures[candidate] += row / len(SHORT_MESSAGES)
        means[candidate] += torch.stack([one.sum() for one in (torch.special.entr(row), *shares)]) / len(SHORT_MESSAGES)
    totals = torch.special.entr(mixtures).sum(-1).tolist()
    return [FirstToken(total - mean[0], *mean) for total, mean in zip(totals, means.tolist(), strict=True)]
