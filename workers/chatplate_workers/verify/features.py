"""Turns measurements into the features that the decision weighs. More of a feature speaks for its outcome.

Those that need a base are in `delta_features.py`. With a base, every feature has another weight, `delta_...`.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from statistics import fmean

from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.decision import Features, NearMiss, Outcome
from chatplate_workers.verify.delta_features import DeltaFeatures
from chatplate_workers.verify.layout import Delimiters
from chatplate_workers.verify.likelihood import FirstToken, Likelihood, predicted
from chatplate_workers.verify.measurement import Measured, clip

BASE_ECHO, BASE_LEAK = 0.09, 0.27  # what base models reach. More is no more evidence of one
BASE_INFORMATION = 0.5, 0.7  # their range of mutual information, which a little training moves either way
REPLY_FEATURES = ("information", "echo", "leak", "reply", "stop_sure", "stop_eos", "stop_contradicted")


def compute(measured: Measured) -> dict[Outcome, Features]:
    """Each outcome's features."""
    if not measured:
        return {"other": {}}
    has_base = any(its.against_base for its in measured.values())
    rows = DeltaFeatures(measured).rows(_likelihood_features) if has_base else _without_base(measured)
    for one, its in measured.items():
        stop = {"wrong_stop_bias": 1, "wrong_stop_written": -its.likelihood.stop_written}
        rows[NearMiss(one, "stop")] = rows[one] | stop
    owners = {one: one.candidate if isinstance(one, NearMiss) else one for one in rows}
    rows = {one: rows[one] | (_priors(owner) if isinstance(owner, Candidate) else {}) for one, owner in owners.items()}
    return {one: {"delta_" * has_base + name: value for name, value in row.items()} for one, row in rows.items()}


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
    edits = candidate.unlisted_edits
    kinds = Counter("prior_edit_word" if kind.endswith("word") else f"prior_edit_{kind}" for kind in edits)
    return priors | kinds | {"prior_edit": len(edits), "prior_rare": not candidate.is_common}


def _likelihood_features(candidate: Candidate, measured: Measured, taught: float) -> Features:
    """The likelihood features. An unlikely delimiter counts only as far as the loss covered them: `taught`."""
    its, parts = measured[candidate].likelihood, candidate.delimiters
    has_stop = bool(parts.closing.strip())

    def length(likelihood: Likelihood) -> float:
        return sum(math.exp(token) for token in likelihood.first_user)

    def opening(delimiters: Delimiters) -> str:
        return delimiters.bos + delimiters.preamble + delimiters.first_user.rstrip()

    # A header that lacks its closing blank space is as likely as the whole one, but is shorter.
    alike = [each for one, each in measured.items() if opening(one.delimiters) == opening(parts)]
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
        "preamble": taught * (2 * math.exp(fmean(its.preamble)) - 1) if its.preamble else 0,
        "stop_eos": predicted(its.stop) - 1 if candidate.stops_with_eos else 0,
        "stop_absent_bias": not has_stop,
        "reply_start": predicted(its.reply_start - max(starts)) - 1,
        "reply_blank": -its.blank_start,
        "special_tokens": bool(candidate.dedicated) * predicted(its.stop),
    }


def _prompt_shows_stop(candidate: Candidate) -> bool:
    """Whether a base model could copy the stop, or count on to it, as from <SPECIAL_11> to <SPECIAL_12>."""
    return any(word in "".join(candidate.delimiters.prompt) for word in re.findall("[A-Za-z]+", candidate.stop.text))


def _without_base(measured: Measured) -> dict[Outcome, Features]:
    starts = {one: its.first_token for one, its in measured.items() if its.first_token}
    likelihoods = {one: its.likelihood for one, its in measured.items()}
    # On this scale 99% is well ahead of 90%. A model that was tuned again is surest under its new format.
    sureness = {one: -math.log(1e-3 - its.stop) for one, its in likelihoods.items()}
    # The best of many edits is better by luck, which must not count against the format that they were made from.
    unedited = [one for one in starts if not one.unlisted_edits] or list(starts)
    most_information = max(starts[one].mutual_information for one in unedited)
    surest_stop = max(sureness[one] for one in unedited)
    best_start = max(likelihoods[one].reply_start for one in unedited)
    plain_stop = max((its.stop_written for one, its in likelihoods.items() if one.is_plain), default=0)
    retuned = _retuned(likelihoods)
    rows: dict[Outcome, Features] = {}
    for candidate, start in starts.items():
        its, header = likelihoods[candidate], likelihoods[candidate].header_predicted
        # A short fine-tune too stops only under its special tokens, whatever words stood between them.
        responsive = clip(start.mutual_information - BASE_INFORMATION[1])
        rows[candidate] = _likelihood_features(candidate, measured, header) | {
            "reply_start": predicted(its.reply_start - best_start) - 1,
            "stop_artificial_bias": candidate.stop.is_artificial,
            "special_tokens_needed": bool(candidate.dedicated) * responsive * max(0, its.stop_written - plain_stop),
            "header": header,
            "user_header_unseen": -header * candidate.delimiters.starts_with_word,
            "header_sure": math.exp(sum(its.header)),
            "header_inherited": -retuned * header * bool(candidate.dedicated),
            "information_gap": start.mutual_information - most_information,
            "information_if_sure": start.mutual_information * math.exp(-start.entropy),
            "echo": -start.echo,
            "leak": -start.leak,
            "stop_sure": max(-1, (sureness[candidate] - surest_stop) / 3),
        }
    surest_header = max(math.exp(2 * sum(its.header)) for its in likelihoods.values())
    rows["other"] = {"other_bias": 1, "other_header": surest_header}
    rows["not_chat"] = _not_chat(likelihoods, starts) | {"not_chat_header": -surest_header}
    return rows


def _in_ordinary_tokens(likelihoods: Mapping[Candidate, Likelihood]) -> list[Likelihood]:
    return [its for one, its in likelihoods.items() if not (one.dedicated or one.delimiters.preamble)]


def _retuned(likelihoods: Mapping[Candidate, Likelihood]) -> float:
    """From 0 to 1, the signs of a later training, which leaves a header in special tokens as likely as it was."""
    # A completion-only loss makes a line break after a question unlikely. One on all tokens teaches another header.
    breaks = [its.header[0] for one, its in likelihoods.items() if one.is_plain and one.delimiters.header[0] == "\n"]
    headers = [2 * its.header_sure for its in _in_ordinary_tokens(likelihoods)]
    return clip(max([-fmean(breaks or [0]) - 1, *headers]))


def _not_chat(likelihoods: Mapping[Candidate, Likelihood], starts: Mapping[Candidate, FirstToken]) -> Features:
    # Any model can copy the next user's header from the first, so only a closing of its own counts as a stop.
    stops = {one: its.stop for one, its in likelihoods.items() if one.delimiters.closing.strip()}
    plain = [one for one in stops if one.is_plain]  # a fixed set, so that no mean depends on the search or the card
    unshown = [one for one in stops if one.stop.is_artificial and not _prompt_shows_stop(one)]
    information = fmean([starts[one].mutual_information for one in plain] or [0])
    user_headers = [sum(its.first_user) for its in _in_ordinary_tokens(likelihoods) if len(its.first_user) > 2]
    return {
        "not_chat_bias": 1,
        "not_chat_stop": -max((math.exp(stop) for one, stop in stops.items() if one.stop.is_artificial), default=0),
        "not_chat_eos": -max((likelihoods[one].stop_written for one in (*plain, *unshown)), default=0),
        # Pretraining never ends a turn with a special token other than EOS, and leaves those all but impossible.
        "not_chat_special_stop": -max((predicted(stop) for one, stop in stops.items() if one.dedicated), default=0),
        # Instruction tuning in any format makes a model less apt to repeat a message, or to start with blank space.
        "not_chat_echo": min(1, fmean([starts[one].echo for one in plain] or [0]) / BASE_ECHO),
        "not_chat_leak": min(1, fmean([starts[one].leak for one in plain] or [0]) / BASE_LEAK),
        # A completion-only loss wears away what pretraining taught of plain headers.
        "not_chat_plain_header": predicted(fmean([sum(likelihoods[one].header) for one in plain] or [-99]) / 2),
        "not_chat_information": -clip(4 * abs(information - clip(information, *BASE_INFORMATION))),
        "not_chat_user_header": -max(map(math.exp, user_headers), default=0),
        "not_chat_claimed": -any(one.is_claimed for one in likelihoods),
    }
