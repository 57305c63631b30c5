"""One reply while it is being written: which tokens are forced, chosen or only guessed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from llguidance import LLMatcher

from chatplate.tools.calls import Step
from chatplate_workers.tooldec.guide import Guide, advance

MAX_GUESSED_TOKENS = 7
LOOKED_UP_TOKENS = 3


@dataclass(frozen=True)
class Decoding:
    constrained: bool = True
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    explain: bool = False  # record each token, which needs the logits of forced ones too


def allowed_tokens(matcher: LLMatcher, like: torch.Tensor) -> torch.Tensor:
    allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
    advance(matcher, [])
    return torch.nn.functional.pad(allowed, (0, len(like) - len(allowed))).to(like.device).bool()


class Reply:
    def __init__(
        self, guide: Guide, prompt: Sequence[int], matcher: LLMatcher | None, decoding: Decoding, context_length: int
    ) -> None:
        self.ids, self.start = list(prompt), len(prompt)
        self.steps: list[Step] = []
        self.finished = False
        self._guide, self._matcher, self._decoding = guide, matcher, decoding
        self._end = min(len(prompt) + decoding.max_new_tokens, context_length)
        self._explained = len(prompt)
        self._guess: list[int] = []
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
    def needs_logits(self) -> bool:
        return self._is_writing or (self._decoding.explain and self._explained < len(self.ids))

    def next_feed(self, *, may_guess: bool) -> tuple[list[int], int]:
        """The tokens to run, and for how many of the last the logits are needed."""
        self._guess = self._guessed() if may_guess and self._is_writing else []
        unexplained = len(self.ids) - self._explained if self._decoding.explain else 0
        return self.ids + self._guess, unexplained + 1 + len(self._guess)

    def take(self, logits: torch.Tensor) -> None:
        """Writes on for as long as the guess was right, which leaves the reply as it would be with no guess."""
        fed = self.ids + self._guess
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
            gumbel = -torch.empty(len(scores)).exponential_(generator=self._noise).log()
            ranked = ranked / temperature + gumbel.to(scores.device)
        token = int(ranked.argmax())
        if self._decoding.explain and allowed is not None:
            self._note(scores, allowed, token, forced=False)
        if token in self._guide.stop_ids:
            self.finished = True
            return
        self.ids += advance(self._matcher, [token]) if self._matcher else [token]
        self._explained = len(self.ids)
        self._force()

    def _force(self) -> None:
        """Forced tokens need no prediction, so they join the next forward pass."""
        if self._matcher:
            forced = self._matcher.compute_ff_tokens()[: self._end - len(self.ids)]
            self.ids += [token for token in advance(self._matcher, forced) if token not in self._guide.stop_ids]
            self.finished = self._matcher.is_stopped()
        if self._guide.stop_texts and not self.finished and (not self._matcher or self._matcher.is_accepting()):
            tail = self._guide.vocabulary.decode(self.ids[max(self.start, len(self.ids) - 32) :])
            self.finished = any(stop in tail for stop in self._guide.stop_texts)

    def _note(self, scores: torch.Tensor, allowed: torch.Tensor, token: int, *, forced: bool) -> None:
        def spell(one: int) -> str:
            return self._guide.vocabulary.decode_after(self.ids[: self.start], [one])

        favourite, share = int(scores.argmax()), float(scores.softmax(-1)[allowed].sum())
        overruled = None if allowed[favourite] else spell(favourite)
        self.steps.append(Step(text=spell(token), forced=forced, allowed=round(min(share, 1), 4), overruled=overruled))

    def _guessed(self) -> list[int]:
        """Arguments are mostly copied from the prompt, and a few more tokens cost a forward pass little."""
        if not self._matcher:
            return []
        matcher, guess = self._matcher.deep_copy(), list[int]()
        while len(guess) < MAX_GUESSED_TOKENS and not matcher.is_stopped():
            options = [*_continuations(self.ids + guess, self.start), *self._guide.value_endings]
            fitting = (one for one in options if one not in self._guide.stop_ids and matcher.validate_tokens([one]))
            if (token := next(fitting, None)) is None:
                break
            matcher.consume_token(token)
            guess += [token, *(forced := matcher.compute_ff_tokens())]
            matcher.consume_tokens(forced)
        return guess[: self._end - len(self.ids)]


def _continuations(ids: list[int], prompt_length: int) -> list[int]:
    """What followed the last tokens where they stood in the prompt, the longest and latest match first."""
    ends = [at for at in range(prompt_length - 2, LOOKED_UP_TOKENS, -1) if ids[at] == ids[-1]]
    ends.sort(
        key=lambda at: -next((n for n in range(1, LOOKED_UP_TOKENS) if ids[at - n] != ids[-1 - n]), LOOKED_UP_TOKENS)
    )
    return [ids[at + 1] for at in ends[:1]]
