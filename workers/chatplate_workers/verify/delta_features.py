"""The features that are used with a base model. More of a feature speaks for its outcome."""

import math
from collections.abc import Callable

from chatplate_workers.verify.alignment import Alignment
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.decision import Features, NearMiss, Outcome
from chatplate_workers.verify.layout import Role
from chatplate_workers.verify.likelihood import WRITES_STOP
from chatplate_workers.verify.measurement import Measured, clip
from chatplate_workers.verify.role_words import LUCKY_WORD


def _gap(cosine: float, best: float, scale: float) -> float:
    return max(-1, (cosine - best) / scale)


class DeltaFeatures:
    def __init__(self, measured: Measured) -> None:
        self._measured = measured
        self._against = {one: its.against_base for one, its in measured.items() if its.against_base}
        self._taught = max(its.learned for its in measured.values())  # how far the loss covered the delimiters
        # No input follows a last stop, so a format explains more without one. That is no rival if the model writes one.
        stops = any(one.stop.is_artificial and its.likelihood.stop > WRITES_STOP for one, its in measured.items())
        rivals = [its for one, its in self._against.items() if one.delimiters.closing.strip() or not stops]
        self._fullest = max(rivals or self._against.values(), key=lambda its: its.excess)
        self._best = Alignment(*map(max, zip(*(its.alignment for its in self._against.values()), strict=True)))
        # A cosine's level varies a hundredfold between checkpoints, so a gap counts relative to the best or to chance.
        self._scale = Alignment(*(max(top, self._fullest.chance_cosine / 2) for top in self._best))
        self._faintness = math.log(self._fullest.chance_cosine / max(self._best.header, 1e-4))
        self._faintness_if_untaught = (1 - self._taught) * self._faintness  # predicted delimiters make up for it
        # Long training leaves little of the first gradient, and the predictions then say more.
        self._clarity = 1 - clip(self._faintness)

    def rows(self, likelihood_features: Callable[[Candidate, Measured, float], Features]) -> dict[Outcome, Features]:
        rows: dict[Outcome, Features] = {}
        for one in self._against:
            rows[one] = likelihood_features(one, self._measured, self._taught) | self._predictions(one)
            rows[one] |= self._alignment(one) | self._variance(one)
            rows.update({NearMiss(one, role): rows[one] | self._reworded(one, role) for role in one.role_words})
        rows["other"] = {"other_bias": 1, "other_taught": self._taught, "other_faint": self._faintness_if_untaught}
        rows["unchanged"] = {"unchanged_bias": 1, "unchanged_faintness": self._faintness}
        return rows

    def _predictions(self, candidate: Candidate) -> Features:
        its = self._measured[candidate]
        alike = {one: each.likelihood for one, each in self._measured.items() if one.words == candidate.words}
        eos = max((each.stop_written for one, each in alike.items() if one.stops_with_eos), default=0)
        stops, next_turn = its.likelihood.stop_written, its.likelihood.next_turn or [-math.inf]
        return {
            "header_learned": max(0, its.likelihood.header_predicted - its.before.header_predicted),
            "headers_learned": its.learned,
            "separator": candidate.delimiters.has_separator * math.exp(next_turn[0]),
            "stop_eos": candidate.stops_with_eos * (stops - 1),
            # Any loss covers the stop, and few formats share one that is spelled in ordinary tokens.
            "stop_spelled": candidate.stop.is_spelled * stops,
            "stop_eos_omitted": -eos * (not candidate.stop.is_artificial),
            # A delta that is too faint to show a format has not replaced the parent's, if the model still stops in it.
            "prior_parent_if_faint": candidate.comes_from("parent") * max(0, self._faintness_if_untaught) * stops,
        }

    def _alignment(self, candidate: Candidate) -> Features:
        """The gradient is a completion-only loss's, so after training on all tokens it only ranks variants."""
        ours, scale = self._against[candidate].alignment, self._scale
        variants = [its.alignment.chat for one, its in self._against.items() if one.words == candidate.words]
        return {
            "alignment_header": (1 - self._taught) * _gap(ours.header, self._best.header, scale.header),
            "alignment_chat": (1 - self._taught) * _gap(ours.chat, self._best.chat, scale.chat),
            "alignment_chat_if_taught": self._taught * self._clarity * _gap(ours.chat, max(variants), scale.chat),
        }

    def _variance(self, candidate: Candidate) -> Features:
        its, fullest = self._against[candidate], self._fullest
        per_token = fullest.variance.total / max(1, fullest.variance.tokens)
        row = {
            "variance_gap": -self._clarity * math.asinh(max(0, fullest.excess - its.excess)) / 3,
            "variance_level": math.log(max(1, per_token / its.chance)) / 2,
            "word_shown": math.log1p(max(0, self._word_score(candidate, "assistant"))) / 3,
        }
        # Never for the user's word: the words that questions start with show as clearly in its place.
        if "assistant" in candidate.reworded_roles and self._clarity:
            # A word that only resembles another trained token scores too, but adds nothing to a whole format.
            known = (each.excess for one, each in self._against.items() if "assistant" not in one.reworded_roles)
            is_fuller = its.excess > max(known, default=0)
            row["word_found"] = clip(self._word_score(candidate, "assistant") / LUCKY_WORD - 1) * is_fuller
        return row

    def _reworded(self, candidate: Candidate, role: Role) -> Features:
        """What speaks for this format with an unknown word, over and above what speaks for the format."""
        its = self._measured[candidate].likelihood
        tokens = its.first_user if role == "user" else its.header[1:] or its.header
        is_seen = tokens and not (role == "user" and candidate.delimiters.starts_with_word)
        return {
            **({"word_shown": 0} if role == "assistant" else {}),
            f"reworded_{role}_bias": 1,
            f"reworded_{role}_score": -clip(self._word_score(candidate, role) / 3, high=2),
            "reworded_predicted": -self._taught * math.exp(min(tokens) / 3) if is_seen else 0,
            # After long training the delta shows no word, and a header that the model writes has to speak for both.
            "reworded_faint": -(1 - self._clarity) * its.header_predicted,
            "reworded_prior_parent": candidate.comes_from("parent"),
            "reworded_special_token": -candidate.has_token_for(role),
        }

    def _word_score(self, candidate: Candidate, role: Role) -> float:
        found = self._measured[candidate].word_scores.get(role)
        return found.scores.get(candidate.role_words.get(role, ""), 0) if found else 0
