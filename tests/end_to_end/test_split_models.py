"""Models that are split over ranks. Each launch of ranks trains every set-up."""

import shutil

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import traincore
from support import split_limits, splits
from support.ranks import results, run_ranks
from support.splits import SETUPS, train_each, train_together
from traincore._cli import main

EACH = {name: name for name in SETUPS}
REFUSED = {
    "stages_with_the_same_names": "state['model']['0.weight'] differs between ranks 0 and 2",
    "muon": "state['optimizer']: the state of model.0.weight differs between ranks 0 and 1",
    "wrapped_stages": "state['app']['optimizer']['state']",
}


def as_lists(tensors):
    return {key: tensor.tolist() for key, tensor in tensors.items()}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        torch.testing.assert_close(torch.tensor(found[key]), torch.tensor(expected[key]))


def test_every_setup_ends_as_the_plain_loop_does_after_kills_and_a_stop(tmp_path):
    for kill in [(3, 2), (0, 4)]:
        assert all(c.code for c in run_ranks(4, train_together, tmp_path, {"kill": kill}))
    stopped = run_ranks(4, train_together, tmp_path, {"max_steps": 5})
    children = run_ranks(4, train_together, tmp_path, {"checkpoint": {"background": False}})
    assert results(children) == results(run_ranks(4, train_together, None, {}))
    resumed = [each.get("resumed_from") for each in traincore.read_run(tmp_path).attempts]
    assert [each and each[-1] for each in resumed] == [None, "2", "4", "5"]
    assert "traincore:" not in "".join(child.output for child in (*stopped, *children))


@pytest.mark.parametrize("frozen", ["share", "skip"])
def test_every_setup_resumes_with_frozen_weights_and_overlapped_copies(frozen, tmp_path):
    job, options = (
        splits.train_large_and_partly_frozen,
        {"checkpoint": {"frozen": frozen, "overlap": True}},
    )
    assert all(c.code for c in run_ranks(2, job, tmp_path, options | {"kill": (1, 4)}))
    children = run_ranks(2, job, tmp_path, options)
    assert results(children) == results(run_ranks(2, job, None, {}))
    assert traincore.read_run(tmp_path).attempts[-1]["resumed_from"].endswith("4")
    assert "traincore:" not in children[0].output
    for rank in (0, 1):
        assert list(tmp_path.glob(f"checkpoints/step-*6-*/traincore.frozen-0000{rank}*"))


def test_what_cannot_be_saved_is_refused_at_the_start_on_every_rank(tmp_path):
    expected = {
        "function_on_one_rank": "state['own']['f'] cannot be stored",
        "failure_before_a_collective": "'first' cannot be saved: its state_dict raises ZeroDiv",
        "pending_sum": "state['sums']['x'] cannot be stored",
        "overlapped_zero": "overlap_with_ddp=True",
        "ddp_over_tp": "DistributedDataParallel over tensor parallelism",
    } | dict.fromkeys(split_limits.ON_SEPARATE_DISKS, "Put it on a shared filesystem")
    for found in results(run_ranks(2, split_limits.refusals, tmp_path)):
        assert {name: text for name, text in found.items() if expected[name] not in text} == {}
    assert not list(tmp_path.iterdir())


def test_shards_that_are_subclasses_resume_on_the_same_mesh_alone(tmp_path, caplog):
    children = run_ranks(2, split_limits.eight_bits_under_fsdp2, tmp_path)
    for unbroken, resumed, refused in results(children):
        assert resumed == unbroken
        assert "['exp_avg'] cannot be resharded: each rank's shard is a OptimState8bit" in refused
    assert "traincore:" not in children[0].output
    state = traincore.load(tmp_path).state
    assert as_lists(state["model"]) == unbroken
    assert state["optimizer"]["state"][0]["exp_avg"] is None
    assert len(caplog.messages) == 1


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Each set-up after three steps on four ranks, which all had the same data."""
    root = tmp_path_factory.mktemp("stopped")
    options = {"same_data": True, "max_steps": 3}
    return root, results(run_ranks(4, train_each, root, EACH, options))[0]


@pytest.fixture(scope="module")
def resharded(stopped, tmp_path_factory):
    root = shutil.copytree(stopped[0], tmp_path_factory.mktemp("resharded"), dirs_exist_ok=True)
    others = {
        "sharded_stages": "one_stage",
        "fsdp1": "hsdp",
        "hsdp": "fsdp1",
        "tp": "fsdp2_over_tp",
    }
    others = {f"{saved} as {name}": name for saved, name in others.items()}
    for folder in others:
        shutil.copytree(root / folder.split()[0], root / folder)
    folders, options = EACH | others, {"same_data": True}
    found = results(run_ranks(2, train_each, root, folders, options))
    return found, results(run_ranks(2, train_each, None, EACH, options))[0]


@pytest.mark.parametrize("name", SETUPS)
def test_load_and_export_give_the_whole_model(name, stopped, tmp_path):
    root, weights = stopped
    state = traincore.load(root / name).state
    assert as_lists(state.get("app", state)["model"]) == weights[name]
    if "model" in state:
        file = tmp_path / "weights.safetensors"
        CliRunner().invoke(main, ["checkpoints", "export", str(root / name), "-o", str(file)])
        assert as_lists(safetensors.torch.load_file(file)) == weights[name]


@pytest.mark.parametrize("name", ["sharded_stages", "ddp_stages", "fsdp1", "fsdp2_over_tp"])
def test_one_process_restores_the_whole_model_and_optimizer(name, stopped):
    root, weights = stopped
    optimizer = splits.adam(model := splits.network())
    traincore.load(root / name, {"model": model, "optimizer": optimizer})
    assert as_lists(model.state_dict()) == weights[name]
    expected = traincore.load(root / "tp").state["optimizer"]["state"]
    torch.testing.assert_close(optimizer.state_dict()["state"], expected)


@pytest.mark.parametrize("name", sorted(SETUPS.keys() - REFUSED.keys()))
def test_on_fewer_ranks_training_goes_on_as_it_would_have(name, resharded):
    found, unbroken = resharded
    assert_close(found[0][name], unbroken[name])


@pytest.mark.parametrize(
    "folder",
    ["sharded_stages as one_stage", "fsdp1 as hsdp", "hsdp as fsdp1", "tp as fsdp2_over_tp"],
)
def test_a_model_may_be_split_in_another_way(folder, resharded):
    found, unbroken = resharded
    assert_close(found[0][folder], unbroken["tp"])


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_resharded_is_refused_by_name_on_every_rank(name, resharded):
    for found in resharded[0]:
        assert "was saved by 4 rank(s), and cannot be resharded" in found[name]
        assert REFUSED[name] in found[name]
