import os

import pytest

from traincore import replace_atomically, write_atomically


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_text("old")
    return path


def test_the_file_changes_only_when_the_block_ends(path):
    with replace_atomically(path, partial_name=".other") as partial:
        partial.write_text("new")
        assert (path.read_text(), partial) == ("old", path.with_name(".other"))
    assert (path.read_text(), list(path.parent.iterdir())) == ("new", [path])


def test_an_error_leaves_the_old_file_and_nothing_else(path):
    def write_half():
        with replace_atomically(path) as partial:
            partial.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_what_a_killed_writer_left_is_not_used(path):
    path.with_name(".file.partial").write_text("torn")
    with replace_atomically(path) as partial, partial.open("a") as file:
        file.write("new")
    assert path.read_text() == "new"


@pytest.mark.parametrize("durable", [True, False])
def test_the_data_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch, durable):
    synced, fsync = [], os.fsync

    def watched(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.read_text()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    write_atomically(path, b"new", durable=durable)
    expected = [(path.stat().st_ino, "old"), (path.parent.stat().st_ino, "new")]
    assert synced == (expected if durable else [])
