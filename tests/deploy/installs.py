"""Builds the package, and installs it apart from the checkout, with no network and in a second or so."""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]


def build(target, source, folder):
    """The path of a `wheel` or an `sdist`, in a new folder."""
    command = [sys.executable, "-m", "hatchling", "build", f"--target={target}", f"--directory={folder}"]
    subprocess.run(command, cwd=source, check=True)
    [built] = folder.iterdir()
    return built


def install(wheel, folder, extras=()):
    """A new environment's `bin`. It holds the wheel, links to what that declares, and nothing else."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", f"--python={folder}", "install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*pip, wheel], check=True, stdout=subprocess.DEVNULL)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    [chatplate] = Distribution.discover(path=[str(site)])
    for dependency in _dependencies(chatplate, extras, set()):
        # Not `.files`, which takes seconds for torch.
        for name in {line.split(",")[0].split("/")[0] for line in dependency.read_text("RECORD").splitlines()}:
            if name != "__pycache__" and not (site / name).exists():
                (site / name).symlink_to(dependency.locate_file(name))
    return folder / "bin"


def _dependencies(package, extras, seen):
    for requirement in map(Requirement, package.requires or ()):
        applies = not requirement.marker or any(requirement.marker.evaluate({"extra": one}) for one in ("", *extras))
        if applies and (key := (requirement.name, frozenset(requirement.extras))) not in seen:
            seen.add(key)
            yield (dependency := distribution(requirement.name))
            yield from _dependencies(dependency, requirement.extras, seen)
