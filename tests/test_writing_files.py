"""Whatever writes a file replaces it in one step, and touches no other."""

import errno
import os

import pytest

import mcjax as mc
from tests.workloads import train


def write(path):
    if path.suffix == ".npz":
        mc.save(train(), path)
    else:
        mc.write_episodes(mc.Episodes.from_lists([[(0, 1, 2.0, 0.5)]]), path)


def is_whole(path):
    if path.suffix == ".npz":
        return mc.load(path).num_episodes == 3000
    return mc.read_episodes(path)[0].rewards == [2]


@pytest.fixture(params=["keep.csv", "keep.csv.gz", "keep.parquet", "keep.npz"])
def path(request, tmp_path):
    (tmp_path / request.param).write_text("old")
    return tmp_path / request.param


def test_neighbors_and_permissions_are_kept(path):
    neighbor = path.with_name(f"tmp_{path.name}")
    neighbor.write_text("mine")
    path.chmod(0o600)
    write(path)
    assert is_whole(path) and path.stat().st_mode & 0o777 == 0o600
    assert neighbor.read_text() == "mine" and set(path.parent.iterdir()) == {path, neighbor}


def test_a_symbolic_link_is_followed(path):
    link = path.with_name(f"link_{path.name}")
    link.symlink_to(path.name)
    write(link)
    assert link.is_symlink() and is_whole(path)


def test_a_write_that_fails_changes_nothing(path, monkeypatch):
    def fail(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=f"nothing was changed.*{path.name}"):
        write(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_only_a_regular_file_is_replaced(path):
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(OSError, match="Not a regular file"):
        write(path)
    assert path.is_fifo()


def test_the_longest_name_can_be_written(path):
    write(long := path.with_name(path.name.rjust(255, "x")))
    assert is_whole(long)


def test_a_checkpoint_clears_away_only_its_own_partial_files(tmp_path):
    others = {".work.notes.partial", ".work.2.17.partial", ".other.17.partial"}
    for name in (*others, ".work.17.partial"):
        (tmp_path / name).touch()
    train(checkpoint=tmp_path / "work")
    assert set(os.listdir(tmp_path)) == {*others, "work"}
