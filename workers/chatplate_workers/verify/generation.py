"""Free generation under a format. Models answer well under wrong formats too, so it can refute but never prove."""

from collections.abc import Sequence
from dataclasses import dataclass

from chatplate.chat.formats import DELIMITER, REASONING_DELIMITER
from chatplate.report import Sample
from chatplate_workers.runtime.contexts import generate
from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import FREE_CHATS

MAX_NEW_TOKENS = 32
MAX_REASONING_TOKENS = 768
NO_ANSWER = "gives no answer"


@dataclass(frozen=True)
class Generation:
    samples: list[Sample]
    replies: list[list[int]]
    faults: list[str]  # one for each sample that has one

    @property
    def is_all_faulty(self) -> bool:
        """Whether every reply has a fault. Weak models stumble in any format, so one good reply is enough."""
        return len(self.faults) == len(self.samples) > 0


def generate_under(model: LanguageModel, candidate: Candidate) -> Generation:
    vocabulary, stop = model.vocabulary, candidate.stop
    stop_ids = model.eos_ids | {stop.token_id}
    texts = [vocabulary.render(candidate.template.source, chat) for chat in FREE_CHATS]
    prompts = [vocabulary.encode(text) for text in texts]
    if not all(map(model.can_read, prompts)):
        return Generation([], [], [])

    def has_stopped(written: list[int]) -> bool:
        return written[-1] in stop_ids or (stop.token_id is None and stop.text in vocabulary.decode(written))

    def is_done(row: int, written: list[int]) -> bool:
        is_reasoning = REASONING_DELIMITER.search(vocabulary.control_text(prompts[row][-2:] + written[:2]))
        return has_stopped(written) or (len(written) >= MAX_NEW_TOKENS and not is_reasoning)

    replies = generate(model, prompts, is_done, MAX_REASONING_TOKENS)
    samples = [
        Sample(
            prompt=text,
            reply=vocabulary.decode_after(prompt, reply),
            stopped=has_stopped(reply),
            template=candidate.name,
        )
        for text, prompt, reply in zip(texts, prompts, replies, strict=True)
    ]
    stops = [stop.text, *(vocabulary.decode([token]) for token in model.eos_ids)]
    faults = [
        _fault(candidate, chat[-1]["content"], sample.reply, stops)
        for chat, sample in zip(FREE_CHATS, samples, strict=True)
    ]
    return Generation(samples, replies, list(filter(None, faults)))


def _fault(candidate: Candidate, question: str, reply: str, stops: Sequence[str]) -> str | None:
    for stop in filter(None, stops):
        reply = reply.partition(stop)[0]
    if not reply.strip():
        return NO_ANSWER
    if reply.strip().startswith(question.partition("?")[0]):
        return "repeats the question"
    parts = candidate.delimiters
    delimiters = [parts.user.strip(), parts.header.strip(), *DELIMITER.findall(parts.header + parts.user)]
    leaked = (text for text in delimiters if len(text) > 2 and text in reply and not REASONING_DELIMITER.search(text))
    return next((f"writes {text!r} into its reply" for text in leaked), None)


def gives_same_replies(model: LanguageModel, candidate: Candidate, generation: Generation) -> bool:
    """Whether greedy decoding under this candidate would write the replies of `generation`, token for token."""
    vocabulary = model.vocabulary
    prompts = [vocabulary.encode(vocabulary.render(candidate.template.source, chat)) for chat in FREE_CHATS]
    queries = [
        Query(prompt + reply, range(len(prompt), len(prompt) + len(reply)))
        for prompt, reply in zip(prompts, generation.replies, strict=False)
    ]
    if not queries or not all(model.can_read(query.ids) for query in queries):
        return False
    return all(
        next(iter(top_tokens)) == query.ids[at]
        for query, prediction in zip(queries, model.predict(queries), strict=True)
        for at, top_tokens in prediction.top_tokens.items()
    )
