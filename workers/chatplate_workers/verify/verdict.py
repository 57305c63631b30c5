"""Where a verdict is made. `search.py` measures, `decision.py` gives probabilities, and this applies the threshold."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from chatplate.report import Verdict
from chatplate.report_text import percent
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.verify.candidates import Candidate, Pool, from_format
from chatplate_workers.verify.decision import THRESHOLD, Decision, NearMiss, Outcome
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.delta_search import DeltaSearch
from chatplate_workers.verify.faults import security_fault, structural_fault
from chatplate_workers.verify.features import REPLY_FEATURES
from chatplate_workers.verify.generation import NO_ANSWER, Generation, generate_under, gives_same_replies
from chatplate_workers.verify.metadata import Options
from chatplate_workers.verify.search import Search

ODDS = THRESHOLD / (1 - THRESHOLD)

WithTools = tuple[Candidate, dict[str, Any]]  # the template to serve, which may write tools, and their report fields
AddTools = Callable[[Candidate], WithTools]


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    confidence: float
    reason: str = ""  # why it is not verified
    verified: Candidate | None = None
    generation: Generation | None = None
    undetermined: list[Candidate] = field(default_factory=list)  # rivals in blank space that give the same replies
    passed_over: list[str] = field(default_factory=list)  # why another template for the same format was not chosen
    tools: dict[str, Any] = field(default_factory=dict)


class Verifier:
    def __init__(self, model: LanguageModel, pool: Pool, delta: WeightDelta | None, options: Options) -> None:
        self._model, self._pool, self._options = model, pool, options
        self.has_base = delta is not None
        self._generate = cache(lambda candidate: generate_under(model, candidate))
        self.search = DeltaSearch(model, pool, delta) if delta else Search(model, pool)
        self.decision: Decision = self.search.run(options.progress)
        self.probabilities: dict[Outcome, float] = defaultdict(float, self.decision.probabilities)
        self.probabilities["other"] += sum(p for one, p in self.probabilities.items() if isinstance(one, NearMiss))
        # If this fine-tune taught no format, the model has the one that it had before, or none.
        unchanged = self.probabilities.pop("unchanged", 0)
        best = max((self.probabilities[one] for one in self.search.measured), default=0)
        if unchanged > 1 / 2 or best < THRESHOLD <= best + unchanged:
            search = Search(model, pool, earlier=self.search)
            decision = search.run(options.progress)
            for outcome, probability in decision.probabilities.items():
                self.probabilities[outcome] += unchanged * probability
            if unchanged > 1 / 2:
                self.search, self.decision = search, decision
        self.ranked = sorted(self.search.measured, key=lambda one: -self.probabilities[one])
        self.leader = self.ranked[0] if self.ranked else None

    def infer(self, add_tools: AddTools = lambda one: (one, {})) -> Conclusion:
        conclusion = self._infer(add_tools)
        lacking = sorted({token for one in self._pool for token in one.key if token >= self._model.size})
        if conclusion.verified or not lacking:
            return conclusion
        tokens = ", ".join(self._model.vocabulary.decode([token]) for token in lacking[:3])
        reason = (
            f"Its tokenizer has {tokens}, but its weights have no embeddings for them, so no format with them could be "
            "tested. Save the weights after resize_token_embeddings, or the tokenizer that fits them."
        )
        return Conclusion(Verdict.INCONCLUSIVE, 0, reason)

    def _infer(self, add_tools: AddTools) -> Conclusion:
        if self.probabilities["not_chat"] >= THRESHOLD:
            reason = "This is a base model: it does not answer and end its turn under any format."
            return Conclusion(Verdict.NOT_CHAT, self.probabilities["not_chat"], reason)
        if (leader := self.leader) is None:
            return Conclusion(Verdict.INCONCLUSIVE, 0, "No candidate's prompt could be run on this model.")
        chosen, rejections = self._choose_template(leader)
        conclusion = self._confirm(leader, lambda: add_tools(chosen) if chosen else (leader, {}), rejections)
        if chosen is None and conclusion.verified:
            return Conclusion(Verdict.INCONCLUSIVE, conclusion.confidence, rejections[0])
        return conclusion

    def verify(self, tested: Candidate, representative: Candidate) -> Conclusion:
        """`representative` is the candidate in the pool that has the tested template's token ids."""
        if self.probabilities["not_chat"] >= THRESHOLD:
            return self.infer()
        if fault := security_fault(tested) or structural_fault(tested, representative, self._model.vocabulary):
            return _mismatch(1, fault)
        if representative not in self.search.measured:
            return _mismatch(1, "its prompt is too long for the model, or has a token that the weights lack")
        probability, leader = self.probabilities[representative], self.ranked[0]
        # The weights must speak against it, and for a rival. If it is all but ruled out, a plausible rival will do.
        # Not for blank space, which shows faintly, nor for a missing stop token, which may be learned elsewhere.
        is_clear = representative.stop.is_artificial and not _differs_in_blank(representative, leader)
        is_unlikely = is_clear and probability <= (1 - THRESHOLD) ** 2
        needed = 1 - THRESHOLD if is_unlikely and self._is_refuted(representative, leader, ODDS**2) else THRESHOLD
        if self._is_refuted(representative, leader) and self.probabilities[leader] >= needed:
            return _mismatch(1 - probability, f"the model does clearly better under {describe(leader)}")
        conclusion = self._confirm(representative, lambda: (tested, {}), [])
        if not conclusion.verified and leader is not representative:
            ours, theirs = self._generate(tested), self._generate(leader)
            # A true prompt can get no answer, if its last blank space is tokenized otherwise before a reply.
            faults = [one for one in ours.faults if one != NO_ANSWER]
            if len(faults) - len(theirs.faults) > len(ours.samples) / 2:
                cause = f"the model {faults[0]}, which it does not under {describe(leader)}"
                return _mismatch(1 - probability, cause, ours)
        return conclusion

    def _confirm(
        self, representative: Candidate, get_template: Callable[[], WithTools], passed_over: list[str]
    ) -> Conclusion:
        """Applies the threshold and lets the model answer. Nothing else returns `verified`."""
        confidence = self.probabilities[representative]
        rivals = [
            one for one in self.search.measured if one is not representative and _differs_in_blank(one, representative)
        ]
        # An edit has to stand out by itself: nobody wrote it down, and the model did not write it out.
        may_pool = confidence < THRESHOLD and (representative.is_listed or representative.comes_from("dictated"))
        rivals = [one for one in rivals if may_pool and self.probabilities[one] > (1 - THRESHOLD) ** 2]
        if confidence + sum(map(self.probabilities.__getitem__, rivals)) < THRESHOLD or confidence < 1 - THRESHOLD:
            return Conclusion(Verdict.INCONCLUSIVE, confidence, self._doubt(representative))
        if claim := self._unrefuted_claim(representative):
            reason = f"The best fit is {describe(representative)}, but the weights allow {describe(claim)} too."
            return Conclusion(Verdict.INCONCLUSIVE, confidence, reason)
        template, tools = get_template()  # only now, since a search for its tools is slow
        self._options.progress(f"Letting the model answer in {template.name}", 0.85)
        generation = self._generate(template)
        if generation.is_all_faulty or not generation.samples:
            cause = f"the model {generation.faults[0]}" if generation.samples else "a chat is too long for the model"
            reason = f"The best fit is {describe(representative)}, but under it {cause}."
            return Conclusion(Verdict.INCONCLUSIVE, confidence, reason, generation=generation)
        alike = [one for one in rivals if gives_same_replies(self._model, one, generation)]
        confidence += sum(map(self.probabilities.__getitem__, alike))
        if confidence < THRESHOLD:
            reason = f"The best fit is {describe(representative)}, but the weights do not settle its blank space."
            return Conclusion(Verdict.INCONCLUSIVE, confidence, reason, generation=generation)
        return Conclusion(Verdict.VERIFIED, confidence, "", template, generation, alike, passed_over, tools)

    def _is_refuted(self, candidate: Candidate, rival: Candidate, odds: float = ODDS) -> bool:
        """Whether the weights alone, with no prior, favour the rival by these odds."""
        # Another format's delimiters may be left from an earlier training. With no base, only the replies can tell.
        is_doubted = self.probabilities[rival] < THRESHOLD or self.decision.evidence(rival, ("header_inherited",)) < -1
        may_be_inherited = is_doubted and not self.has_base and not _share_a_delimiter(candidate, rival)
        topics = REPLY_FEATURES if may_be_inherited else ("",)
        gap = self.decision.evidence(rival, topics) - self.decision.evidence(candidate, topics)
        return gap >= math.log(odds)

    def _unrefuted_claim(self, leader: Candidate) -> Candidate | None:
        """A card's format with other words than the leader's. The weights may overrule a card, but a prior may not."""
        claims = [one for one in self.search.measured if one.is_claimed and not leader.is_claimed]
        others = (one for one in claims if _role_words(one) != _role_words(leader))
        return next((one for one in others if not self._is_refuted(one, leader)), None)

    def _choose_template(self, representative: Candidate) -> tuple[Candidate | None, list[str]]:
        """The first template of this format that may be served, and why those before it may not."""
        vocabulary, rejections = self._model.vocabulary, []
        is_yanked = {one: (one.name, one.template.sha256) in self._options.yanked for one in representative.members}
        # The same delimiters, and nothing else of a template that is barred.
        clean = from_format(representative.format, "edited", vocabulary)
        members = [one for one in representative.members if one.origin not in ("given", "shipped")]

        def system_tokens(one: Candidate) -> int:
            """Counts the special tokens of its system turn, which only a format with such a turn would have added."""
            return len(vocabulary.control_ids.intersection(vocabulary.encode("".join(one.shape.system or ()))))

        members.sort(
            key=lambda one: (one.origin != "parent", not one.claimed, one.origin != "catalogue", -system_tokens(one))
        )
        for one in [*members, *([clean] if clean and clean.key == representative.key else [])]:
            if is_yanked.get(one):
                rejections.append(f"{one.name} fits, but it is yanked.")
            elif fault := security_fault(one) or structural_fault(one, representative, vocabulary):
                rejections.append(f"{one.name} fits, but {fault}.")
            elif one.origin == "registry" and one.system_prompt.strip() and not one.delimiters.preamble:
                rejections.append(f"{one.name} fits, but nothing supports its default system prompt.")
            elif one.origin not in ("dictated", "edited") or not any(is_yanked.values()):
                return one, rejections
        return None, rejections or [f"No template that may be served writes {describe(representative)}."]

    def rival_of(self, candidate: Candidate, *, is_verified: bool) -> Candidate | None:
        """The likeliest other candidate. Beside a verified one, it is a known format with another header."""
        others = (one for one in self.ranked if one is not candidate)
        return next(
            (one for one in others if not is_verified or (one.is_listed and one.words != candidate.words)), None
        )

    def _doubt(self, representative: Candidate) -> str:
        probability = self.probabilities[representative]
        reason = f"No format stands out: {describe(representative)} has a probability of {percent(probability)}."
        rewordings = sum(self.probabilities[NearMiss(representative, role)] for role in representative.role_words)
        if probability + rewordings >= THRESHOLD > probability:
            return f"The best fit is {describe(representative)}, but a role may have had another word in training."
        if self.has_base:
            return f"{reason} A card that spells out the format may settle it."
        return f"{reason} A comparison with its base model (--base, or base_model in the card) may settle it."


def _mismatch(confidence: float, cause: str, generation: Generation | None = None) -> Conclusion:
    reason = f"This is not the template that the model was trained on: {cause}."
    return Conclusion(Verdict.MISMATCH, confidence, reason, generation=generation)


def _role_words(candidate: Candidate) -> str:
    return "".join(filter(str.isalpha, candidate.delimiters.user)) + candidate.words


def _share_a_delimiter(first: Candidate, second: Candidate) -> bool:
    return not {*first.headers, *first.dedicated}.isdisjoint({*second.headers, *second.dedicated})


def _differs_in_blank(first: Candidate, second: Candidate) -> bool:
    """Whether two formats differ only in blank space, or in a leading BOS."""
    texts = [(one.preamble + one.first_user, one.header, one.closing) for one in (first.delimiters, second.delimiters)]
    return all("".join(ours.split()) == "".join(theirs.split()) for ours, theirs in zip(*texts, strict=True))


def describe(candidate: Candidate) -> str:
    if candidate.origin in ("catalogue", "registry"):
        return candidate.name
    parts = candidate.delimiters
    # BOS can be part of a header too, as SmolLM2's <|im_start|> is.
    user = parts.user if parts.bos and parts.user.startswith(parts.bos) else parts.first_user
    return repr(f"{user}...{parts.header}...{parts.closing}"[:200])
