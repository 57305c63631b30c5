"""Loads a checkpoint without running any of its code, or says why it cannot be run here."""

import re
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.modeling_utils import load_state_dict

from chatplate.errors import ForbiddenError, InvalidInputError, NotFoundError, UnsupportedModelError
from chatplate.hub.checkpoint import ADAPTER_CONFIG, TOKENIZER_CONFIG, Checkpoint
from chatplate.hub.lineage import open_related
from chatplate.hub.media import is_multimodal
from chatplate_workers.runtime import gguf_files, placement
from chatplate_workers.runtime.architectures import (
    KNOWN_CLASSES,
    NO_REMOTE_CODE,
    Architecture,
    blaming,
    needs_remote_code,
    read_architecture,
)
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.quantization import UNPACKED, quantization_method
from chatplate_workers.runtime.stored_weights import compute_in
from chatplate_workers.runtime.vocabulary import Vocabulary

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def load_model(checkpoint: Checkpoint) -> LanguageModel:
    """Loads a checkpoint on the GPUs when there are any, else on the CPU."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole = _whole_model(checkpoint)
    placement.require_room(whole.name, _listed_bytes(whole))
    architecture = read_architecture(whole)
    placement.require_room(whole.name, _least_bytes(architecture))
    vocabulary = _load_vocabulary(checkpoint if checkpoint.has_tokenizer else whole, is_multimodal(whole))
    network = _load_network(architecture, is_base=False)
    if checkpoint.is_adapter:
        network = _add_adapter(checkpoint, network, len(vocabulary.tokenizer))
    if not _stays_quantized(whole):
        compute_in(network, placement.compute_dtype(placement.main_device()))
    model = LanguageModel(network.eval(), vocabulary)
    if (ordinary := len(vocabulary.tokenizer) - len(vocabulary.tokenizer.added_tokens_decoder)) > model.size:
        raise UnsupportedModelError(
            f"The tokenizer of {checkpoint.name} has {ordinary:,} ordinary tokens, and its weights have embeddings for "
            f"{model.size:,}. Save the tokenizer that it was trained with."
        )
    return model


@torch.no_grad()
def load_base(checkpoint: Checkpoint, tuned: LanguageModel) -> LanguageModel:
    """Loads the base model of a fine-tune. It uses the fine-tune's token ids, and its weights stay in their files."""
    network = _load_network(read_architecture(checkpoint), is_base=True)
    size, width = network.get_input_embeddings().weight.shape
    if tuned.size > size and tuned.network.get_input_embeddings().weight.shape[1] == width:
        network.resize_token_embeddings(tuned.size, mean_resizing=False)
        for part in ("get_input_embeddings", "get_output_embeddings"):
            ours, theirs = (getattr(one, part)().weight for one in (network, tuned.network))
            ours[size:] = theirs[size : tuned.size]
    if not _stays_quantized(checkpoint):
        compute_in(network, tuned.dtype, stream_to=tuned.device)
    return LanguageModel(network.eval(), tuned.vocabulary)


def memory_needed(checkpoint: Checkpoint) -> int:
    """The fewest bytes in which the checkpoint runs."""
    whole = _whole_model(checkpoint)
    return (_listed_bytes(whole) or _least_bytes(read_architecture(whole))) + placement.WORKING_MEMORY_BYTES


def is_quantized(checkpoint: Checkpoint) -> bool:
    return not gguf_files.stored_dtype(checkpoint) if checkpoint.gguf_file else bool(checkpoint.quantization)


def _whole_model(checkpoint: Checkpoint) -> Checkpoint:
    """An adapter's base model, or else the checkpoint itself."""
    if not checkpoint.is_adapter or checkpoint.gguf_file:
        return checkpoint
    try:
        return open_related(checkpoint, str(checkpoint.settings(ADAPTER_CONFIG).get("base_model_name_or_path")))
    except (NotFoundError, ForbiddenError, InvalidInputError) as error:
        raise UnsupportedModelError(f"{checkpoint.name} is an adapter whose base model is missing. {error}") from error


def _stays_quantized(checkpoint: Checkpoint) -> bool:
    return quantization_method(checkpoint) not in (None, *UNPACKED)


def _listed_bytes(checkpoint: Checkpoint) -> int:
    """Estimates a GGUF model's size from the Hub's listing, since its config comes only with its weights."""
    return 2 * int(checkpoint.hub_gguf.get("total") or 0) if checkpoint.gguf_file else 0


def _least_bytes(architecture: Architecture) -> int:
    parameters: int = architecture.skeleton.num_parameters()
    if not _stays_quantized(architecture.checkpoint):
        return 2 * parameters
    settings = architecture.checkpoint.quantization
    return parameters if settings.get("load_in_8bit") or settings.get("bits") == 8 else parameters * 2 // 3


def _load_network(architecture: Architecture, *, is_base: bool) -> Any:
    checkpoint, config = architecture.checkpoint, architecture.config
    device, method = placement.main_device(), quantization_method(checkpoint)
    options: dict[str, Any] = {"weights_only": True, **NO_REMOTE_CODE}
    if checkpoint.gguf_file:
        folder, options["gguf_file"] = gguf_files.location_of(checkpoint)
    else:
        folder = checkpoint.fetch_tokenizer_and_config()
    dtype, parameters = _stored_dtype(checkpoint), architecture.skeleton.num_parameters()
    if _stays_quantized(checkpoint):
        dtype, size = placement.compute_dtype(device), _least_bytes(architecture) / parameters
    else:
        is_too_wide = dtype.itemsize * parameters > sum(placement.room_for_weights()[0])
        if not is_base and (is_too_wide or placement.compute_dtype(device) == torch.bfloat16):
            dtype = torch.bfloat16
        size = dtype.itemsize
    if method in UNPACKED:
        config.quantization_config = checkpoint.quantization | {"dequantize": True}
    if not is_base or _stays_quantized(checkpoint):
        options["device_map"] = placement.device_map(checkpoint.name, architecture.skeleton, size)
    if is_base or placement.compute_dtype(device) != dtype:
        options["experts_implementation"] = "eager"  # the others would convert every expert for each pass
    with blaming(checkpoint, "weights"):
        network, loading = architecture.auto_class.from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, **options
        )
    if missing := loading["missing_keys"]:
        raise UnsupportedModelError(
            f"The weights of {checkpoint.name} lack {len(missing)} tensors, such as {min(missing)}. "
            "Check that its config describes these weights."
        )
    for layer in network.modules() if method == "bitsandbytes" else ():
        # On a CPU with bfloat16 it would repack its weights at the first pass, into a form that has no backward pass.
        layer.support_avx512bf16_for_cpu = False
    if checkpoint.gguf_file:
        network.generation_config.eos_token_id = gguf_files.stop_ids(checkpoint)
    return network


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The dtype of the largest tensor. config.json is often wrong about it, and any other would need a copy."""
    if checkpoint.gguf_file:
        dtype: torch.dtype = getattr(torch, gguf_files.stored_dtype(checkpoint) or "float16")
        return dtype
    file = checkpoint.fetch_weights()[0]
    with blaming(checkpoint, "weights"):
        tensors = load_state_dict(file, map_location="meta", weights_only=True).values()
        largest = max((one for one in tensors if one.dtype in _FLOATS), key=torch.numel, default=None)
    return torch.bfloat16 if largest is None else largest.dtype


def _add_adapter(adapter: Checkpoint, network: Any, vocabulary_size: int) -> Any:
    """Attaches an adapter unmerged: rounding to the base model's 16 bits or fewer would erase a faint one."""
    from peft import PeftModel, load_peft_weights  # slow to import, and seldom needed

    folder = str(adapter.fetch_tokenizer_and_config())
    adapter.fetch_weights()
    with blaming(adapter, "adapter"):
        # An adapter that added tokens carries its own, longer, embedding matrix.
        weights = load_peft_weights(folder, device="cpu")
        rows = [len(weight) for name, weight in weights.items() if re.search(r"embed|wte|lm_head", name)]
        if (size := max(rows, default=0)) >= vocabulary_size:
            network.resize_token_embeddings(size, mean_resizing=False)
        adapted = PeftModel.from_pretrained(network, folder)
    if adapted.active_peft_config.is_prompt_learning:
        raise UnsupportedModelError(f"{adapter.name} is a learned prompt, which no chat template can write.")
    return adapted.get_base_model()


def _load_vocabulary(checkpoint: Checkpoint, has_processor: bool) -> Vocabulary:
    if checkpoint.gguf_file:
        folder, file = gguf_files.location_of(checkpoint)
        with blaming(checkpoint, "tokenizer"):
            return Vocabulary(gguf_files.load_tokenizer(folder / file))
    if not checkpoint.has_tokenizer:
        raise UnsupportedModelError(f"{checkpoint.name} has no tokenizer files. Save its tokenizer beside it.")
    folder = checkpoint.fetch_tokenizer_and_config()
    settings = checkpoint.settings(TOKENIZER_CONFIG)
    if (
        settings.get("auto_map")
        and str(settings.get("tokenizer_class")).lower().removesuffix("fast") not in KNOWN_CLASSES
    ):
        raise needs_remote_code(checkpoint)
    with blaming(checkpoint, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(folder, **NO_REMOTE_CODE)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise UnsupportedModelError(f"{checkpoint.name} has no fast tokenizer. Add a tokenizer.json to it.")
    return Vocabulary(tokenizer, has_processor=has_processor)
