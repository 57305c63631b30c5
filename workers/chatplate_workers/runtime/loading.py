"""Loads a checkpoint without running any of its code, or says why it cannot be run here."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.models.auto import modeling_auto

from chatplate.errors import (
    ChatplateError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    UnsupportedModelError,
    summarize,
)
from chatplate.hub.checkpoint import ADAPTER_CONFIG, TOKENIZER_CONFIG, Checkpoint
from chatplate.hub.lineage import open_related
from chatplate.settings import load_settings
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.vocabulary import Vocabulary

MAX_LAYERS = 1000  # sizing a model builds each layer, so a config could otherwise stall us
WORKING_MEMORY_BYTES = 2**30
_NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_KNOWN_CLASSES = frozenset(vars(transformers)["__all__"])  # dir() takes a third of a second


def load_model(checkpoint: Checkpoint) -> LanguageModel:
    """On the GPUs when there are any, else on the CPU."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole = adapted_model(checkpoint) if checkpoint.is_adapter else checkpoint
    config = _load_config(whole)
    vocabulary = _load_vocabulary(checkpoint if checkpoint.has_tokenizer else whole)
    network = _load_network(whole, config)
    if checkpoint.is_adapter:
        network = _merge_adapter(checkpoint, network, len(vocabulary.tokenizer))
    return LanguageModel(network.eval(), vocabulary)


def load_base(checkpoint: Checkpoint, vocabulary: Vocabulary) -> LanguageModel:
    """A model to compare with, which reads the fine-tune's token ids."""
    config = _load_config(checkpoint)
    return LanguageModel(_load_network(checkpoint, config).eval(), vocabulary)


def _load_network(checkpoint: Checkpoint, config: PreTrainedConfig) -> Any:
    dtype = _choose_dtype(checkpoint, config, on_gpu=torch.cuda.is_available())
    return _load_weights(checkpoint, config, dtype, "auto" if torch.cuda.is_available() else None)


def adapted_model(adapter: Checkpoint) -> Checkpoint:
    name = adapter.settings(ADAPTER_CONFIG).get("base_model_name_or_path")
    try:
        return open_related(adapter, str(name))
    except (NotFoundError, ForbiddenError, InvalidInputError) as error:
        raise UnsupportedModelError(f"{adapter.name} is an adapter whose base model is missing. {error}") from error


def _load_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    _check_architecture(checkpoint)
    folder = checkpoint.fetch_tokenizer_and_config()
    with _blaming(checkpoint, "config"):
        # A config can name attention kernels to download and run. None picks transformers' own.
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            folder, attn_implementation=None, experts_implementation=None, **_NO_REMOTE_CODE
        )
    return config


def _load_weights(checkpoint: Checkpoint, config: PreTrainedConfig, dtype: object, device_map: str | None) -> Any:
    checkpoint.fetch_weights()
    with _blaming(checkpoint, "weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.fetch_tokenizer_and_config(),
            config=config,
            dtype=dtype,
            device_map=device_map,
            weights_only=True,
            output_loading_info=True,
            **_NO_REMOTE_CODE,
        )
    network, loading = loaded
    if missing := loading["missing_keys"]:
        raise UnsupportedModelError(
            f"The weights of {checkpoint.name} lack {len(missing)} tensors, such as {min(missing)}. "
            "Check that config.json describes these weights."
        )
    return network


def _merge_adapter(adapter: Checkpoint, network: Any, vocabulary_size: int) -> Any:
    from peft import PeftModel, load_peft_weights  # slow to import, and seldom needed

    folder = str(adapter.fetch_tokenizer_and_config())
    adapter.fetch_weights()
    with _blaming(adapter, "adapter"):
        # An adapter that added tokens carries its own, longer, embedding matrix.
        weights = load_peft_weights(folder, device="cpu")
        rows = [len(weight) for name, weight in weights.items() if re.search(r"embed|wte|lm_head", name)]
        if (size := max(rows, default=0)) >= vocabulary_size:
            network.resize_token_embeddings(size, mean_resizing=False)
        return PeftModel.from_pretrained(network, folder).merge_and_unload()


@contextmanager
def _blaming(checkpoint: Checkpoint, part: str) -> Iterator[None]:
    """A damaged file can make transformers raise anything at all."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ChatplateError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = re.sub(r"/\S*/snapshots/\w*", "", summarize(error))  # where the cache lies is private
        raise UnsupportedModelError(
            f"transformers cannot load the {part} of {checkpoint.name}: {cause}. "
            "Check that the files are whole, and saved as transformers writes them."
        ) from error


def _check_architecture(checkpoint: Checkpoint) -> None:
    if "config.json" not in checkpoint.files or checkpoint.is_adapter:
        holds = "GGUF files" if checkpoint.has_gguf else "no whole model"
        raise UnsupportedModelError(f"{checkpoint.name} holds {holds}. Use the checkpoint that it came from.")
    config = checkpoint.settings("config.json")
    model_type = str(config.get("model_type"))
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    known_type = model_type in transformers.CONFIG_MAPPING
    known_class = architecture in _KNOWN_CLASSES
    if config.get("auto_map") and not (known_type and known_class):
        raise _needs_remote_code(checkpoint)
    if not known_type:
        raise UnsupportedModelError(
            f"transformers {transformers.__version__} does not know the model type of {checkpoint.name} "
            f"({model_type}). Check config.json, or upgrade transformers."
        )
    causal_class = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    # BERT and its kin have a causal class too, so the class that was saved decides.
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    saved_as_causal = architecture == causal_class if known_class else not is_encoder
    if not causal_class or not saved_as_causal or config.get("is_encoder_decoder"):
        raise UnsupportedModelError(
            f"{checkpoint.name} is not a causal language model (it is a {architecture or model_type}). "
            "Chatplate tests models that load with AutoModelForCausalLM."
        )
    if config.get("quantization_config"):
        raise UnsupportedModelError(f"{checkpoint.name} is quantized. Use the checkpoint that it came from.")


def _needs_remote_code(checkpoint: Checkpoint) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{checkpoint.name} needs remote code (trust_remote_code), and Chatplate never runs a checkpoint's "
        "code. Use a version in an architecture that transformers has built in."
    )


def _load_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    if not checkpoint.has_tokenizer:
        raise UnsupportedModelError(f"{checkpoint.name} has no tokenizer files. Save its tokenizer beside it.")
    folder = checkpoint.fetch_tokenizer_and_config()
    settings = checkpoint.settings(TOKENIZER_CONFIG)
    if settings.get("auto_map") and settings.get("tokenizer_class") not in _KNOWN_CLASSES:
        raise _needs_remote_code(checkpoint)
    with _blaming(checkpoint, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(folder, **_NO_REMOTE_CODE)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
        raise UnsupportedModelError(f"{checkpoint.name} has no fast tokenizer. Add a tokenizer.json to it.")
    return Vocabulary(tokenizer)


def memory_needed(checkpoint: Checkpoint) -> int:
    """In half precision, which is the least that it runs in."""
    whole = adapted_model(checkpoint) if checkpoint.is_adapter else checkpoint
    return _count_parameters(whole, _load_config(whole)) * torch.bfloat16.itemsize + WORKING_MEMORY_BYTES


def _count_parameters(checkpoint: Checkpoint, config: PreTrainedConfig) -> int:
    if getattr(config.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
        raise UnsupportedModelError(f"{checkpoint.name} is too large: it has over {MAX_LAYERS} layers.")
    with _blaming(checkpoint, "config"), torch.device("meta"):
        return int(AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters())


def _choose_dtype(checkpoint: Checkpoint, config: PreTrainedConfig, *, on_gpu: bool) -> torch.dtype:
    """The best precision that fits in memory. Known before any weights are downloaded."""
    parameters = _count_parameters(checkpoint, config)
    if on_gpu:
        free = sum(torch.cuda.mem_get_info(device)[0] for device in range(torch.cuda.device_count()))
        dtypes = [torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16]
    else:
        free, dtypes = psutil.virtual_memory().available, [torch.float32, torch.bfloat16]
        if limit := load_settings().memory_limit:
            free = min(free, limit - psutil.Process().memory_info().rss)
    for dtype in dtypes:
        if (needed := parameters * dtype.itemsize + WORKING_MEMORY_BYTES) <= free:
            return dtype
    raise UnsupportedModelError(
        f"{checkpoint.name} is too large for this machine: it needs {needed / 2**30:.1f} GiB and "
        f"{max(free, 0) / 2**30:.1f} GiB are free. Use a machine with more memory."
    )
