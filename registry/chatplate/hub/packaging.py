"""Reads how a checkpoint is packaged from its files."""

from chatplate.hub.checkpoint import ADAPTER_CONFIG, Checkpoint
from chatplate.hub.media import is_multimodal
from chatplate.packaging import Packaging


def packaging_of(checkpoint: Checkpoint, gguf_file: str | None = None) -> Packaging:
    adapter = checkpoint.settings(ADAPTER_CONFIG) if checkpoint.is_adapter else {}
    base, pattern = adapter.get("base_model_name_or_path"), adapter.get("rank_pattern")
    ranks = [adapter.get("r"), *(pattern.values() if isinstance(pattern, dict) else [])]
    return Packaging(
        adapter_base=base if isinstance(base, str) else None,
        adapter_rank=max((rank for rank in ranks if isinstance(rank, int)), default=None),
        has_tokenizer=checkpoint.has_tokenizer,
        multimodal=is_multimodal(checkpoint) and not gguf_file,
        gguf_file=gguf_file,
    )
