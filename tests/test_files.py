import errno
import os
from pathlib import Path

import pytest

from chatplate.errors import InvalidInputError
from chatplate.files import replace_files


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for path in (folder / "a", folder / "b", tmp_path / "outside"):
        path.write_text("old")
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_a_link_planted_where_a_draft_might_go_is_not_written_through(folder, tmp_path):
    (folder / ".a.new").symlink_to(tmp_path / "outside")
    replace_files({folder / "a": b"new", folder / "b": lambda file: file.write(b"streamed")})
    assert contents(folder) == {"a": "new", "b": "streamed", ".a.new": "old"}


def test_a_link_that_the_user_named_stays_a_link(folder, tmp_path):
    (folder / "link").symlink_to(tmp_path / "outside")
    replace_files({folder / "link": b"new"})
    assert ((folder / "link").is_symlink(), (tmp_path / "outside").read_text()) == (True, "new")


def test_a_checkpoints_link_is_followed_only_inside_its_folder(folder, tmp_path):
    (folder / "inner").symlink_to("a")
    (folder / "outer").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    replace_files({folder / "inner": b"new"}, within=folder)
    for name in ("outer", "up/outside", "up/new"):
        with pytest.raises(InvalidInputError, match="outside"):
            replace_files({folder / "b": b"new", folder / name: b"new"}, within=folder)
    assert (folder / "inner").is_symlink()
    assert [(folder / name).read_text() for name in ("a", "b", "outer")] == ["new", "old", "old"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.touch(0o444), "read-only"),
        (Path.mkdir, "neither a file"),
        (os.mkfifo, "neither a file"),
        (lambda path: path.symlink_to("nowhere"), "neither a file"),
        (lambda path: path.symlink_to(path.name), "neither a file"),
    ],
)
def test_what_must_not_be_replaced_is_refused(folder, spoil, cause):
    spoil(folder / "c")
    before = contents(folder)
    with pytest.raises(InvalidInputError, match=cause):
        replace_files({folder / "a": b"new", folder / "c": b"new"})
    assert contents(folder) == before


def test_the_mode_and_the_owner_stay(folder):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(folder / "a", *owner)
    (folder / "a").chmod(0o640)
    os.utime(folder / "a", (1, 1))
    replace_files({folder / "a": b"new"})
    after = (folder / "a").stat()
    assert (after.st_uid, after.st_gid, after.st_mode & 0o777, after.st_mtime > 1) == (*owner, 0o640, True)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failing", range(3))
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_everything_as_it_was(folder, monkeypatch, step, failing, error):
    real, calls = getattr(os, step), iter(range(99))

    def sometimes(*arguments):
        if next(calls) == failing:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, step, sometimes)
    with pytest.raises((InvalidInputError, KeyboardInterrupt)):
        replace_files({folder / name: b"new" for name in ("a", "more/c", "b")}, within=folder)
    assert contents(folder) == {"a": "old", "b": "old"}
