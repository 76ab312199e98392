"""The mirror of a run whose checkpoints share their frozen tensors."""

import shutil

import pytest

import traincore
from support.checkpoints import mirrored_steps
from support.frozen import BASE_BYTES, Tuned, disk_use, flip_a_bit, shared_files, tune, weights
from traincore import DamagedCheckpointError
from traincore_checkpoint._mirror.driver import Driver
from traincore_checkpoint._reading import verify


@pytest.fixture
def train(tmp_path):
    def train(steps, model=None, **options):
        options = {"frozen": "share", "mirror": f"file://{tmp_path}/mirror", **options}
        return weights(tune(tmp_path / "run", steps, model, **options))

    return train


def mirrored_shared(tmp_path):
    return list(tmp_path.glob("mirror/checkpoints/shared/*"))


def test_the_shared_file_is_uploaded_once_and_downloaded_once(train, tmp_path, monkeypatch, caplog):
    def count(method):
        def counted(driver, one, other, size):
            transfers.extend([method.__name__] * (size > BASE_BYTES))
            method(driver, one, other, size)

        monkeypatch.setattr(Driver, method.__name__, counted)

    def log(run):
        run.log({"step": run.step})

    transfers, options = [], {"after_step": log, "monitor": "train/step", "keep_last": 2}
    count(Driver.upload)
    count(Driver.download)
    train(3, **options)
    train(5, **options)
    shutil.rmtree(tmp_path / "run")
    assert train(7, Tuned(seed=1), **options) == weights(tune(tmp_path / "unbroken", 7))
    assert transfers == ["upload", "download"]
    assert mirrored_steps(tmp_path / "mirror") == [1, 6, 7]
    assert (
        disk_use(tmp_path / "run") // BASE_BYTES == disk_use(tmp_path / "mirror") // BASE_BYTES == 1
    )
    assert traincore.load(tmp_path / "run", which="best").step == 1
    assert not caplog.messages


def test_a_shared_file_goes_with_the_last_checkpoint_that_needs_it(train, tmp_path):
    train(2, keep_last=2)
    train(3, keep_last=2, frozen="copy")
    assert len(mirrored_shared(tmp_path)) == 1
    train(4, keep_last=2, frozen="copy")
    assert not mirrored_shared(tmp_path)


def test_the_mirror_mends_the_folders_shared_file(train, tmp_path):
    expected = train(3)
    flip_a_bit(shared_files(tmp_path / "run")[0])
    assert train(3, Tuned(seed=1)) == expected
    assert [verify(path.parent).step for path in shared_files(tmp_path / "run")] == [1, 2, 3]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink()], ids=["bit", "lost"])
def test_the_script_mends_the_mirrors_shared_file(damage, train, tmp_path, caplog):
    train(2)
    damage(*mirrored_shared(tmp_path))
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(DamagedCheckpointError):
        train(3, Tuned(seed=1))
    expected = train(3)
    assert any("recovered bit for bit" in text for text in caplog.messages)
    shutil.rmtree(tmp_path / "run")
    assert train(3, Tuned(seed=1)) == expected == weights(tune(tmp_path / "unbroken", 3))
