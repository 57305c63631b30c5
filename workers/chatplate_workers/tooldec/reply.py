"""One reply while it is being written: which tokens are forced, chosen or only drafted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from llguidance import LLMatcher

from chatplate.tools.calls import Step
from chatplate_workers.runtime.sampling import perturbed
from chatplate_workers.tooldec.guide import Guide, advance

MAX_LOOKUPS = 4  # in one pass, not counting the tokens that are forced after them
QUESTION_TOKENS = 50  # at the prompt's end; a single token that matches there is reason enough for a draft


@dataclass(frozen=True)
class Decoding:
    constrained: bool = True
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    explain: bool = False  # record each token, which needs the logits of forced ones too
    stop_when: Callable[[str, int], bool] | None = None  # given the text so far and its tokens; it is then cut off


def allowed_tokens(matcher: LLMatcher, like: torch.Tensor) -> torch.Tensor:
    allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
    advance(matcher, [])
    return torch.nn.functional.pad(allowed, (0, len(like) - len(allowed))).to(like.device).bool()


class Reply:
    def __init__(
        self,
        guide: Guide,
        prompt: Sequence[int],
        matcher: LLMatcher | None,
        decoding: Decoding,
        context_length: int,
        expected: Sequence[int] = (),
    ) -> None:
        self.ids, self.start = list(prompt), len(prompt)
        self.steps: list[Step] = []
        self.finished = False
        self._guide, self._matcher, self._decoding = guide, matcher, decoding
        self._end = min(len(prompt) + decoding.max_new_tokens, context_length)
        self._explained = len(prompt)
        self._expected, self._draft = list(expected), list[int]()
        self._is_in_value = False
        # Its own generator, so that a row's reply does not depend on the rest of its batch.
        self._noise = torch.Generator().manual_seed(decoding.seed)
        self._force()

    @property
    def text(self) -> str:
        text = self._guide.vocabulary.decode_after(self.ids[: self.start], self.ids[self.start :])
        is_call = self._matcher and self._matcher.is_stopped()  # whose arguments may hold any text
        for stop in self._guide.stop_texts if self.finished else []:
            text = text.removesuffix(stop) if is_call else text.rpartition(stop)[0] if stop in text[-200:] else text
        return text

    @property
    def _is_writing(self) -> bool:
        return not self.finished and len(self.ids) < self._end

    @property
    def _may_stop(self) -> bool:
        return bool(self._guide.stop_ids) and not self._guide.stop_texts and len(self.ids) < self._end

    @property
    def needs_logits(self) -> bool:
        return self._is_writing or (self._decoding.explain and self._explained < len(self.ids))

    def next_feed(self, draft: list[int]) -> tuple[list[int], int]:
        """The tokens to run, and for how many of the last the logits are needed."""
        self._draft = draft[: self._end - len(self.ids)] if self._is_writing else []
        unexplained = len(self.ids) - self._explained if self._decoding.explain else 0
        return self.ids + self._draft, unexplained + 1 + len(self._draft)

    def take(self, logits: torch.Tensor) -> None:
        """Chooses tokens from these logits for as long as the draft was right, so a draft never changes the reply."""
        fed = self.ids + self._draft
        first = len(fed) - len(logits) + 1  # the position that the first logits predict
        while self.ids == fed[: len(self.ids)]:
            self._explain_forced(logits, first)
            if not self._is_writing:
                break
            self._choose(logits[len(self.ids) - first].float())

    def _explain_forced(self, logits: torch.Tensor, first: int) -> None:
        for position in range(self._explained, len(self.ids)) if self._decoding.explain else ():
            scores, token = logits[position - first].float(), self.ids[position]
            self._note(scores, torch.arange(len(scores), device=scores.device) == token, token, forced=True)
        self._explained = len(self.ids)

    def _choose(self, scores: torch.Tensor) -> None:
        allowed = allowed_tokens(self._matcher, scores) if self._matcher else None
        ranked = scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)
        if temperature := self._decoding.temperature:
            ranked = perturbed(ranked, temperature, self._noise)
        token = int(ranked.argmax())
        if self._decoding.explain and allowed is not None:
            self._note(scores, allowed, token, forced=False)
        if token in self._guide.stop_ids:
            self.finished = True
            return
        was_held_back = bool(self._matcher and self._matcher.compute_ff_bytes())
        self.ids += advance(self._matcher, [token]) if self._matcher else [token]
        self._explained = len(self.ids)
        self._force()
        self._is_in_value = len(self.ids) == self._explained and not was_held_back
        if self._decoding.stop_when and self._decoding.stop_when(self.text, len(self.ids) - self.start):
            self._end = len(self.ids)

    def _force(self) -> None:
        """Appends the tokens that the grammar forces. They need no prediction, so they join the next forward pass."""
        if self._matcher:
            forced = self._matcher.compute_ff_tokens()[: self._end - len(self.ids)]
            self.ids += [token for token in advance(self._matcher, forced) if token not in self._guide.stop_ids]
            # To explain a call is also to say whether the model would have ended its turn there.
            self.finished = self._matcher.is_stopped() and not (self._decoding.explain and self._may_stop)
        if self._guide.stop_texts and not self.finished and (not self._matcher or self._matcher.is_accepting()):
            tail = self._guide.vocabulary.decode(self.ids[max(self.start, len(self.ids) - 32) :])
            self.finished = any(stop in tail for stop in self._guide.stop_texts)

    def _note(self, scores: torch.Tensor, allowed: torch.Tensor, token: int, *, forced: bool) -> None:
        def spell(one: int) -> str:
            return self._guide.vocabulary.decode_after(self.ids[: self.start], [one])

        favourite, log_probs = int(scores.argmax()), scores.log_softmax(-1)
        step = Step(
            text=spell(token),
            forced=forced,
            allowed=round(min(float(log_probs[allowed].exp().sum()), 1), 4),
            log_probability=round(max(float(log_probs[token]), -100), 3),
            overruled=None if allowed[favourite] else spell(favourite),
        )
        self.steps.append(step)

    def draft(self, *, may_look_up: bool) -> list[int]:
        """Tokens that are likely to come next."""
        return self._expected_draft() or (self._lookup_draft() if may_look_up else [])

    def _expected_draft(self) -> list[int]:
        """The rest of the expected reply, from where its last two tokens are those just written."""
        written, expected = [-1, -1, *self.ids[self.start :]], [-1, -1, *self._expected]
        at = next((at for at in range(2, len(expected)) if expected[at - 2 : at] == written[-2:]), len(expected))
        return expected[at:]

    def _lookup_draft(self) -> list[int]:
        """Prompt-lookup decoding: arguments are mostly copied, and a few more tokens cost a forward pass little."""
        if not self._matcher:
            return []
        matcher, draft, is_in_value = self._matcher.deep_copy(), list[int](), self._is_in_value
        for _ in range(MAX_LOOKUPS):
            # Forced text whose last token could merge with what follows is held back, but seldom does merge.
            held_back = self._guide.tokenizer.tokenize_bytes(matcher.compute_ff_bytes())[:1]
            options = held_back or (self._copies(self.ids + draft) if is_in_value else [])
            fitting = (one for one in options if one not in self._guide.stop_ids and matcher.validate_tokens([one]))
            if matcher.is_stopped() or (token := next(fitting, None)) is None:
                break
            matcher.consume_token(token)
            draft += [token, *(forced := matcher.compute_ff_tokens())]
            matcher.consume_tokens(forced)
            is_in_value = not (held_back or forced)  # at a value's start, nothing says which it is
        return draft

    def _copies(self, ids: list[int]) -> list[int]:
        """What followed the last two tokens in the prompt, or else the last one in the question."""
        ends = [at for at in range(self.start - 2, 0, -1) if ids[at] == ids[-1]]
        in_question = [at for at in ends if at > self.start - QUESTION_TOKENS]
        copied = [ids[at + 1] for at in ([at for at in ends if ids[at - 1] == ids[-2]] or in_question)[:1]]
        return copied + self._guide.value_endings * (bool(copied) and self._guide.vocabulary.decode(ids[-1:]).isdigit())
