"""A worker slot: the name, download folder and GPUs that one worker locks on its machine."""

import fcntl
import itertools
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

from chatplate.errors import ConflictError, InvalidInputError, UnavailableError
from chatplate.settings import Settings

# In a process of its own, so that the worker itself holds neither torch nor any of a GPU's memory.
_LIST_GPUS = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
print(json.dumps([[str(card.uuid), card.name, card.total_memory] for card in cards]))
"""


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class Slot:
    name: str  # the same after a restart
    queue: str
    folder: Path
    gpus: Sequence[Gpu] = ()
    memory_bytes: int = 0  # that a model may take

    @property
    def device(self) -> str:
        return " + ".join(gpu.name for gpu in self.gpus) or "cpu"


def take_slot(settings: Settings, queue: str, gpus: Sequence[Gpu] = ()) -> Slot:
    folders = (settings.in_home("workers") / f"{queue}-{number}" for number in itertools.count())
    folder = next(folder for folder in folders if _try_lock(folder / "lock"))
    if not (folder / "id").exists():
        (folder / "id").write_text(secrets.token_hex(3))
    name = f"{queue}-{(folder / 'id').read_text()}@{socket.gethostname()}"
    memory = sum(gpu.memory_bytes for gpu in gpus) or settings.memory_limit or psutil.virtual_memory().total
    return Slot(name, queue, folder, gpus, int(memory) if queue == "gpu" else 0)


def list_gpus() -> list[Gpu]:
    if version("torch").endswith("+cpu"):  # which saves importing it
        return []
    listed = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True, check=False)
    if listed.returncode:
        cause = listed.stderr.strip().rpartition("\n")[2]
        raise UnavailableError(f"torch cannot list this machine's GPUs ({cause}). Check the driver and the install.")
    return [Gpu(index, *card) for index, card in enumerate(json.loads(listed.stdout.splitlines()[-1]))]


def take_gpus(present: Sequence[Gpu], wanted: Sequence[int]) -> list[Gpu]:
    """Locks the wanted GPUs, or else the first that is free. From then on, this process's children see no other."""
    if missing := set(wanted) - {gpu.index for gpu in present}:
        raise InvalidInputError(f"There is no GPU {min(missing)}: torch sees {len(present)}. Change or drop --gpu.")
    # By UUID, because each process can number them differently.
    free = (
        gpu
        for gpu in present
        if (gpu.index in wanted or not wanted) and _try_lock(Path(tempfile.gettempdir(), f"chatplate-{gpu.uuid}"))
    )
    count = len(set(wanted)) or min(len(present), 1)
    if len(taken := list(itertools.islice(free, count))) < count:
        raise ConflictError("Another worker has this GPU. Stop it, or set CUDA_VISIBLE_DEVICES= to use the CPU.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
        visible[gpu.index] if any(visible) else str(gpu.index) for gpu in taken
    )
    return taken


def _try_lock(path: Path) -> bool:
    """Takes a file lock, which the system releases when this process ends. False if another has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True
