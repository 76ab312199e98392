"""Runs where standard error is not read, or where the filesystem lacks something."""

import errno
import os
import stat

import pytest

import traincore
from support import blocked_output
from support.processes import Child, run_child
from support.training import Job, plain, train

JOB = Job(plugins=["checkpoint"])


@pytest.mark.parametrize("kind", ["pipe", "terminal"])
def test_the_process_ends_though_nobody_reads_standard_error(kind, tmp_path):
    with Child(blocked_output.train_and_exit, tmp_path, kind) as child:
        assert child.wait(60).code == 0
    assert traincore.read_run(tmp_path).status == "completed"
    assert traincore.load(tmp_path).step == 3


def test_held_warnings_come_in_order_once_standard_error_is_read():
    assert run_child(blocked_output.warn_and_read_later).result == [
        f"traincore: warning {number}" for number in range(4)
    ]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EINVAL, errno.EBADF, errno.EACCES])
def test_a_run_needs_no_sync_of_folders(code, tmp_path, monkeypatch):
    def fsync_files(descriptor, fsync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_files)
    assert train(tmp_path, JOB) == plain(JOB)
    assert traincore.load(tmp_path).step == 21


def test_a_disk_that_fails_to_sync_a_folder_is_an_error(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="Input/output"):
        traincore.sync_folder(tmp_path)


@pytest.mark.parametrize("place", ["run", "linked"])
def test_a_mount_that_renames_no_folder_is_refused_before_training(place, tmp_path, monkeypatch):
    def rename_files(source, target, rename=os.rename):
        if source.resolve().is_relative_to(mount) and source.is_dir() and any(source.iterdir()):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    folder, mount = tmp_path / "run", tmp_path / place
    folder.mkdir()
    if place == "linked":
        mount.mkdir()
        (folder / "checkpoints").symlink_to(mount)
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_files)
        with pytest.raises(traincore.ConfigError, match=r"rename a folder in .* option 'mirror'"):
            train(folder, JOB, lambda *_: pytest.fail("the run was entered"))
    assert not list(mount.glob(".rename*"))
    assert train(folder, JOB) == plain(JOB)
