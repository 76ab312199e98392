"""`traincore.load`: a checkpoint's contents with no run."""

import re
import shutil

import pytest
import torch
from torch import nn

import traincore
from support.fitting import bits
from support.training import files_in
from traincore import hookimpl

SCORES = [3.0, 1.0, 2.0, 4.0]


def network(width=4):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))


def train(folder, plugins):
    """Returns the weights after each step."""
    model, weights = network(), {}
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "vocabulary": {"a": 0, "ü": 1}}
    with traincore.Run(folder, state=state, hparams={"net": {"width": 4}}, plugins=plugins) as run:
        for epoch in run.epochs(len(SCORES)):
            for x in run.train([torch.randn(5, 2)]):
                model(x).pow(3).mean().backward()
                optimizer.step()
            for _ in run.evaluate([None]):
                run.log({"loss": SCORES[epoch]})
            weights[run.step] = bits(model)
    return weights


@pytest.fixture
def weights(tmp_path):
    return train(tmp_path / "run", {"checkpoint": {"monitor": "val/loss", "keep_best": 2}})


@pytest.fixture
def folder(tmp_path, weights):
    return tmp_path / "run"


def damage(checkpoint):
    file = checkpoint / "model.safetensors"
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(("which", "step"), [("last", 4), ("best", 2)])
def test_it_restores_the_last_or_the_best_and_changes_nothing(which, step, folder, weights):
    model, before = network(), (files_in(folder), torch.get_rng_state().tolist())
    loaded = traincore.load(str(folder), {"model": model}, which)
    assert bits(model) == weights[step]
    assert (loaded.step, loaded.epoch) == (step, step - 1)
    assert loaded.metrics["val/loss"] == SCORES[step - 1]
    assert loaded.path.parent == folder / "checkpoints"
    assert (files_in(folder), torch.get_rng_state().tolist()) == before


def test_hparams_and_dicts_can_be_read_first_to_build_from(folder, weights):
    loaded = traincore.load(folder)
    assert loaded.state["vocabulary"] == {"a": 0, "ü": 1}
    model, vocabulary = network(loaded.hparams["net"]["width"]), {"old": 9}
    optimizer = torch.optim.Adam(model.parameters())
    loaded.restore({"model": model, "optimizer": optimizer, "vocabulary": vocabulary})
    assert bits(model) == weights[4]
    assert optimizer.state[model[0].weight]["step"] == 4
    assert vocabulary == {"a": 0, "ü": 1}


def test_what_was_loaded_is_the_users_own(folder, weights):
    loaded, model = traincore.load(folder), network()
    before = files_in(folder)
    loaded.state["model"]["0.weight"].zero_()
    loaded.restore({"model": model})
    assert (bits(model), files_in(folder)) == (weights[4], before)
    shutil.rmtree(folder)
    assert loaded.state["model"]["0.bias"].numpy().tobytes() == weights[4]["0.bias"]


def test_a_checkpoint_loads_wherever_it_is_copied(folder, weights, tmp_path):
    shutil.copytree(traincore.load(folder, which="best").path, tmp_path / "release")
    shutil.rmtree(folder)
    model = network()
    assert traincore.load(tmp_path / "release", {"model": model}).hparams["net"]["width"] == 4
    assert bits(model) == weights[2]


def test_it_loads_into_a_wrapped_model(folder, weights):
    model = network()
    traincore.load(folder, {"model": nn.DataParallel(model)})
    assert bits(model.cpu()) == weights[4]


def test_it_reads_a_run_that_is_training(folder, weights):
    with traincore.lock_run(folder):
        assert traincore.load(folder).step == 4


@pytest.mark.parametrize(("which", "next_step"), [("last", 3), ("best", 3)])
def test_a_damaged_checkpoint_is_passed_over_and_left_in_place(which, next_step, folder, caplog):
    damaged = traincore.load(folder, which=which).path
    damage(damaged)
    before = files_in(folder)
    assert traincore.load(folder, which=which).step == next_step
    assert "model.safetensors" in caplog.text
    with pytest.raises(traincore.DamagedCheckpointError, match=r"model\.safetensors"):
        traincore.load(damaged)
    assert files_in(folder) == before


class MemoryStore:
    def __init__(self):
        self.snapshots = {}

    @hookimpl
    def save_checkpoint(self, folder, snapshot):
        self.snapshots[folder / str(snapshot.step)] = snapshot
        return self.list_checkpoints()[-1]

    @hookimpl
    def list_checkpoints(self):
        return [traincore.Checkpoint(path=k, step=v.step) for k, v in self.snapshots.items()]

    @hookimpl
    def load_checkpoint(self, path):
        return self.snapshots[path]


def test_a_store_that_is_not_installed_can_be_passed(tmp_path):
    store, model = MemoryStore(), network()
    weights = train(tmp_path, [store])
    traincore.load(tmp_path, {"model": model}, store=store)
    assert bits(model) == weights[4]
    with pytest.raises(traincore.ConfigError, match=r"MemoryStore.*store="):
        traincore.load(tmp_path)


def test_what_was_saved_on_a_device_that_is_missing_here_loads_on_the_cpu(tmp_path):
    store = MemoryStore()
    with traincore.Run(tmp_path, state={"totals": {"sum": torch.ones(2)}}, plugins=[store]) as run:
        list(run.train([None]))
    [snapshot] = store.snapshots.values()
    snapshot.internal["kept"]["devices"]["totals"] = ["xpu:7"]  # as a run there would have noted
    totals = {}
    traincore.load(tmp_path, {"totals": totals}, store=store)
    assert (totals["sum"].device.type, totals["sum"].tolist()) == ("cpu", [1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"which": "newest"}, "but it is 'newest'"),
        ({"state": network()}, "state is a Sequential. Pass a mapping"),
        ({"state": {"net": network()}}, "net is missing from the checkpoint"),
        ({"state": {"model": network(5)}}, "0.weight has shape (5, 2), but (4, 2)"),
        ({"store": "csv"}, "'csv' stores no checkpoints"),
    ],
)
def test_a_bad_argument_is_named(arguments, message, folder):
    with pytest.raises(traincore.ConfigError, match=re.escape(message)):
        traincore.load(folder, **arguments)


@pytest.mark.parametrize("name", ["missing", ".", "run/checkpoints", "run/run.json"])
def test_a_path_that_is_no_run_and_no_checkpoint_is_named(name, folder, tmp_path):
    with pytest.raises(traincore.TraincoreError, match=re.escape(str(tmp_path / name))) as caught:
        traincore.load(tmp_path / name)
    assert not isinstance(caught.value, traincore.DamagedCheckpointError)


@pytest.mark.parametrize(
    ("plugins", "message"), [([], "has no checkpoint"), (["checkpoint"], "option monitor")]
)
def test_a_run_with_no_best_says_why(plugins, message, tmp_path):
    train(tmp_path, plugins)
    with pytest.raises(traincore.ConfigError, match=message):
        traincore.load(tmp_path, which="best")
