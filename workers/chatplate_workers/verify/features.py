"""Turns measurements into the features that the decision weighs. More of a feature speaks for its outcome.

Priors are shared. Of the rest, those named `delta_` are used with a base model, and the others without one.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from chatplate_workers.verify.alignment import Alignment
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.decision import Features, Outcome, Reworded
from chatplate_workers.verify.layout import Role
from chatplate_workers.verify.likelihood import FLOOR, FirstToken, Likelihood, predicted
from chatplate_workers.verify.role_words import LUCKY_WORD, WordScores
from chatplate_workers.verify.variance import Variance

BASE_ECHO, BASE_LEAK = 0.09, 0.27  # what base models reach. More is no more evidence of one
COMMON_FORMATS = 20  # the first in the catalogue


@dataclass(frozen=True)
class AgainstBase:
    alignment: Alignment
    variance: Variance
    trained_share: float
    chance: float  # the variance that a wrong word's token explains
    width: int  # the model's hidden size

    @property
    def chance_cosine(self) -> float:
        return 1 / (4 * math.sqrt(self.width))  # a narrow model aligns more by chance


@dataclass
class Measurement:
    likelihood: Likelihood
    first_token: FirstToken | None = None  # without a base
    against_base: AgainstBase | None = None  # with one
    base_likelihood: Likelihood | None = None  # with one, where the header is predicted at all
    word_scores: dict[Role, WordScores] = field(default_factory=dict)  # with one, as taken in a leader's format

    @property
    def before(self) -> Likelihood:
        """The base model's likelihoods. Where they were not measured, nothing counts as learned."""
        return self.base_likelihood or self.likelihood

    @property
    def learned(self) -> float:
        """From 0 to 1, how well the model predicts both headers, as far as its base did not."""
        before, after = self.before, self.likelihood
        gain = sum(after.first_user + after.header) - sum(before.first_user + before.header)
        return predicted(after.both_headers) * _clip(gain / FLOOR)

    @property
    def is_learned(self) -> bool:
        return self.learned > 1 / 4


Measured = Mapping[Candidate, Measurement]


def compute(measured: Measured) -> dict[Outcome, Features]:
    """Each outcome's features."""
    if not measured:
        return {"other": {}}
    rows = _with_base(measured) if any(its.against_base for its in measured.values()) else _without_base(measured)
    owners = {one: one.candidate if isinstance(one, Reworded) else one for one in rows}
    return {one: rows[one] | (_priors(owner) if isinstance(owner, Candidate) else {}) for one, owner in owners.items()}


def _priors(candidate: Candidate) -> Features:
    is_parents = candidate.comes_from("parent")
    priors: Features = {
        "prior_claimed": candidate.is_claimed,
        "prior_card_alone": candidate.origin in ("card", "given", "shipped"),
        "prior_parent": is_parents,
        "prior_preamble": bool(candidate.delimiters.preamble) and not (candidate.is_claimed or is_parents),
        "prior_separator": candidate.delimiters.has_separator,
    }
    if not candidate.is_listed and candidate.rank is None:
        if candidate.comes_from("dictated"):
            return priors | {"prior_extracted": 1}
        return priors | {"prior_edit_of_extracted": 1, "prior_edit": len(candidate.edits) - 1}
    edits = () if candidate.is_listed else candidate.edits
    kinds = Counter("prior_edit_word" if kind.endswith("word") else f"prior_edit_{kind}" for kind in edits)
    return priors | kinds | {"prior_edit": len(edits), "prior_rare": candidate.rarity >= COMMON_FORMATS}


def _likelihood_features(candidate: Candidate, measured: Measured, taught: float) -> Features:
    """The likelihood features. An unlikely delimiter counts only as far as the loss covered them: `taught`."""
    its, parts = measured[candidate].likelihood, candidate.delimiters
    has_stop = bool(parts.closing.strip())

    def length(likelihood: Likelihood) -> float:
        return sum(math.exp(token) for token in likelihood.first_user)

    # A header that lacks its closing blank space is as likely as the whole one, but is shorter.
    alike = [each for one, each in measured.items() if one.delimiters.first_user.strip() == parts.first_user.strip()]
    # What the model is sure to write after the same prompt speaks against anything else there.
    same = {one: each.likelihood for one, each in measured.items() if one.delimiters.prompt == parts.prompt}
    stops = [math.exp(each.stop) for one, each in same.items() if one.delimiters.closing.strip()]
    onward = [each.next_turn for one, each in same.items() if one.stop.text == candidate.stop.text and each.next_turn]
    starts = [each.likelihood.reply_start for one, each in measured.items() if one.words == candidate.words]
    next_turn_gap = math.exp(sum(its.next_turn)) - math.exp(max(map(sum, onward))) if its.next_turn else 0
    return {
        "user_header": taught * (predicted(sum(its.first_user)) - 1),
        "user_header_length": taught * max(-1, length(its) - max(length(one.likelihood) for one in alike)),
        "next_turn": taught * (predicted(sum(its.next_turn) if has_stop else its.stop) - 1),
        "stop_contradicted": has_stop * math.exp(its.stop) - max(stops, default=0),
        "next_turn_contradicted": taught * next_turn_gap,
        "separator": 2 * predicted(its.next_turn[0]) - 1 if parts.has_separator and its.next_turn else 0,
        "preamble": taught * (2 * math.exp(fmean(its.preamble)) - 1) if its.preamble else 0,
        "stop_eos": predicted(its.stop) - 1 if candidate.stops_with_eos else 0,
        "stop_absent_bias": not has_stop,
        "reply_start": predicted(its.reply_start - max(starts)) - 1,
        "special_tokens": bool(candidate.dedicated) * predicted(its.stop),
    }


def _clip(value: float, low: float = 0, high: float = 1) -> float:
    return min(max(value, low), high)


def _with_base(measured: Measured) -> dict[Outcome, Features]:
    against = {one: its.against_base for one, its in measured.items() if its.against_base}
    taught, shared = max(its.learned for its in measured.values()), next(iter(against.values()))
    best = Alignment(*map(max, zip(*(its.alignment for its in against.values()), strict=True)))
    # The level of a cosine varies a hundredfold between checkpoints, so a gap counts relative to the best or to chance.
    scale = Alignment(*(max(top, shared.chance_cosine / 2) for top in best))
    faintness = math.log(shared.chance_cosine / max(best.header, 1e-4))
    # Long training leaves little of the first gradient, and the predictions then say more.
    clarity = 1 - _clip(faintness)
    fullest = max((its.variance for its in against.values()), key=lambda one: one.excess(shared.chance))
    level = math.log(max(1, fullest.total / max(1, fullest.tokens) / shared.chance)) / 2
    rows: dict[Outcome, Features] = {}
    for candidate, found in against.items():
        its, header_gap = measured[candidate], max(-1, (found.alignment.header - best.header) / scale.header)
        has_separator = candidate.delimiters.has_separator and its.likelihood.next_turn
        # Under a true format the alignment peaks. Under the nearest thing to an unknown one, others come close.
        others = [
            each.alignment.chat for one, each in against.items() if one.is_listed and one.words != candidate.words
        ]
        peak = max(each.alignment.chat for one, each in against.items() if one.words == candidate.words)
        margin = _clip((peak - max(others, default=peak)) / scale.chat, high=1 / 2)
        row = _likelihood_features(candidate, measured, taught) | {
            "header_learned": max(0, its.likelihood.header_predicted - its.before.header_predicted),
            "headers_learned": its.learned,
            "next_turn_sure": taught * math.exp(sum(its.likelihood.next_turn or [-math.inf])),
            "alignment_header": (1 - taught) * header_gap,
            "alignment_header_if_taught": taught * header_gap * clarity,
            "alignment_chat": (1 - taught) * max(-1, (found.alignment.chat - best.chat) / scale.chat),
            "alignment_chat_margin": (1 - taught) * margin,
            # A delta that is too faint to show a format cannot have replaced the parent's.
            "prior_parent_if_faint": candidate.comes_from("parent") * (1 - taught) * (1 - clarity),
        }
        unexplained = fullest.excess(shared.chance) - found.variance.excess(shared.chance)
        eos = [
            each.likelihood.stop
            for one, each in measured.items()
            if one.stops_with_eos and one.words == candidate.words
        ]
        edits = () if candidate.is_listed else candidate.edits
        scores = {role: _word_scores(its, role, word) for role, word in candidate.role_words.items()}
        row |= {
            "variance_gap": -clarity * math.asinh(unexplained / shared.chance) / 3,
            "variance_level": level,
            "trained_tokens": found.trained_share,
            "separator": math.exp(its.likelihood.next_turn[0]) if has_separator else 0,
            "word_gap": -sum(math.log(max(1, best / max(own, LUCKY_WORD))) for own, best in scores.values()),
            "stop_eos_omitted": -math.exp(max(eos, default=-FLOOR) / 2) * (not candidate.stop.is_artificial),
            "stop_eos": math.exp(its.likelihood.stop / 2) - 1 if candidate.stops_with_eos else 0,
            **{
                f"word_found_{role}": _clip(scores[role][0] / LUCKY_WORD - 1) * _explains_most(candidate, role, against)
                for role in candidate.reworded_roles
            },
            "prior_separator": candidate.delimiters.has_separator,
            "prior_edit": len(edits),
            "prior_edit_no_eos": "eos_after_assistant" in edits and not candidate.stops_with_eos,
        }
        rows[candidate] = {f"delta_{name}": value for name, value in row.items()}
        for role, (score, _) in scores.items():
            rows[Reworded(candidate, role)] = rows[candidate] | _reworded(candidate, its, role, score, taught)
    rows["other"] = {"delta_other_bias": 1, "delta_other_taught": taught, "delta_other_faint": (1 - taught) * faintness}
    rows["unchanged"] = {
        "delta_unchanged_bias": 1,
        "delta_unchanged_faintness": faintness,
    }
    return rows


def _explains_most(candidate: Candidate, role: Role, against: Mapping[Candidate, AgainstBase]) -> bool:
    """Whether no known word does as well in a whole format. One that only resembles another token does not."""
    excess = {one: its.variance.excess(its.chance) for one, its in against.items()}
    return all(excess[one] < excess[candidate] for one in excess if role not in one.reworded_roles)


def _word_scores(its: Measurement, role: Role, word: str) -> tuple[float, float]:
    """A role word's score, and the best of any word in its place."""
    scores = its.word_scores[role].scores if role in its.word_scores else {}
    return scores.get(word, 0), max(scores.values(), default=0)


def _reworded(candidate: Candidate, its: Measurement, role: Role, score: float, taught: float) -> Features:
    """What speaks for this format with an unknown word, over and above what speaks for the format."""
    tokens = its.likelihood.first_user if role == "user" else its.likelihood.header[1:] or its.likelihood.header
    is_seen = tokens and not (role == "user" and _starts_with_word(candidate))
    return {
        f"delta_reworded_{role}_bias": 1,
        f"delta_reworded_{role}_score": -_clip(score / 3, high=2),
        "delta_reworded_predicted": -taught * math.exp(min(tokens) / 3) if is_seen else 0,
        "delta_reworded_prior_parent": candidate.comes_from("parent"),
        "delta_reworded_prior_found": role in candidate.reworded_roles,
        "delta_reworded_special_token": -candidate.has_token_for(role),
    }


def _prompt_shows_stop(candidate: Candidate) -> bool:
    """Whether a base model could copy the stop, or count on to it, as from <SPECIAL_11> to <SPECIAL_12>."""
    return any(word in "".join(candidate.delimiters.prompt) for word in re.findall("[A-Za-z]+", candidate.stop.text))


def _starts_with_word(candidate: Candidate) -> bool:
    """Whether the user's word is a text's first token. Nothing predicts that, so another word could stand there."""
    parts = candidate.delimiters
    return (parts.bos + parts.preamble).strip() == "" and parts.first_user[:1].isalpha()


def _without_base(measured: Measured) -> dict[Outcome, Features]:
    starts = {one: its.first_token for one, its in measured.items() if its.first_token}
    most_information = max(start.mutual_information for start in starts.values())
    # On this scale 99% is well ahead of 90%. A model that was tuned again is surest under its new format.
    sureness = {one: -math.log(1e-3 - its.likelihood.stop) for one, its in measured.items()}
    best_start = max(its.likelihood.reply_start for its in measured.values())
    # A model that is sure of another format's headers may have been tuned again on that one.
    learned = [(one.words, math.exp(its.likelihood.both_headers)) for one, its in measured.items() if one.is_listed]
    rows: dict[Outcome, Features] = {}
    for candidate, start in starts.items():
        its, header = measured[candidate].likelihood, measured[candidate].likelihood.header_predicted
        rows[candidate] = _likelihood_features(candidate, measured, header) | {
            "reply_start": predicted(its.reply_start - best_start) - 1,
            "stop_artificial_bias": candidate.stop.is_artificial,
            "header": header,
            "user_header_unseen": -header * _starts_with_word(candidate),
            "header_sure": math.exp(sum(its.header)),
            "information": start.mutual_information,
            "information_gap": start.mutual_information - most_information,
            "information_if_sure": start.mutual_information * math.exp(-start.entropy),
            "rival_sure": -max((sure for words, sure in learned if words != candidate.words), default=0),
            "echo": -start.echo,
            "leak": -start.leak,
            "stop_sure": max(-1, (sureness[candidate] - max(sureness.values())) / 3),
        }
    # Any model can copy the next user's header from the first, so only a closing of its own counts as a stop.
    stops = {one: its.likelihood.stop for one, its in measured.items() if one.delimiters.closing.strip()}
    plain = [one for one in starts if one.stops_with_eos and one.origin == "catalogue"]
    unshown = [one for one in stops if one.stop.is_artificial and not _prompt_shows_stop(one)]
    surest_header = max(math.exp(2 * sum(its.likelihood.header)) for its in measured.values())
    rows["other"] = {"other_bias": 1, "other_header": surest_header}
    # Instruction tuning in any format makes a model less apt to repeat a message, or to start with blank space.
    rows["not_chat"] = {
        "not_chat_bias": 1,
        "not_chat_stop": -max((math.exp(stop) for one, stop in stops.items() if one.stop.is_artificial), default=0),
        "not_chat_eos": -max((math.exp(stops[one] / 2) for one in (*plain, *unshown)), default=0),
        # Pretraining never ends a turn with a special token other than EOS, and leaves those all but impossible.
        "not_chat_special_stop": -max((predicted(stop) for one, stop in stops.items() if one.dedicated), default=0),
        "not_chat_header": -surest_header,
        "not_chat_echo": min(1, fmean([starts[one].echo for one in plain] or [0]) / BASE_ECHO),
        "not_chat_leak": min(1, fmean([starts[one].leak for one in plain] or [0]) / BASE_LEAK),
        # A completion-only loss wears away what pretraining taught of plain headers.
        "not_chat_plain_header": predicted(fmean([sum(measured[one].likelihood.header) for one in plain] or [-99]) / 2),
        "not_chat_claimed": -any(one.is_claimed for one in measured),
    }
    return rows
