"""What a model's next-token probabilities say of a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import PROBES, SHORT_MESSAGES
from chatplate_workers.verify.layout import lay_out

FLOOR = 12  # in nats


def predicted(log_probability: float) -> float:
    """From 0 to 1. All very unlikely text counts alike, since the loss may never have covered it."""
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

    @property
    def header_predicted(self) -> float:
        """Its first token counts for less, since the user might have had more to say."""
        return predicted(sum(self.header[:1]) / 2 + sum(self.header[1:]))

    def refutes(self, rival: "Likelihood") -> bool:
        """Whether the model writes one of these delimiters, and will not write the rival's in its place."""
        pairs = ((self.header, rival.header), (self.first_user, rival.first_user), (self.next_turn, rival.next_turn))
        return any(ours and sum(ours) > -FLOOR / 4 and sum(theirs) < sum(ours) - FLOOR / 2 for ours, theirs in pairs)


@dataclass(frozen=True)
class FirstToken:
    """How a model starts its replies to short messages."""

    mutual_information: float  # between the message and the reply's first token, in nats
    entropy: float
    echo: float  # the probability that it starts to repeat the message
    leak: float  # and that it starts with blank space, a special token or a piece of a delimiter


def measure_likelihoods(model: LanguageModel, candidates: Sequence[Candidate]) -> list[Likelihood]:
    queries, groups = [], []
    for candidate in candidates:
        layout = lay_out(model.vocabulary, candidate.delimiters, PROBES[0])
        end = max(layout.stops[0].stop, min(layout.positions("question", turn=1), default=0))
        delimiters = [layout.positions(part, turn=0) for part in ("preamble", "user", "header")]
        groups.append([*delimiters, layout.positions("reply")[:1], layout.stops[0], range(layout.stops[0].stop, end)])
        queries.append(Query(layout.ids[:end], sorted({at for positions in groups[-1] for at in positions})))
    results = []
    for parts, prediction in zip(groups, model.predict(queries), strict=True):
        preamble, user, header, reply, stop, next_turn = ([prediction.log_probs[at] for at in one] for one in parts)
        results.append(Likelihood(preamble, user, header, sum(reply), sum(stop), next_turn))
    return results


def measure_first_tokens(model: LanguageModel, candidates: Sequence[Candidate]) -> list[FirstToken]:
    vocabulary, results = model.vocabulary, []
    echoes = [
        {vocabulary.encode(text)[0] for text in (message, f" {message}")} - vocabulary.blank_ids
        for message in SHORT_MESSAGES
    ]
    for candidate in candidates:
        layouts = [lay_out(vocabulary, candidate.delimiters, [message]) for message in SHORT_MESSAGES]
        rows = model.next_token_probabilities([layout.ids for layout in layouts])
        entropy = float(torch.special.entr(rows).sum(-1).mean())
        delimiters = {layouts[0].ids[at] for at in layouts[0].positions("user", "header")}
        leaks = [token for token in delimiters | vocabulary.control_ids | vocabulary.blank_ids if token < model.size]
        results.append(
            FirstToken(
                mutual_information=float(torch.special.entr(rows.mean(0)).sum()) - entropy,
                entropy=entropy,
                echo=fmean(float(row[list(tokens)].sum()) for row, tokens in zip(rows, echoes, strict=True)),
                leak=float(rows[:, leaks].sum(-1).mean()),
            )
        )
    return results
