"""What transformers' GGUF loader leaves to us: which files it can run, and their stop tokens."""

from pathlib import Path

from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.modeling_gguf_pytorch_utils import GGUF_SUPPORTED_ARCHITECTURES

from chatplate.errors import UnsupportedModelError
from chatplate.hub.checkpoint import Checkpoint

_ALL_FLOAT32, _MOSTLY_FLOAT16, _MOSTLY_BFLOAT16 = 0, 1, 32  # values of general.file_type
_NO_CAUSAL_MODELS = ("general", "tokenizer", "t5", "umt5")


def location_of(checkpoint: Checkpoint) -> tuple[Path, str]:
    """The GGUF file's folder and name. It raises if transformers cannot run it."""
    file, metadata = str(checkpoint.gguf_file), checkpoint.gguf_metadata
    if metadata.get("split.count", 1) not in (0, 1):
        raise UnsupportedModelError(f"{file} is one part of a split GGUF file. Join them: llama-gguf-split --merge.")
    if metadata.get("general.type") == "adapter":
        raise UnsupportedModelError(f"{file} is an adapter. Merge it into its base model: llama-export-lora.")
    architecture = str(metadata.get("general.architecture"))[:40]
    known = {*GGUF_CONFIG_ARCHS, *GGUF_SUPPORTED_ARCHITECTURES}.difference(_NO_CAUSAL_MODELS)
    if architecture.replace("-", "") not in {name.replace("_", "") for name in known}:
        raise UnsupportedModelError(f"transformers cannot read GGUF files of the {architecture} architecture.")
    path = checkpoint.path(file)
    return path.parent, path.name


def load_tokenizer(path: Path) -> PreTrainedTokenizerFast:
    """Loads the GGUF file's own tokenizer. AutoTokenizer is slower, and would prefer a tokenizer.json beside it."""
    architecture, vocabulary, settings = get_gguf_tokenizer(str(path))
    return PreTrainedTokenizerFast(tokenizer_object=convert_gguf_tokenizer(architecture, vocabulary)[0], **settings)


def stored_dtype(checkpoint: Checkpoint) -> str | None:
    """The dtype of the file's weights, or None if they are quantized."""
    dtypes = {_ALL_FLOAT32: "float32", _MOSTLY_FLOAT16: "float16", _MOSTLY_BFLOAT16: "bfloat16"}
    return next(
        (name for kind, name in dtypes.items() if checkpoint.gguf_metadata.get("general.file_type") == kind), None
    )


def stop_ids(checkpoint: Checkpoint) -> list[int]:
    ids = (checkpoint.gguf_metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return [token for token in ids if isinstance(token, int)]
