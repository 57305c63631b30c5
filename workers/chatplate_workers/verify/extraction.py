"""Extraction: a model whose loss covered its delimiters will write them out, even ones that no catalogue has.

Several conversations are decoded in step, on their mean distribution. Delimiters are the same in all of them, so they
keep their probability, and it collapses where a message begins. This only proposes candidates.
"""

import re
from collections.abc import Sequence

import torch

from chatplate.chat.formats import REASONING_DELIMITER, ChatFormat, split_turns
from chatplate_workers.runtime.contexts import generate
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.verify.conversations import EXCHANGES
from chatplate_workers.verify.edits import reword

ROUNDS, GUESSES = 3, 3
MAX_TOKENS = 32
LOOP_TOKENS = 8  # a model that writes only two tokens for this long is repeating itself
MAX_WORDS = 5  # of a delimiter. A base model writes a web page's boilerplate
AGREED = 0.3  # the mean probability below which a message has begun


def extract(model: LanguageModel, user: str, starts: Sequence[str]) -> list[ChatFormat]:
    """Extracts formats from the model's output, in rounds.

    `user` is a first guess at the user's header, and `starts` are guesses at its first token, which nothing predicts.
    """
    eos = model.vocabulary.special_tokens.get("eos_token", "{eos}")
    found: dict[tuple[str, str, str], None] = {}
    written = [text for start, text in _completed(model, starts).items() if text and start[:1].strip()]
    users, tried = list(dict.fromkeys([user, "", *written])), set[str]()
    for _ in range(ROUNDS):
        tried.update(users)
        # A header's first token can be unlikely, since the user might have gone on.
        headers = _continue(model, [[user + question for question, _ in EXCHANGES] for user in users], at_least=1)
        # After training on single turns, no user's header follows a reply. It often starts as the assistant's does.
        marks = {header: re.split(r"[^\W\d]", split_turns(header)[1])[0].rstrip(" ") for header in headers}
        from_mark = _completed(model, list(dict.fromkeys(marks.values())))
        # A model that was taught only to end its turn writes EOS after any text. That is no header.
        pairs = [pair for pair in zip(users, headers, strict=True) if re.search(r"\w", pair[1].replace(eos, ""))]
        betweens = _continue(model, [[user + q + header + a for q, a in EXCHANGES] for user, header in pairs])
        for (user, header), between in zip(pairs, betweens, strict=True):
            question_end, reply_header = split_turns(header)
            # A verbose model goes on after so short a reply. A special token that ends a question ends a reply too.
            has_end = model.vocabulary.control_text(model.vocabulary.encode(question_end))
            closing, next_user = _split(model, between or (question_end if has_end else ""))
            others = [user, from_mark[marks[header]], reword(reply_header, "User")]
            for guess in [next_user] if next_user else others:
                if guess.strip() and guess.strip() not in header:
                    found[guess, header.replace(eos, "{eos}"), closing.replace(eos, "{eos}")] = None
        # With no header before it, a question may be taken for a reply, so that the roles come out swapped.
        guesses = [one for user, header, _ in found for one in (user, split_turns(header)[1])]
        # After the wrong user's header, the model may write no more of the reply's than its opening mark.
        guesses += [text for mark, text in from_mark.items() if mark and text]
        users = [user for user in dict.fromkeys(guesses) if user not in tried][:GUESSES]
    return [
        ChatFormat(
            name="",
            system_rule="in_first_user_turn",  # it invents no delimiter
            user=(user, split_turns(header)[0]),
            assistant=(split_turns(header)[1], closing),
        )
        for user, header, closing in found
        if all(len(text.split()) <= MAX_WORDS for text in (user, header, closing))
    ]


def _completed(model: LanguageModel, starts: Sequence[str]) -> dict[str, str]:
    """The header that the model makes of each start of a text, or "" for none."""
    rests = _continue(model, [[start] for start in starts])
    return {start: rest and start + rest for start, rest in zip(starts, rests, strict=True)}


def _continue(model: LanguageModel, groups: Sequence[Sequence[str]], at_least: int = 0) -> list[str]:
    """For each group of texts, the delimiters that the model writes after all of them. Groups are of one size."""
    vocabulary = model.vocabulary
    encoded = (vocabulary.tokenizer.encode(text) for group in groups for text in group)
    prompts = [ids or vocabulary.encode("\n") for ids in encoded]
    if not prompts or not all(map(model.can_read, prompts)):
        return [""] * len(groups)
    width, steps = len(groups[0]), list[torch.return_types.topk]()

    def average(logits: torch.Tensor) -> torch.Tensor:
        mean = logits.softmax(-1).view(len(groups), width, -1).mean(1)
        steps.append(mean.topk(16))
        return mean.log().repeat_interleave(width, 0)

    def has_left_delimiters(row: int, written: list[int]) -> bool:
        is_reasoning = REASONING_DELIMITER.search(vocabulary.control_text(written))
        is_unsure = len(written) > at_least and float(steps[-1].values[row // width, 0]) < AGREED
        return bool(is_reasoning) or is_unsure or _is_loop(written)

    texts = []
    for group, whole in enumerate(generate(model, prompts, has_left_delimiters, MAX_TOKENS, average)[::width]):
        written = whole[: 3 - LOOP_TOKENS] if _is_loop(whole) else whole  # a loop's first round may be a delimiter
        # Words after the last punctuation are the message's.
        closes = [not re.search(r"\w$|^\s*[,.!?']$", vocabulary.decode([token])) for token in written[:-1]]
        count = max((index + 1 for index, is_closing in enumerate(closes) if is_closing), default=0)
        text = vocabulary.decode_after(prompts[group * width], written[:count])
        top_tokens = zip(steps[count].indices[group].tolist(), steps[count].values[group].tolist(), strict=True)
        wants_space = sum(p if vocabulary.starts_with_space(token) else -p for token, p in top_tokens) > 0
        is_open = bool(text) and not text[-1].isspace() and written[count - 1] not in vocabulary.control_ids
        texts.append(text + " " * (wants_space and is_open))
    return texts


def _is_loop(written: Sequence[int]) -> bool:
    return len(written) >= LOOP_TOKENS and len(set(written[-LOOP_TOKENS:])) <= 2


def _split(model: LanguageModel, between: str) -> tuple[str, str]:
    """Splits what closes a reply from what opens the next user turn."""
    ids, offsets = model.vocabulary.encode_with_offsets(between)
    ends = [end for token, (_, end) in zip(ids, offsets, strict=True) if token in model.vocabulary.control_ids]
    user = between[ends[0] if ends else len(split_turns(between)[0]) :].lstrip()
    return between.removesuffix(user) or "{eos}", user
