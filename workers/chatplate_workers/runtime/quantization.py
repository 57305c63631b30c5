"""Which quantized checkpoints can be loaded here, and how."""

from importlib.util import find_spec

from chatplate.errors import UnsupportedModelError
from chatplate.hub.checkpoint import Checkpoint

# For each method, the extra that loads it and that extra's modules.
_EXTRAS = {
    "bitsandbytes": ("bitsandbytes", ["bitsandbytes"]),
    "compressed-tensors": ("compressed-tensors", ["compressed_tensors"]),
    "gptq": ("gptq", ["gptqmodel", "optimum"]),
    "awq": ("gptq", ["gptqmodel"]),
}
# transformers unpacks these while it loads them. Run packed, they need kernels from the Hub or a float32 copy.
UNPACKED = ("compressed-tensors", "fp8", "mxfp4")


def quantization_method(checkpoint: Checkpoint) -> str | None:
    """The quantization method, or None if there is none. It raises for one that cannot be loaded here."""
    if checkpoint.gguf_file or not (settings := checkpoint.quantization):
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method")).lower()[:40]
    if method not in _EXTRAS and method not in UNPACKED:
        raise UnsupportedModelError(f"{checkpoint.name} is quantized with {method}, which Chatplate cannot load.")
    extra, modules = _EXTRAS.get(method, ("", []))
    if not all(map(find_spec, modules)):
        raise UnsupportedModelError(
            f"{checkpoint.name} is quantized with {method}, which needs the `{extra}` extra. "
            f"Run `pip install '.[worker,{extra}]'` in Chatplate's folder."
        )
    return method
