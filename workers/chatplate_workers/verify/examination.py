"""One examination of a checkpoint's weights, from loading them to the report. This is where torch comes in."""

from functools import partial
from typing import Any

import torch

from chatplate.chat.shape import LostTextError
from chatplate.errors import ForbiddenError, InvalidInputError, NotFoundError, UnsupportedModelError
from chatplate.hub.checkpoint import Checkpoint
from chatplate.report import BosRule, Verdict
from chatplate_workers.runtime.loading import is_quantized, load_base, load_model
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.placement import out_of_memory
from chatplate_workers.tooldec.examination import examine_tools
from chatplate_workers.verify import explanation
from chatplate_workers.verify.candidates import Candidate, gather, make_candidate
from chatplate_workers.verify.comparison import compare
from chatplate_workers.verify.delta import UnrelatedBaseError, WeightDelta
from chatplate_workers.verify.metadata import Metadata, Options, TemplateUnderTest
from chatplate_workers.verify.verdict import Conclusion, Verifier, WithTools


def examine(
    checkpoint: Checkpoint,
    subject: TemplateUnderTest | None,
    metadata: Metadata,
    options: Options,
    model: LanguageModel | None,
) -> dict[str, Any]:
    """Loads the weights and tests them. Returns the report's fields."""
    try:
        model = model or load_model(checkpoint)
        return {"device": str(model.device), **_examine(checkpoint, model, subject, metadata, options)}
    except torch.OutOfMemoryError as error:
        raise out_of_memory(checkpoint.name) from error


def _examine(
    checkpoint: Checkpoint,
    model: LanguageModel,
    subject: TemplateUnderTest | None,
    metadata: Metadata,
    options: Options,
) -> dict[str, Any]:
    try:
        tested = make_candidate(subject.template, subject.origin, model.vocabulary) if subject else None
    except LostTextError as error:
        reason = f"No model was trained on this template. {error}"
        return {"verdict": Verdict.MISMATCH, "confidence": 1, "reasons": [reason]}
    notes = list(explanation.lineage(metadata.parents))
    notes += [f"The file that was run is {checkpoint.gguf_file}."] if checkpoint.gguf_file else []
    delta = _compare_with_parent(checkpoint, model, metadata, options, notes)
    pool = gather(model.vocabulary, metadata, options.published)
    representative = None
    if tested:
        tested.claimed = True  # as a card's claim is, so that the fit covers both
        [representative] = pool.add([tested])
    options.progress(f"Scoring {len(list(pool))} formats", 0.3)
    verifier = Verifier(model, pool, delta if delta and delta.layers else None, options)
    try_tools = partial(_try_tools, checkpoint, model, metadata, options, is_tested=tested is not None)
    conclusion = verifier.verify(tested, representative) if tested and representative else verifier.infer(try_tools)
    tools = conclusion.tools
    if tested and conclusion.verdict != Verdict.NOT_CHAT:
        _, tools = try_tools(tested, is_verified=conclusion.verified is not None)
    # After a refusal of the tested template, the reader wants to know what to use in its place.
    instead = verifier.infer() if conclusion.verdict == Verdict.MISMATCH else None
    return {
        "verdict": conclusion.verdict,
        "confidence": round(conclusion.confidence, 4),
        "base_model": delta and metadata.parents[0].name,
        "reasons": [*explanation.reasons(verifier, conclusion, instead, representative), *notes],
        "candidates": explanation.ranking(verifier, conclusion.verified),
        "contest": compare(model, verifier, conclusion, tested, representative),
        "samples": conclusion.generation.samples if conclusion.generation else [],
        **_verified_fields(model, verifier, conclusion),
        **tools,
    }


def _try_tools(
    checkpoint: Checkpoint,
    model: LanguageModel,
    metadata: Metadata,
    options: Options,
    candidate: Candidate,
    *,
    is_tested: bool,
    is_verified: bool = True,
) -> WithTools:
    if not options.tool_trial:
        return candidate, {}
    options.progress("Trying tool calls", 0.9 if is_tested else 0.7)
    fields = examine_tools(
        model,
        candidate.template,
        candidate.origin,
        verified=is_verified,
        replaceable=not is_tested,
        parents=metadata.parent_templates,
        published=options.published,
        yanked=options.yanked,
        tools=options.tools,
        is_on_hub=bool(checkpoint.revision),
        cache=checkpoint.cache,
    )
    whole = fields.pop("template", None)
    return make_candidate(whole, fields.pop("template_origin"), model.vocabulary) if whole else candidate, fields


def _compare_with_parent(
    checkpoint: Checkpoint, model: LanguageModel, metadata: Metadata, options: Options, notes: list[str]
) -> WeightDelta | None:
    if len(metadata.parents) != 1 or (parent := metadata.parents[0]).checkpoint is None:
        return None
    # Quantizing moves weights much further than a fine-tune does. An adapter's change is known exactly.
    is_noisy = is_quantized(checkpoint) or parent.checkpoint.quantization
    if parent.checkpoint.gguf_file or (is_noisy and not (checkpoint.is_adapter and not options.base)):
        notes.append(f"Quantized weights cannot be compared, so those of {parent.name} were not read.")
        return None
    options.progress(f"Comparing with {parent.name}", 0.2)
    try:
        delta = WeightDelta(model, load_base(parent.checkpoint, model))
    except UnrelatedBaseError:
        problem = f"The weights do not descend from those of {parent.name}."
    except (UnsupportedModelError, NotFoundError, ForbiddenError, InvalidInputError) as error:  # no passing fault
        problem = f"The weights of {parent.name} could not be compared. {error}"
    else:
        notes += [] if delta.layers else [f"Its layers are those of {parent.name}."]
        return delta
    if options.base:
        raise InvalidInputError(f"{problem} Check --base.")
    notes.append(problem)
    return None


def _verified_fields(model: LanguageModel, verifier: Verifier, conclusion: Conclusion) -> dict[str, Any]:
    candidate, generation, vocabulary = conclusion.verified, conclusion.generation, model.vocabulary
    if not (candidate and generation):
        return {}
    others = model.eos_ids.intersection(reply[-1] for reply in generation.replies) - {candidate.stop.token_id}
    stops = {candidate.stop.text: candidate.stop.token_id} | {vocabulary.decode([one]): one for one in sorted(others)}
    bos = vocabulary.special_tokens.get("bos_token")
    return {
        "template": candidate.template,
        "template_origin": candidate.origin,
        "stop_tokens": list(stops),
        "stop_token_ids": list(stops.values()),
        "bos": BosRule(
            token=bos,
            written_by_template=bool(bos and candidate.shape.opening.startswith(bos)),
            added_by_tokenizer=vocabulary.adds_bos,
        ),
        "unconfigured_stop_tokens": [text for text, token in stops.items() if token not in model.configured_stop_ids],
        "undetermined": list(explanation.undetermined(verifier, conclusion, vocabulary)),
    }
