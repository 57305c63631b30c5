"""Reads a checkpoint's config, and finds the class in transformers that runs it. None of its own code ever runs."""

import errno
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from chatplate.errors import ChatplateError, UnsupportedModelError, summarize
from chatplate.hub.checkpoint import Checkpoint
from chatplate_workers.runtime.gguf_files import location_of

MAX_LAYERS = 1000  # sizing a model builds each layer, so a config could otherwise stall us
NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
# By lower-case name: MPT's checkpoints say MPTForCausalLM for MptForCausalLM. dir() takes a third of a second.
KNOWN_CLASSES = {name.lower(): name for name in vars(transformers)["__all__"]}
_MACHINE_ERRORS = (errno.ENOMEM, errno.ENOSPC, errno.EIO, errno.EMFILE, errno.ENFILE, errno.EDQUOT, errno.ESTALE)
_CANNOT_ALLOCATE = re.compile(r"(can't|cannot) allocate memory|CUDA (error|driver)|CUBLAS_STATUS", re.IGNORECASE)


@dataclass(frozen=True)
class Architecture:
    checkpoint: Checkpoint
    config: PreTrainedConfig
    auto_class: Any

    @cached_property
    def skeleton(self) -> Any:
        """The network without its weights."""
        if getattr(self.config.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
            raise UnsupportedModelError(f"{self.checkpoint.name} is too large: it has over {MAX_LAYERS} layers.")
        with blaming(self.checkpoint, "config"), torch.device("meta"):
            return self.auto_class.from_config(deepcopy(self.config), trust_remote_code=False)


@contextmanager
def blaming(checkpoint: Checkpoint, part: str) -> Iterator[None]:
    """Turns any error of transformers into `unsupported`, or into `machine_fault` if this machine caused it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ChatplateError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = re.sub(r"/\S*/snapshots/\w*", "", summarize(error))  # where the cache lies is private
        if _is_machines_fault(error):
            message = f"This machine failed to load the {part} of {checkpoint.name}: {cause}. Fix that, and try again."
            raise ChatplateError(message, code="machine_fault") from error
        raise UnsupportedModelError(
            f"transformers cannot load the {part} of {checkpoint.name}: {cause}. "
            "Check that the files are whole, and saved as transformers writes them."
        ) from error


def _is_machines_fault(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, MemoryError | torch.AcceleratorError)
        or getattr(error, "errno", None) in _MACHINE_ERRORS
        or bool(_CANNOT_ALLOCATE.search(str(error)))
        or _is_machines_fault(error.__cause__)
    )


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    # A config can name attention kernels to download and run. None picks transformers' own.
    options: dict[str, Any] = {"attn_implementation": None, "experts_implementation": None, **NO_REMOTE_CODE}
    if checkpoint.gguf_file:
        auto_class, (folder, options["gguf_file"]) = transformers.AutoModelForCausalLM, location_of(checkpoint)
    else:
        auto_class, folder = _auto_class(checkpoint), checkpoint.fetch_tokenizer_and_config()
    with blaming(checkpoint, "config"):
        config = AutoConfig.from_pretrained(folder, **options)
    for part in (config, config.get_text_config()):  # training leaves these on, and decoding then fails or wastes
        for name in ("output_router_logits", "output_attentions", "output_hidden_states"):
            if getattr(part, name, False):
                setattr(part, name, False)
        part.return_dict = True
    return Architecture(checkpoint, config, auto_class)


def _auto_class(checkpoint: Checkpoint) -> Any:
    if "config.json" not in checkpoint.files or checkpoint.is_adapter:
        raise UnsupportedModelError(f"{checkpoint.name} holds no whole model. Use the checkpoint that it came from.")
    config = checkpoint.settings("config.json")
    model_type, architectures = str(config.get("model_type")), config.get("architectures")
    saved_as = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    built_in = KNOWN_CLASSES.get(saved_as.lower())
    # A class of its own may compute something else from the same weights.
    if config.get("auto_map") and (model_type not in transformers.CONFIG_MAPPING or (saved_as and not built_in)):
        raise needs_remote_code(checkpoint)
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"transformers {transformers.__version__} does not know the model type of {checkpoint.name} "
            f"({model_type}). Check config.json, or upgrade transformers."
        )
    # BERT and its kin have a causal class too, so the class that was saved decides.
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    for classes, auto_class in (
        (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM"),
        (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "AutoModelForImageTextToText"),
    ):
        name = classes.get(model_type)
        generates_text = built_in == name or built_in.endswith("ForCausalLM") if built_in else not is_encoder
        if name and generates_text and not config.get("is_encoder_decoder"):
            return getattr(transformers, auto_class)
    raise UnsupportedModelError(
        f"{checkpoint.name} is not a causal language model (it is a {saved_as or model_type}). "
        "Chatplate tests decoder-only language and vision-language models."
    )


def needs_remote_code(checkpoint: Checkpoint) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{checkpoint.name} needs remote code (trust_remote_code), and Chatplate never runs a checkpoint's "
        "code. Use a version in an architecture that transformers has built in."
    )
