"""Free generation under a format. Models answer well under wrong formats too, so it can veto but never prove."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from chatplate.chat.formats import REASONING_MARKER
from chatplate.chat.template import Message
from chatplate.report import Sample
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.sampling import perturbed
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import FREE_CHATS

TEMPERATURE = 0.7
SAMPLES = 5  # of each chat
MAX_NEW_TOKENS = 64
MAX_REASONING_TOKENS = 768


@dataclass(frozen=True)
class Generation:
    samples: list[Sample]
    other_stop_ids: frozenset[int]  # end-of-text tokens that it used in place of the format's stop
    veto: str | None
    clean: int = 0  # how many samples have no fault


def generate_under(model: LanguageModel, candidate: Candidate, *, may_sample: bool) -> Generation:
    """Small models loop under greedy decoding in any format. `may_sample` gives a well-attested one a second try."""
    chats = list(FREE_CHATS)
    if not all(model.can_read(_prompt(model, candidate, chat)[1]) for chat in chats):
        return Generation([], frozenset(), "its prompts do not fit the model")
    samples, endings = write_replies(model, candidate, chats, None)

    def faults() -> list[str | None]:
        stops = [candidate.stop.text, *(model.vocabulary.decode([token]) for token in model.eos_ids)]
        return [_fault(model.vocabulary, candidate, sample, stops) for sample in samples]

    if may_sample and _veto(faults(), chats):
        sample = partial(perturbed, temperature=TEMPERATURE, noise=torch.Generator().manual_seed(0))
        more_samples, more_endings = write_replies(model, candidate, FREE_CHATS * SAMPLES, sample)
        chats, samples, endings = chats + FREE_CHATS * SAMPLES, samples + more_samples, endings | more_endings
    found = faults()
    others = model.eos_ids & endings - {candidate.stop.token_id}
    return Generation(samples, others, _veto(found, chats), clean=found.count(None))


def _prompt(model: LanguageModel, candidate: Candidate, chat: list[Message]) -> tuple[str, list[int]]:
    text = model.vocabulary.render(candidate.template.source, chat)
    return text, model.vocabulary.encode(text)


def write_replies(
    model: LanguageModel,
    candidate: Candidate,
    chats: list[list[Message]],
    steer: Callable[[torch.Tensor], torch.Tensor] | None,
) -> tuple[list[Sample], set[int]]:
    """The replies, and their last tokens."""
    vocabulary, stop = model.vocabulary, candidate.stop
    stop_ids = model.eos_ids | {stop.token_id}
    texts, prompts = zip(*(_prompt(model, candidate, chat) for chat in chats), strict=True)

    def has_stopped(written: list[int]) -> bool:
        return written[-1] in stop_ids or (stop.token_id is None and stop.text in vocabulary.decode(written))

    def is_done(row: int, written: list[int]) -> bool:
        is_reasoning = REASONING_MARKER.search(vocabulary.control_text(prompts[row][-2:] + written[:2]))
        return has_stopped(written) or (len(written) >= MAX_NEW_TOKENS and not is_reasoning)

    replies = model.generate(prompts, is_done, MAX_REASONING_TOKENS, steer)
    samples = [
        Sample(prompt=text, reply=vocabulary.decode_after(prompt, reply), stopped=has_stopped(reply))
        for text, prompt, reply in zip(texts, prompts, replies, strict=True)
    ]
    return samples, {reply[-1] for reply in replies}


def _fault(vocabulary: Vocabulary, candidate: Candidate, sample: Sample, stops: list[str]) -> str | None:
    body = sample.reply
    for stop in stops:
        body = body.partition(stop)[0]
    user_header = candidate.user_header.strip()
    reply_header = candidate.shape.header.strip().rpartition("\n")[2].removeprefix(candidate.stop.text).strip()
    if len(user_header) > 2 and user_header in body:
        return "the model went on to speak for the user"
    controls = vocabulary.control_ids.intersection(vocabulary.encode(candidate.shape.header + user_header))
    for marker in (reply_header, *(vocabulary.decode([token]) for token in sorted(controls))):
        if len(marker) > 2 and marker in body and not REASONING_MARKER.search(marker):
            return f"the marker {marker!r} leaked into a reply"
    if not sample.stopped:
        return "the model did not stop"
    return None if body.strip() else "the model gave no answer"


def _veto(faults: list[str | None], chats: list[list[Message]]) -> str | None:
    """Weak models stumble in any format, so one good first turn and one good second turn are enough."""
    for turn, is_later in (("first", False), ("second", True)):
        group = [fault for fault, chat in zip(faults, chats, strict=True) if (len(chat) > 1) == is_later]
        if all(group):
            return f"{group[0]} in a {turn} turn"
    return None
