"""Free generation under a format. Models answer well under wrong formats too, so it can veto but never prove."""

from dataclasses import dataclass

from chatplate.report import Sample
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import FREE_CHATS
from chatplate_workers.verify.fits import REASONING_OPENER

MAX_NEW_TOKENS = 64
MAX_REASONING_TOKENS = 768


@dataclass(frozen=True)
class Generation:
    samples: list[Sample]
    other_stop_ids: frozenset[int]  # end-of-text tokens that it used in place of the format's stop
    veto: str | None
    clean: int = 0  # how many samples have no fault


def generate_under(model: LanguageModel, candidate: Candidate) -> Generation:
    vocabulary, stop = model.vocabulary, candidate.stop
    stop_ids = model.eos_ids | {stop.token_id}
    texts = [vocabulary.render(candidate.template.source, messages) for messages in FREE_CHATS]
    prompts = [vocabulary.encode(text) for text in texts]
    if not all(map(model.can_read, prompts)):
        return Generation([], frozenset(), "its prompts do not fit the model")

    def has_stopped(written: list[int]) -> bool:
        return written[-1] in stop_ids or (stop.token_id is None and stop.text in vocabulary.decode(written))

    def is_done(row: int, written: list[int]) -> bool:
        is_reasoning = REASONING_OPENER.search(vocabulary.control_text(prompts[row][-2:] + written[:2]))
        return has_stopped(written) or (len(written) >= MAX_NEW_TOKENS and not is_reasoning)

    replies = model.generate(prompts, is_done, MAX_REASONING_TOKENS)
    samples = [
        Sample(prompt=text, reply=vocabulary.decode_after(prompt, reply), stopped=has_stopped(reply))
        for text, prompt, reply in zip(texts, prompts, replies, strict=True)
    ]
    others = frozenset(reply[-1] for reply in replies if reply[-1] in model.eos_ids) - {stop.token_id}
    stops = [stop.text, *(vocabulary.decode([token]) for token in others)]
    faults = [_fault(vocabulary, candidate, sample, stops) for sample in samples]
    return Generation(samples, others, _veto(faults), clean=faults.count(None))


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
        if len(marker) > 2 and marker in body and not REASONING_OPENER.search(marker):
            return f"the marker {marker!r} leaked into a reply"
    if not sample.stopped:
        return "the model did not stop"
    return None if body.strip() else "the model gave no answer"


def _veto(faults: list[str | None]) -> str | None:
    """Weak models stumble in any format, so one good first turn and one good second turn are enough."""
    for turn, is_later in (("first", False), ("second", True)):
        group = [fault for fault, chat in zip(faults, FREE_CHATS, strict=True) if (len(chat) > 1) == is_later]
        if all(group):
            return f"{group[0]} in a {turn} turn"
    return None
