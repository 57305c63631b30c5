"""Downloads that stay within a disk budget. It has a folder of its own, so it never deletes from the user's cache."""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_url, try_to_load_from_cache

from chatplate.chat.template import sha256_of
from chatplate.errors import InvalidInputError, UnavailableError, UnsupportedModelError
from chatplate.hub.client import streamed

KEPT_FREE_BYTES = 2**28  # the store may be on the same disk
SCRATCH_BYTES = 2**28


class BoundedCache:
    """One job's download cache. It makes room by deleting the commits that were used longest ago."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget = folder, budget
        self._in_use: set[Path] = set()
        self._lock = threading.Lock()

    def download(self, api: HfApi, repo_id: str, commit: str, file: str) -> Path:
        folder = self._folder / sha256_of(f"{repo_id}@{commit}")[:24]
        with self._lock:
            folder.mkdir(parents=True, exist_ok=True)
            folder.touch()
            self._in_use.add(folder)
        if isinstance(cached := try_to_load_from_cache(repo_id, file, folder, commit), str):
            return Path(cached)
        size = api.hf_hub_download(repo_id, file, revision=commit, cache_dir=folder, dry_run=True).file_size
        with self._lock:
            self._make_room(folder, size or 0, repo_id)
        return Path(api.hf_hub_download(repo_id, file, revision=commit, cache_dir=folder))

    @cached_property
    def _sizes(self) -> dict[Path, int]:
        """Each cached commit's size, oldest first. A download counts in full from when it starts."""
        folders = sorted(self._folder.iterdir(), key=lambda folder: folder.stat().st_mtime)
        for partial in self._folder.rglob("*.incomplete"):  # left by a job that was killed
            partial.unlink()
        return {
            folder: sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir()) for folder in folders
        }

    @cached_property
    def _room(self) -> int:
        return min(self._budget, sum(self._sizes.values()) + shutil.disk_usage(self._folder).free - KEPT_FREE_BYTES)

    def _make_room(self, folder: Path, size: int, repo_id: str) -> None:
        sizes = self._sizes
        needed = size + sum(sizes.get(one, 0) for one in self._in_use)
        if needed > self._budget:
            raise UnsupportedModelError(
                f"The files of {repo_id} do not fit in the {self._budget / 2**30:.3g} GiB that this worker may "
                "download. Raise CHATPLATE_DISK_BUDGET."
            )
        if needed > self._room:
            raise UnavailableError(f"The worker's disk is too full for {repo_id}. Free some space.")
        sizes[folder] = sizes.get(folder, 0) + size
        excess = sum(sizes.values()) - self._room
        for old in [one for one in sizes if one not in self._in_use]:
            if excess <= 0:
                break
            shutil.rmtree(old)
            excess -= sizes.pop(old)


class ScratchFiles:
    """Downloads small files that are read once, with one request each where a cached download takes three."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._left = folder, SCRATCH_BYTES

    def download(self, api: HfApi, repo_id: str, commit: str, file: str) -> Path:
        url = hf_hub_url(repo_id, file, revision=commit, endpoint=api.endpoint)
        if (path := self._folder / sha256_of(url)).exists():
            return path
        with streamed(url) as response, (partial := path.with_suffix(".part")).open("wb") as saved:
            for chunk in response.iter_bytes():
                self._left -= saved.write(chunk)
                if self._left < 0:
                    raise InvalidInputError(f"The small files of {repo_id} are over {SCRATCH_BYTES >> 20} MiB.")
        return partial.replace(path)


Downloads = BoundedCache | ScratchFiles


@contextmanager
def scratch_files() -> Iterator[ScratchFiles]:
    with tempfile.TemporaryDirectory(prefix="chatplate-") as folder:
        yield ScratchFiles(Path(folder))
