"""Bulky manifests are listed and rotated by their summaries."""

import json
import pickle
import shutil

import pytest

import traincore
from support.checkpoints import as_first_release, kept, mirrored_steps
from traincore import DamagedCheckpointError, Run
from traincore_checkpoint import Checkpoints, _directory

NAMES = 600


def train(folder, epochs, **options):
    """Epoch 1 has the best `val/a`, and epoch 2 the best `val/b`."""
    plugin = Checkpoints(**{"keep_last": 99, **options})
    with Run(folder, plugins=[plugin], strict=True) as run:
        for epoch in run.epochs(epochs):
            list(run.train([0]))
            for _ in run.evaluate([0]):
                run.log({f"name {n}": epoch + n / 7 for n in range(NAMES)})
                run.log({"a": abs(epoch - 1), "b": abs(epoch - 2)})
    return plugin


@pytest.fixture
def whole_reads(monkeypatch):
    reads, read = [], _directory.read_manifest
    monkeypatch.setattr(_directory, "_DESCRIBED_IN_FULL", 1)
    monkeypatch.setattr(_directory, "read_manifest", lambda p: reads.append(p.name) or read(p))
    return reads


def test_a_run_holds_no_bulk_and_a_resume_reads_only_the_newest_and_the_best(tmp_path, whole_reads):
    plugin = train(tmp_path, 5, monitor="val/a")
    held = [(each.metrics, list(each.scores)) for each in plugin._store.kept]
    assert held == [({}, ["val/a"])] * 5
    whole_reads.clear()
    train(tmp_path, 5, monitor="val/a")
    assert set(whole_reads) == {"step-00000002-epoch-0001", "step-00000005-epoch-0004"}


@pytest.mark.usefixtures("whole_reads")
def test_a_listing_still_gives_every_metric(tmp_path):
    train(tmp_path, 3)
    listed = pickle.loads(pickle.dumps(Checkpoints().list_checkpoints(tmp_path)))
    assert [each.metrics for each in listed] == [traincore.load(c.path).metrics for c in listed]
    assert listed[0].metrics["val/name 7"] == 1
    assert len(json.loads(json.dumps(listed[-1].metrics))) > NAMES


@pytest.mark.parametrize("is_released", [False, True])
def test_a_new_monitor_ranks_by_scores_that_the_summaries_left_out(is_released, tmp_path):
    train(tmp_path, 4, monitor="val/a")
    if is_released:
        as_first_release(tmp_path)
    train(tmp_path, 5, monitor="val/b", keep_last=1)
    assert kept(tmp_path) == {2: ("earlier best",), 3: ("best",), 5: ("newest", "last")}


def test_the_mirror_does_too_and_gives_whole_manifests_back(tmp_path):
    folder, mirror = tmp_path / "run", tmp_path / "mirror"
    train(folder, 4, monitor="val/a", mirror=f"file://{mirror}")
    shutil.rmtree(folder)
    train(folder, 5, monitor="val/b", keep_last=1, mirror=f"file://{mirror}")
    assert mirrored_steps(mirror) == [2, 3, 5]
    assert traincore.load(folder / "checkpoints/step-00000002-epoch-0001").metrics["val/b"] == 1


def test_damage_in_a_summary_or_behind_it_is_found(tmp_path):
    train(tmp_path, 3)
    first, second, _ = sorted(tmp_path.glob("checkpoints/*/manifest.json"))
    first.write_text(first.read_text().replace('"step": 1', '"step": 9', 1))
    second.write_text(second.read_text().replace("name 77", "name 78"))
    assert list(kept(tmp_path)) == [1, 2, 3]
    for path in (first, second):
        with pytest.raises(DamagedCheckpointError, match="checksum is wrong"):
            traincore.load(path.parent)
