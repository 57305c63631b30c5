"""Dictation: a model that was trained on its markers will write them out, even ones that no catalogue has.

Several conversations are decoded in step, on their mean distribution. Markers are the same in all of them, so
they keep their probability, and it collapses where a message begins.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from chatplate.chat.formats import REASONING_MARKER, ChatFormat, split_turns
from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import PROBES

CONVERSATIONS = PROBES[:3]
MAX_MARKER_TOKENS = 32
MAX_MARKER_WORDS = 5
ROUNDS = 3
MAX_HEADERS = 3
AGREED = 0.55
DOUBTFUL_TOKENS = 4  # a wrong first guess at the format leaves the model unsure of how a marker starts


@dataclass(frozen=True)
class _Guess:
    user: str
    header: str
    closing: str = ""


def dictate(model: LanguageModel, seeds: Sequence[Candidate]) -> list[ChatFormat]:
    """Each round asks for one gap's markers in a chat that uses the latest guess at the other's."""
    eos = model.vocabulary.special_tokens.get("eos_token", "")
    guesses = [_Guess("", "\n"), *(_Guess(seed.user_header, seed.shape.header) for seed in seeds)]
    starts = [(guess, "") for guess in guesses] + [(guesses[0], eos), (guesses[0], eos + "\n")]
    found: dict[_Guess, None] = {}
    for _ in range(ROUNDS):
        exchanges = [
            [guess.user + q + guess.header + a + start for q, a, _ in CONVERSATIONS] for guess, start in starts
        ]
        betweens = [start + text for (_, start), text in zip(starts, _agree(model, exchanges), strict=True)]
        splits = list(dict.fromkeys(filter(None, (_split(model, text) for text in betweens))))
        # A model may only copy a role's word from the first turn. How that opens, it knows by heart.
        rests = _agree(model, [[user] * len(CONVERSATIONS) for _, user in splits])
        splits += [(closing, user + rest) for (closing, user), rest in zip(splits, rests, strict=True) if rest.strip()]
        headers = _agree(model, [[user + q for q, _, _ in CONVERSATIONS] for _, user in splits])
        guesses = [_Guess(user, header, closing) for (closing, user), header in zip(splits, headers, strict=True)]
        starts = [(guess, "") for guess in guesses if guess.header.strip() and guess not in found]
        found |= dict.fromkeys(guess for guess, _ in starts)
        if not starts:
            break
    # A header that one guess at the user's marker brought out may be right for another.
    headers = list(dict.fromkeys(guess.header for guess in found))[:MAX_HEADERS]
    crossed = dict.fromkeys(
        [*reversed(found), *(replace(guess, header=header) for guess in found for header in headers)]
    )
    return [_as_format(guess) for guess in crossed if _is_plausible(model, guess)]


def _agree(model: LanguageModel, groups: Sequence[Sequence[str]]) -> list[str]:
    """For each group of texts, the markers that the model writes after all of them."""
    vocabulary, width = model.vocabulary, len(CONVERSATIONS)
    prompts = [vocabulary.bos_prefix + vocabulary.encode(text) for group in groups for text in group]
    if not prompts or not all(map(model.can_read, prompts)):
        return [""] * len(groups)
    steps: list[torch.return_types.topk] = []

    def average(logits: torch.Tensor) -> torch.Tensor:
        mean = logits.softmax(-1).view(len(groups), width, -1).mean(1)
        steps.append(mean.topk(16))
        return mean.log().repeat_interleave(width, 0)

    def has_left_markers(row: int, written: list[int]) -> bool:
        return len(written) > DOUBTFUL_TOKENS and float(steps[-1].values[row // width, 0]) < AGREED

    texts = []
    for group, written in enumerate(model.generate(prompts, has_left_markers, MAX_MARKER_TOKENS, average)[::width]):
        count = _marker_length(model, written, [float(step.values[group, 0]) for step in steps])
        text = vocabulary.decode_after(prompts[group * width], written[:count])
        if count < len(steps) and text and not text[-1].isspace():
            favourites = zip(steps[count].indices[group].tolist(), steps[count].values[group].tolist(), strict=True)
            lean = sum(p if vocabulary.starts_with_space(token) else -p for token, p in favourites)
            text += " " if lean > 0 and written[count - 1] not in vocabulary.control_ids else ""
        texts.append(text)
    return texts


def _marker_length(model: LanguageModel, written: list[int], probabilities: list[float]) -> int:
    """Through the last agreed token that closes a marker. Words and stops after that belong to the message."""
    count, has_word = 0, False
    for index, token in enumerate(written):
        text = model.vocabulary.decode([token])
        is_control = token in model.vocabulary.control_ids
        if is_control and REASONING_MARKER.search(text):
            break
        if probabilities[index] < AGREED and has_word and count:
            break
        if probabilities[index] >= AGREED and (is_control or not re.search(r"[\w,.!?']$", text.rstrip() or " ")):
            count = index + 1 if has_word or is_control or text.strip() else count
        has_word |= not is_control and any(map(str.isalnum, text))
    return count


def _split(model: LanguageModel, between: str) -> tuple[str, str] | None:
    """Parts what closes a reply from what opens the next user turn."""
    ids, offsets = model.vocabulary.encode_with_offsets(between)
    ends = [end for token, (_, end) in zip(ids, offsets, strict=True) if token in model.vocabulary.control_ids]
    # With no control token, the closing marker is the first line, or the first of two tags.
    first = re.match(r"\s*(?:\S[^\n]*\n|<[^<>]+>(?=<))", between)
    end = ends[0] if ends else first.end() if first else 0
    user = between[end:].lstrip()
    return (between[: len(between) - len(user)], user) if end and user else None


def _is_plausible(model: LanguageModel, guess: _Guess) -> bool:
    """Markers are short; a base model dictates a web page's boilerplate. And the roles must not be swapped."""
    if any(len(text.split()) > MAX_MARKER_WORDS for text in (guess.user, guess.header, guess.closing)):
        return False
    user_closing, reply_header = split_turns(guess.header)
    if reply_header.strip() in guess.user or _skips_its_stop(guess):
        return False
    swapped = _Guess(reply_header, guess.closing + guess.user, user_closing)
    chats = [one.user + q + one.header + a + one.closing for one in (guess, swapped) for q, a, _ in PROBES]
    sequences = [model.vocabulary.bos_prefix + model.vocabulary.encode(chat) for chat in chats]
    if not all(map(model.can_read, sequences)):
        return False
    predictions = model.predict([Query(ids, range(1, len(ids))) for ids in sequences])
    scores = [sum(prediction.log_probs.values()) for prediction in predictions]
    return sum(scores[: len(PROBES)]) > sum(scores[len(PROBES) :])


def _skips_its_stop(guess: _Guess) -> bool:
    """A model that cannot write its stop goes on to the next marker, and says a header twice or ends with its start."""
    lines, closing = [line for line in guess.header.splitlines() if re.search(r"\w", line)], guess.closing.strip()
    return len(set(lines)) < len(lines) or bool(closing and re.search(rf"{re.escape(closing)}\w", guess.header))


def _as_format(guess: _Guess) -> ChatFormat:
    user_closing, header = split_turns(guess.header)
    return ChatFormat(
        name="dictated",
        system_rule="in_first_user_turn",  # it invents no marker
        user=(guess.user, user_closing),
        assistant=(header, guess.closing),
    )
