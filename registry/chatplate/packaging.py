"""How a checkpoint is packaged, as far as that changes the lines that load it."""

from pydantic import BaseModel


class Packaging(BaseModel, frozen=True):
    """The defaults describe a whole text model in transformers' layout."""

    adapter_base: str | None = None  # set for an adapter
    adapter_rank: int | None = None
    has_tokenizer: bool = True
    multimodal: bool = False
    gguf_file: str | None = None  # its name in the repository or folder
