"""The evidence in sentences that a model's owner can read. They come from the features that decided."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from chatplate.hub.lineage import Parent
from chatplate.report import CandidateResult, Verdict
from chatplate.report_text import percent
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.measurement import Measurement
from chatplate_workers.verify.verdict import Conclusion, Verifier, describe

SHOWN_FEATURES = 3
_SOURCES = {
    "given": "the given template",
    "shipped": "the template that it ships",
    "parent": "its parent's template",
    "card": "the format in its card",
    "reference": "the format of a vendor's template",
    "dictated": "a format that it wrote out itself, and that the catalogue lacks",
    "edited": "a format that the catalogue lacks",
}


def _percent(log_probability: float) -> str:
    return percent(math.exp(log_probability))


def _cosine(part: str) -> Callable[[Measurement], str]:
    return lambda its: f"{100 * getattr(its.against_base and its.against_base.alignment, part):.2f}"


def _explained(its: Measurement) -> str:
    assert its.against_base
    return f"{its.against_base.variance.excess(its.against_base.chance):.0f}"


def _start(field: str, style: str) -> Callable[[Measurement], str]:
    return lambda its: format(getattr(its.first_token, field), style)


# For the features whose name holds each word, tried in order: what they measure, and its value for a candidate.
_TOPICS: dict[str, tuple[str, Callable[[Measurement], str] | None]] = {
    "prior": ("Provenance and how common a format is", None),
    "alignment_header": ("Gradient alignment at the reply's header", _cosine("header")),
    "alignment_chat": ("Gradient alignment over a whole chat", _cosine("chat")),
    "variance": ("The variance of the weight delta that the delimiters explain", _explained),
    "delta_word": ("How clearly the weight delta shows the roles' words", None),
    "special_tokens": ("Having its own special tokens in the vocabulary", None),
    "user_header": ("The probability of the user's header", lambda its: _percent(sum(its.likelihood.first_user))),
    "header": ("The probability of the delimiters after a question", lambda its: _percent(sum(its.likelihood.header))),
    "stop": ("The probability of the stop after a complete reply", lambda its: _percent(its.likelihood.stop)),
    "preamble": (
        "How well the model knows the preamble",
        lambda its: _percent(fmean(its.likelihood.preamble or [-99])),
    ),
    "reply_blank": (
        "The probability of starting a reply with blank space",
        lambda its: percent(its.likelihood.blank_start),
    ),
    "reply": ("The log-probability of a reply's first token", lambda its: f"{its.likelihood.reply_start:.1f}"),
    "information": ("Mutual information between a message and its reply's start", _start("mutual_information", ".2f")),
    "echo": ("The probability of repeating the message", _start("echo", ".0%")),
    "leak": ("The probability of starting a reply with a delimiter", _start("leak", ".0%")),
    "": ("The probability of the next turn's delimiters", lambda its: _percent(sum(its.likelihood.next_turn))),
}


def _advantages(verifier: Verifier, ahead: Candidate, behind: Candidate) -> list[str]:
    """The topics that favour one over the other, by how much."""
    totals: dict[str, float] = defaultdict(float)
    for candidate, sign in ((ahead, 1), (behind, -1)):
        for name, term in verifier.decision.contributions[candidate].items():
            totals[next(word for word in _TOPICS if word in name)] += sign * term
    return [word for word in sorted(totals, key=lambda word: -totals[word]) if totals[word] > 0]


def _deciding_features(verifier: Verifier, ahead: Candidate, behind: Candidate) -> Iterator[str]:
    topics = dict(_TOPICS[word] for word in _advantages(verifier, ahead, behind))
    for topic, value in list(topics.items())[:SHOWN_FEATURES]:
        values = value and [value(verifier.search.measured[one]) for one in (ahead, behind)]
        yield f"{topic}: " + (
            f"{values[0]} for the first, {values[1]} for the second." if values else "favours the first."
        )


def _headline(candidate: Candidate) -> str:
    return f"The model was trained on {_SOURCES.get(candidate.origin, f'the {candidate.name} format')}."


def reasons(
    verifier: Verifier, conclusion: Conclusion, instead: Conclusion | None, tested: Candidate | None
) -> Iterator[str]:
    """Yields the report's reasons. `instead` is what `infer` concludes after a mismatch of `tested`."""
    yield _headline(conclusion.verified) if conclusion.verified else conclusion.reason
    if instead and instead.verified:
        yield _headline(instead.verified)
    measured, probabilities = verifier.search.measured, verifier.probabilities
    if conclusion.verdict == Verdict.NOT_CHAT:
        starts = [its.first_token for its in measured.values() if its.first_token]
        stop = max((its.likelihood.stop for one, its in measured.items() if one.stop.is_artificial), default=-99)
        yield (
            f"These decided together, over {len(measured)} formats. It starts a reply by repeating the message with a "
            f"probability of {fmean([one.echo for one in starts] or [0]):.0%}, and with blank space or a delimiter "
            f"with {fmean([one.leak for one in starts] or [0]):.0%}. "
            f"It ends a complete reply with {_percent(stop)} at best."
        )
    elif leader := tested if tested and conclusion.verified else verifier.leader:
        closest = verifier.rival_of(leader, is_verified=conclusion.verified is not None)
        if rival := tested if tested is not leader and tested in measured else closest:
            yield (
                f"Of {len(verifier.search.screened)} formats screened and {len(measured)} measured, {describe(leader)} "
                f"has a probability of {percent(probabilities[leader])}, and {describe(rival)} has "
                f"{percent(probabilities[rival])}. An unknown format has {percent(probabilities['other'])}."
            )
            yield from _deciding_features(verifier, leader, rival)
    if conclusion.verified and (generation := conclusion.generation):
        yield (
            f"Left to write in {len(generation.samples)} chats, second turns included, it answered "
            f"{len(generation.samples) - len(generation.faults)} with no echo and no leaked delimiter, and stopped in "
            f"{sum(sample.stopped for sample in generation.samples)}."
        )
    yield from conclusion.passed_over
    yield from _card(verifier, (instead or conclusion).verified)


def _card(verifier: Verifier, verified: Candidate | None) -> Iterator[str]:
    claimed = [
        one
        for one in verifier.ranked
        if any(each.claimed and each.origin not in ("given", "shipped") for each in one.members)
    ]
    if verified and any(one.key == verified.key for one in claimed):
        yield "The card describes the same format."
    elif claimed:
        verb = "contradict" if verified else "do not confirm"
        yield f"The card describes {describe(min(claimed, key=lambda one: one.rarity))}, which the weights {verb}."


def lineage(parents: Sequence[Parent]) -> Iterator[str]:
    for parent in parents:
        state = "ships a template, which is a candidate" if parent.template else "offers no template"
        ending = f"could not be opened. {parent.problem}" if parent.problem else f"{state}."
        yield f"It was {parent.relation} from {parent.name}, which {ending}"


def ranking(verifier: Verifier, verified: Candidate | None) -> list[CandidateResult]:
    """The measured candidates by probability, and then those that were only screened."""
    search, results = verifier.search, []
    for candidate in verifier.ranked:
        its, shown = search.measured[candidate], verified if verified and verified.key == candidate.key else candidate
        behind = [] if candidate is verifier.leader else _advantages(verifier, verifier.ranked[0], candidate)
        results.append(
            CandidateResult(
                name=shown.name,
                origin=shown.origin,
                aliases=list(
                    dict.fromkeys(
                        one.name
                        for one in candidate.members
                        if one.origin in ("catalogue", "registry") and one is not shown
                    )
                ),
                probability=round(verifier.probabilities[candidate], 4),
                conversations=2,
                score=round(sum(its.likelihood.header), 2),
                end_of_turn=round(its.likelihood.stop, 2),
                alignment=its.against_base and round(100 * its.against_base.alignment.header, 2),
                mutual_information=its.first_token and round(its.first_token.mutual_information, 2),
                objection=f"{_TOPICS[behind[0]][0]}." if behind else None,
            )
        )
    pruned = sorted(search.screened.keys() - search.measured.keys(), key=lambda one: (-search.screened[one], one.name))
    return results + [
        CandidateResult(
            name=one.name,
            origin=one.origin,
            conversations=1,
            score=round(search.screened[one], 2),
            objection="Screened out.",
        )
        for one in pruned
    ]


def undetermined(verifier: Verifier, conclusion: Conclusion, vocabulary: Vocabulary) -> Iterator[str]:
    candidate, generation = conclusion.verified, conclusion.generation
    assert candidate
    assert generation
    if conclusion.undetermined:
        rivals = ", ".join(map(describe, conclusion.undetermined))
        yield f"Blank space. The weights allow {rivals} too, under which the model gives the same replies."
    if not candidate.system_prompt.strip():
        yield "Whether it was trained with a default system prompt. This template adds none."
    elif not candidate.delimiters.preamble:
        yield f"The default system prompt, {candidate.system_prompt[:300]!r}. The weights do not confirm its words."
    if candidate.origin in ("given", "shipped", "parent", "registry", "reference"):
        yield "What this template does for particular inputs. Only a few chats were tested."
    yield "How a system message is written. It is taken from the template."
    if not any(sample.stopped for sample in generation.samples):
        yield f"The stop. The model did not write {candidate.stop.text!r} in any sample, so limit a reply's length."
    bos = vocabulary.special_tokens.get("bos_token", "")
    if vocabulary.adds_bos:
        follows = "does too" if candidate.shape.opening.startswith(bos) else "does not"
        yield f"BOS. The tokenizer adds {bos}, and this template {follows}."
    elif candidate.delimiters.bos:
        yield f"BOS. This template starts with {bos}, though the tokenizer adds none."
    if vocabulary.has_processor:
        yield "How images are written. Only text was tested" + (
            "." if candidate.origin in ("given", "shipped", "parent") else ", and this template writes only text."
        )
    if not verifier.has_base:
        yield "Whether it was later tuned a little in another format. Only a comparison with its base model shows that."
