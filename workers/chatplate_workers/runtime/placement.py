"""Where a model runs, and whether it fits there. Known before any weights are downloaded."""

from typing import Any

import psutil
import torch

from chatplate.errors import ChatplateError, UnsupportedModelError
from chatplate.settings import load_settings
from chatplate_workers.runtime.stored_weights import has_bfloat16

WORKING_MEMORY_BYTES = 2**30


def main_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """The dtype to compute in. It is never float16, in which Gemma's and GLM's activations overflow."""
    return torch.bfloat16 if device.type == "cuda" and has_bfloat16(device) else torch.float32


def room_for_weights() -> tuple[list[int], int]:
    """The bytes that are free on each device, and those that there would be in all if nothing else ran."""
    if torch.cuda.is_available():
        memory = [torch.cuda.mem_get_info(index) for index in range(torch.cuda.device_count())]
    else:
        system = psutil.virtual_memory()
        limit = load_settings().memory_limit or system.total
        memory = [(min(system.available, limit - psutil.Process().memory_info().rss), min(system.total, limit))]
    free, total = ([max(0, size - WORKING_MEMORY_BYTES) for size in sizes] for sizes in zip(*memory, strict=True))
    return free, sum(total)


def require_room(name: str, weight_bytes: int) -> None:
    free, total = room_for_weights()
    needs = f"it needs {(weight_bytes + WORKING_MEMORY_BYTES) / 2**30:.1f} GiB"
    if weight_bytes > total:
        raise UnsupportedModelError(f"{name} is too large for this machine: {needs}. Use one with more memory.")
    if weight_bytes > sum(free):
        raise out_of_memory(name, f"{needs}, and other programs hold too much")


def out_of_memory(name: str, cause: str = "a device ran out of it") -> ChatplateError:
    return ChatplateError(f"There is not enough memory for {name}: {cause}. Free some.", code="out_of_memory")


def device_map(name: str, skeleton: Any, bytes_per_parameter: float) -> dict[str, int] | None:
    """A device map that is wholly on the GPUs. `"auto"` would leave a tenth of each unused, and offload the rest."""
    if not torch.cuda.is_available():
        return None
    free, _ = room_for_weights()
    if skeleton.num_parameters() * bytes_per_parameter <= max(free):
        return {"": free.index(max(free))}
    from accelerate import infer_auto_device_map

    room = {index: int(size / bytes_per_parameter) for index, size in enumerate(free)}
    blocks = list(skeleton._no_split_modules or [])
    devices: dict[str, Any] = infer_auto_device_map(skeleton, room, blocks, dtype=torch.int8)
    if not set(devices.values()) <= room.keys():
        raise out_of_memory(name, "its layers cannot be divided among the GPUs")
    return devices
