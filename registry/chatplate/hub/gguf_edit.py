"""The edit that gives a GGUF file a template and its stops. It is written to a copy."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from chatplate.errors import InvalidInputError
from chatplate.files import replace_files
from chatplate.hub import gguf
from chatplate.hub.edit import text_diff

# llama.cpp ends generation at each of these. EOS stays as it is, because templates write it as eos_token.
_EOS, _EOT, _EOM = (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))


@dataclass(frozen=True)
class GgufEdit:
    path: Path
    changes: dict[str, gguf.Value]
    diff: str
    stop_ids: list[int]  # where generation ends afterwards

    def write(self, output: Path) -> Path:
        """Writes the edited copy. `output` may be the original, but no other file that exists."""
        if os.path.exists(output) and not output.samefile(self.path):
            raise InvalidInputError(f"{output} exists already. Remove it, or give --output another name.")
        replace_files({output: partial(gguf.write_copy, self.path, self.changes)})
        return output


def gguf_edit(path: Path, templates: Mapping[str, str], stop_ids: Sequence[int] = ()) -> GgufEdit:
    """Sets these templates, by name, and as many of these stops as the format has keys for."""
    metadata = gguf.read_metadata(path)
    if metadata.get("split.no"):
        raise InvalidInputError(f"{path} is a later part of a split model. Give the first, which has the template.")
    values: dict[str, gguf.Value] = {
        gguf.TEMPLATE_KEY + ("" if name == "default" else f".{name}"): source for name, source in templates.items()
    }
    old_names = gguf.templates_in(metadata).keys()
    if templates.keys() - old_names - {"default"}:
        values["tokenizer.chat_templates"] = sorted({*templates, *old_names} - {"default"})
    values |= _stop_keys(metadata, stop_ids)
    changes = {key: value for key, value in values.items() if metadata.get(key) != value}
    diff = "".join(
        text_diff(f"{path.name}:{key}", f"{metadata[key]}\n" if key in metadata else None, f"{value}\n")
        for key, value in changes.items()
    )
    after: dict[str, Any] = metadata | changes
    return GgufEdit(path, changes, diff, [after[key] for key in (_EOS, _EOT, _EOM) if key in after])


def _stop_keys(metadata: dict[str, Any], stop_ids: Sequence[int]) -> dict[str, int]:
    present = [metadata.get(key) for key in (_EOS, _EOT, _EOM)]
    missing = [token for token in dict.fromkeys(stop_ids) if token not in present]
    # An unused key first, and then one that holds a stop of the old template's.
    keys = sorted((key for key in (_EOT, _EOM) if metadata.get(key) not in stop_ids), key=metadata.__contains__)
    return dict(zip(keys, missing, strict=False))
