"""A conversation as token ids, with each token's part in it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, Self

from chatplate.chat.shape import Shape
from chatplate_workers.runtime.stops import Stop
from chatplate_workers.runtime.vocabulary import Vocabulary

Part = Literal["bos", "preamble", "user", "question", "header", "reply", "closing"]
Role = Literal["user", "assistant"]
ROLES: tuple[Role, ...] = ("user", "assistant")


@dataclass(frozen=True)
class Delimiters:
    bos: str
    preamble: str
    first_user: str  # the same as `user`, unless the template opens its first turn otherwise
    user: str
    header: str  # from the end of a question to the reply
    closing: str  # from the end of a reply to the next user turn
    stop_reach: int  # how many characters after a reply its stop ends

    @property
    def prompt(self) -> tuple[str, str, str]:
        return self.preamble, self.first_user, self.header

    def opening(self, role: Role) -> str:
        """What stands before a role's first message."""
        return self.first_user if role == "user" else self.header

    @property
    def starts_with_word(self) -> bool:
        """Whether the user's word is a text's first token. Nothing predicts that, so another word could stand there."""
        return (self.bos + self.preamble).strip() == "" and self.first_user[:1].isalpha()

    @property
    def has_separator(self) -> bool:
        """Whether blank space stands between a reply's stop and the next turn."""
        return self.closing != self.closing.rstrip() != ""

    @classmethod
    def of(cls, shape: Shape, stop: Stop, vocabulary: Vocabulary) -> Self:
        closing = shape.closing.strip() and shape.closing.rstrip()
        end = len(closing) if shape.between.startswith(closing) else stop.reach
        user = shape.between[end:].lstrip()
        bos = vocabulary.special_tokens.get("bos_token", "")
        bos = bos if shape.opening.startswith(bos) and not user.startswith(bos) else ""
        opening = shape.opening.removeprefix(bos)
        preamble = opening.removesuffix(user) if opening.endswith(user) and len(opening.split()) > 1 else ""
        preamble = preamble if preamble.strip() else ""
        first_user = opening.removeprefix(preamble)
        # A model with special tokens for a system turn takes any text there, so that text is no part of its format.
        if len(preamble.split()) > 2 and vocabulary.encode(preamble)[0] in vocabulary.control_ids:
            preamble = ""
        return cls(bos, preamble, first_user, user, shape.header, shape.between.removesuffix(user), stop.reach)


@dataclass(frozen=True)
class Layout:
    ids: list[int]
    parts: list[Part]
    turns: list[int]  # the exchange that each token belongs to, counted from 0
    stops: list[range]  # for each reply, the tokens from its end through its stop
    questions: Sequence[str]

    def positions(self, *parts: Part, turn: int | None = None) -> list[int]:
        """The positions of these parts' tokens, but never 0, which nothing predicts and attention treats apart."""
        return [at for at in range(1, len(self.ids)) if self.parts[at] in parts and turn in (None, self.turns[at])]


def lay_out(vocabulary: Vocabulary, delimiters: Delimiters, texts: Sequence[str]) -> Layout:
    """Tokenizes questions and replies in turn, up to the last reply's stop or the prompt for a last question."""
    pieces: list[tuple[Part, int, str]] = [("bos", 0, delimiters.bos), ("preamble", 0, delimiters.preamble)]
    for turn, question in enumerate(texts[::2]):
        pieces += [("user", turn, delimiters.user if turn else delimiters.first_user), ("question", turn, question)]
        if 2 * turn + 1 == len(texts):  # a closing space belongs to the reply's first token
            pieces.append(("header", turn, delimiters.header.rstrip(" ")))
            break
        through_stop = (delimiters.closing + delimiters.user)[: delimiters.stop_reach]
        closing = through_stop if 2 * turn + 2 == len(texts) else delimiters.closing
        pieces += [
            ("header", turn, delimiters.header),
            ("reply", turn, texts[2 * turn + 1]),
            ("closing", turn, closing),
        ]
    ids, offsets = vocabulary.encode_with_offsets("".join(text for _, _, text in pieces))
    edges, ends = list(accumulate(len(text) for _, _, text in pieces)), [end for _, end in offsets]
    # A token belongs where it ends: " The" is the message's, and ".\n\n" is the delimiter's.
    owners = [pieces[bisect_left(edges, max(end, 1))] for end in ends]
    stops = [
        range(bisect_right(ends, edge), min(bisect_left(ends, edge + delimiters.stop_reach) + 1, len(ids)))
        for (part, _, _), edge in zip(pieces, edges, strict=True)
        if part == "reply"
    ]
    return Layout(ids, [part for part, _, _ in owners], [turn for _, turn, _ in owners], stops, texts[::2])
