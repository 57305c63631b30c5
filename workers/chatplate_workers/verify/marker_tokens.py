"""What the tokenizer and the embeddings say of a format's markers."""

import torch

from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.verify.candidates import Candidate

# Rows that training never told apart stay near zero, or near one another. A share of the usual row's length.
UNTRAINED_DISTANCE = 0.1


def describe_marker_tokens(model: LanguageModel, candidate: Candidate) -> str:
    vocabulary, shape = model.vocabulary, candidate.shape
    ids = dict.fromkeys(vocabulary.encode(shape.header + shape.between))
    controls = [token for token in ids if token in vocabulary.control_ids]
    if not controls:
        return "Its markers are ordinary text to this tokenizer."

    def listed(tokens: list[int]) -> str:
        return ", ".join(vocabulary.decode([token]) for token in tokens)

    untrained = [token for token in controls if _is_untrained(model, token)]
    state = f"The embeddings of {listed(untrained)} look untrained." if untrained else "Their embeddings are trained."
    return f"Single tokens among its markers: {listed(controls)}. {state}"


@torch.inference_mode()
def _is_untrained(model: LanguageModel, token: int) -> bool:
    embeddings = model.network.get_input_embeddings().weight
    others = [other for other in model.vocabulary.control_ids if other != token and other < len(embeddings)]
    rows = torch.cat([embeddings[others], torch.zeros_like(embeddings[:1])]).float()
    usual = embeddings[:: max(1, len(embeddings) // 1000)].float().norm(dim=1).median()
    return bool((rows - embeddings[token].float()).norm(dim=1).min() < UNTRAINED_DISTANCE * usual)
