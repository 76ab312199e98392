"""A run whose parameters stop being finite is told once, and keeps its last finite checkpoint."""

import json
import math
import threading
import weakref

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import traincore
from support.checkpoints import as_first_release, diverge_on_one_rank, kept, mirrored_steps
from support.ranks import results, run_ranks
from traincore import Run
from traincore._cli import main
from traincore_checkpoint import _non_finite
from traincore_checkpoint._tensor_file import bytes_of

FLOATS = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float8_e8m0fnu, torch.complex64, torch.complex128),
]


def train(folder, steps, changes=None, state=None, **options):
    """Saves at every step. `changes` has the value to give one weight, or a function, by step."""
    state = state or {"model": nn.Linear(2, 2)}
    plugins = {"checkpoint": {"every_steps": 1, "keep_last": 1, **options}}
    with Run(folder, state=state, plugins=plugins, max_steps=steps) as run:
        for _ in run.train(range(99)):
            if callable(change := (changes or {}).get(run.step)):
                change()
            elif change is not None:
                state["model"].weight.data[0, 0] = change
    return kept(folder)


@pytest.mark.parametrize("dtype", [d for d in FLOATS if not d.is_complex], ids=str)
def test_the_count_agrees_with_torch_on_every_high_bit_pattern(dtype):
    width = min(dtype.itemsize, 2)
    patterns = torch.zeros(256**width, dtype.itemsize, dtype=torch.uint8)
    patterns[:, -width:] = torch.cartesian_prod(*[torch.arange(256)] * width).reshape(-1, width)
    values = patterns.view(dtype).flatten()
    nans, infinities = values.double().isnan(), values.double().isinf()

    def count(chosen):
        return _non_finite.count_non_finite(dtype, bytes_of(patterns[chosen]))

    assert count(slice(None)) == (nans.sum(), infinities.sum())
    assert count(~nans & ~infinities) == (0, 0)
    for index in (nans | infinities).nonzero().flatten().tolist():
        assert count([0, index]) == (nans[index], infinities[index])


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_the_last_finite_checkpoint_stays_with_one_warning(value, background, tmp_path, caplog):
    found = train(tmp_path, 6, {3: value}, background=background, max_bytes=1)
    assert found == {2: ("finite",), 6: ("newest", "last")}
    [warning] = caplog.messages
    assert "NaN or infinite values at step 3" in warning
    assert str(tmp_path / "checkpoints/step-00000002") in warning


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_dtype_in_a_large_file_with_buffers_between(dtype, tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(300_000), nn.BatchNorm1d(3))
    model[0].running_mean.fill_(math.nan)
    model[1].rare = nn.Parameter(torch.ones(3).to(dtype), requires_grad=False)
    bad = torch.tensor([1, 1, complex(1, math.nan) if dtype.is_complex else math.nan]).to(dtype)
    changes = {2: lambda: model[1].rare.data.copy_(bad)}
    assert list(train(tmp_path, 3, changes, {"model": model})) == [1, 3]


def test_the_scan_is_not_on_the_training_thread(tmp_path, monkeypatch):
    threads, count = set(), _non_finite.count_non_finite

    def spy(*arguments):
        threads.add(threading.current_thread())
        return count(*arguments)

    monkeypatch.setattr(_non_finite, "count_non_finite", spy)
    train(tmp_path, 2, state={"small": nn.Linear(2, 2), "large": nn.Linear(600, 600)})
    assert threads
    assert threading.main_thread() not in threads


class Wrapper:
    """Not a module, and with references to things that must not be touched."""

    __slots__ = ("copies", "dead", "parts")

    def __init__(self, model, copies=False):
        self.parts, self.copies, self.dead = {"nets": [model]}, copies, weakref.proxy(nn.ReLU())

    def state_dict(self):
        weights = self.parts["nets"][0].state_dict()
        return {"net": {k: v.clone() if self.copies else v for k, v in weights.items()}}

    def load_state_dict(self, state):
        self.parts["nets"][0].load_state_dict(state["net"])


@pytest.mark.parametrize(
    "state_of",
    [
        lambda model: {"agent": Wrapper(model)},
        lambda model: {"agent": Wrapper(model, copies=True)},
        lambda model: {"table": {"w": model.weight}},
        lambda model: {"table": model.state_dict(), "o": torch.optim.SGD(model.parameters())},
        lambda model: {"model": nn.DataParallel(model.requires_grad_(False))},
    ],
    ids=["wrapper", "copying wrapper", "in a dict", "state_dict", "frozen"],
)
def test_parameters_are_found_wherever_the_state_holds_them(state_of, tmp_path):
    model = nn.Linear(2, 2)
    changes = {2: lambda: model.weight.data.fill_(math.nan)}
    assert list(train(tmp_path, 3, changes, state_of(model))) == [1, 3]


@pytest.mark.parametrize("background", [True, False])
def test_values_that_are_meant_raise_no_alarm(background, tmp_path, caplog):
    def make_state():
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.zeros(2, 2))
        model.logits = nn.Parameter(torch.tensor([0, -math.inf]))
        model.observer = torch.ao.quantization.MinMaxObserver()
        optimizer = torch.optim.SGD(model.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        notes = {"best": math.inf, "worst": torch.tensor(-math.inf), "losses": torch.zeros(2)}
        return {"model": model, "optimizer": optimizer, "plateau": plateau, "notes": notes}

    state = make_state()
    changes = {
        2: lambda: state["model"].mask.fill_(-math.inf),
        3: lambda: state["notes"]["losses"].fill_(math.nan),
    }
    assert list(train(tmp_path, 4, changes, state, background=background)) == [4]
    assert list(train(tmp_path, 6, state=make_state(), background=background)) == [6]
    assert not caplog.messages
    assert list(train(tmp_path, 8, {7: -math.inf}, make_state(), background=background)) == [6, 8]


def test_an_entry_that_is_added_later_may_bring_a_mask(tmp_path, caplog):
    with Run(tmp_path, state={"a": nn.Linear(1, 1)}, plugins=["checkpoint"]) as run:
        for epoch in run.epochs(3):
            list(run.train([0]))
            if epoch == 1:
                run.add_state("b", nn.ParameterList([torch.tensor([-math.inf])]))
    assert not caplog.messages


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_it_stays_across_attempts_and_pruning_until_the_run_recovers(value, tmp_path, caplog):
    train(tmp_path, 4, {3: value}, keep_last=2)
    caplog.clear()
    assert list(train(tmp_path, 7, keep_last=2)) == [2, 6, 7]
    assert ["of step 2" in message for message in caplog.messages] == [True]
    options = ["--keep-last=1", "--max-bytes=1", "--drop-earlier"]
    CliRunner().invoke(main, ["checkpoints", "prune", str(tmp_path), *options])
    listed = CliRunner().invoke(main, ["checkpoints", "list", str(tmp_path), "--json"])
    assert [(row["step"], row["finite"]) for row in json.loads(listed.stdout)] == [
        (2, True),
        (7, False),
    ]
    assert list(train(tmp_path, 9, {9: 0.5})) == [9]


def test_with_no_finite_checkpoint_the_warning_says_so(tmp_path, caplog):
    assert list(train(tmp_path, 3, {1: math.nan})) == [3]
    assert ["No checkpoint" in message for message in caplog.messages] == [True]


def test_an_epochs_end_does_not_replace_the_finite_checkpoint_of_its_step(tmp_path):
    model, plugins = nn.Linear(1, 1), {"checkpoint": {"every_steps": 1, "keep_last": 1}}
    with Run(tmp_path, state={"model": model}, plugins=plugins) as run:
        for _ in run.epochs(1):
            list(run.train("ab"))
            model.weight.data.fill_(math.nan)
    assert [each.path.name for each in run.checkpoints()] == [
        "step-00000002",
        "step-00000002-epoch-0000",
    ]


def test_a_checkpoint_that_is_not_finite_is_never_the_best(tmp_path):
    model, options = nn.Linear(1, 1), {"monitor": "val/x", "keep_last": 1, "every_epochs": None}
    with Run(tmp_path, state={"model": model}, plugins={"checkpoint": options}) as run:
        for epoch in run.epochs(5):
            list(run.train("a"))
            model.weight.data.fill_(math.nan if epoch == 1 else 0)
            run.checkpoints()
            [run.log({"x": x}) for x in run.evaluate([[3, 0, 4, 2, 5][epoch]])]
    assert kept(tmp_path) == {4: ("best",), 5: ("newest", "last")}


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("action", ["resume", "prune"])
def test_checkpoints_of_the_first_release_are_scanned_when_it_matters(
    action, value, tmp_path, caplog
):
    def masked():
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.full([9], -math.inf))
        return {"model": model}

    train(tmp_path, 4, {3: value}, masked(), keep_last=4)
    as_first_release(tmp_path)
    caplog.clear()
    if action == "resume":
        assert list(train(tmp_path, 6, state=masked())) == [2, 6]
        assert ["of step 2" in message for message in caplog.messages] == [True]
        assert list(train(tmp_path, 8, state=masked())) == [2, 8]
    CliRunner().invoke(main, ["checkpoints", "prune", str(tmp_path), "--keep-last=1"])
    assert list(kept(tmp_path)) == [2, 8 if action == "resume" else 4]


def test_the_mirror_keeps_it_and_a_new_machine_gets_it(tmp_path):
    url = f"file://{tmp_path}/mirror"
    train(tmp_path / "a", 5, {3: math.nan}, mirror=url)
    assert list(train(tmp_path / "b", 7, mirror=url)) == [2, 7]
    assert mirrored_steps(tmp_path / "mirror") == [2, 7]
    assert (
        traincore.load(tmp_path / "b/checkpoints/step-00000002")
        .state["model"]["weight"]
        .isfinite()
        .all()
    )


def test_a_mirror_of_the_first_release_loses_none_that_may_be_finite(tmp_path):
    url = f"file://{tmp_path}/mirror"
    train(tmp_path / "a", 3, {3: math.nan}, mirror=url, keep_last=3)
    as_first_release(tmp_path / "mirror")
    train(tmp_path / "b", 5, mirror=url)
    assert mirrored_steps(tmp_path / "mirror") == [1, 2, 3, 5]
    assert list(train(tmp_path / "b", 6, mirror=url)) == [2, 6]


def test_one_ranks_shard_is_enough(tmp_path):
    children = run_ranks(2, diverge_on_one_rank, tmp_path, 5)
    results(children)
    assert list(kept(tmp_path)) == [2, 5]
    assert [child.output.count("NaN or infinite") for child in children] == [1, 0]
    as_first_release(tmp_path)
    results(run_ranks(2, diverge_on_one_rank, tmp_path, 7))
    assert list(kept(tmp_path)) == [2, 7]
