"""A resume compares the steps that it runs again, and says when they differ."""

import itertools
import json
import os
import random
import shutil
import time
import uuid
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import traincore
from support.ranks import results, run_ranks
from support.recording import Sink
from support.scripts import (
    INPUTS,
    assert_exact,
    hidden_state_on_a_rank,
    resumed_and_unbroken,
    start,
)
from traincore._resume_check import fingerprints, weights
from traincore._resume_check.batches import batch_checksum


def plain(run, parts, change=lambda run, batch: batch):
    for _ in run.epochs(3):
        for batch in run.train(parts.loader):
            parts.update(run, change(run, batch))


def checks(folder):
    return [attempt["resume_check"] for attempt in traincore.read_run(folder).attempts]


def test_a_sound_resume_is_verified_and_the_sinks_hear_of_it(tmp_path):
    start(tmp_path, plain, crash_at=11)
    resumed = start(tmp_path, plain, plugins=[sink := Sink()])
    assert (checks(tmp_path), resumed.warnings) == (["unchecked", "verified"], [])
    [event] = [each for each in sink.events if isinstance(each, traincore.ResumeChecked)]
    assert (event.result, event.steps, event.has_rounding) == ("verified", (9, 10), False)


def test_a_resume_that_runs_no_step_twice_is_unchecked(tmp_path):
    assert start(tmp_path, plain, max_steps=5).outcome.resume_check is None
    assert start(tmp_path, plain).outcome.resume_check == "unchecked"


def test_steps_that_only_an_earlier_resume_ran_prove_nothing(tmp_path):
    start(tmp_path, with_a_running_mean, max_steps=8)
    start(tmp_path, with_a_running_mean, crash_at=11)  # it goes wrong just as the next will
    assert start(tmp_path, with_a_running_mean).outcome.resume_check == "unchecked"


def test_a_result_stands_if_the_resume_is_killed_too(tmp_path):
    start(tmp_path, plain, crash_at=6, every=1000)
    start(tmp_path, plain, crash_at=12, every=1000)
    seen = []

    def watching(run, parts):
        plain(run, parts, lambda run, batch: seen.append(checks(tmp_path)[-1]) or batch)

    start(tmp_path, watching, every=1000)
    assert seen[:2] == ["unchecked", "verified"]


def with_a_running_mean(run, parts):
    mean = torch.zeros(3)
    plain(run, parts, lambda run, batch: batch - mean.lerp_(batch.mean(0), 0.5))


def with_a_counting_collate(run, parts):
    count = itertools.count()
    parts.loader = DataLoader(
        INPUTS, 4, collate_fn=lambda rows: torch.stack(rows) + next(count) / 9
    )
    plain(run, parts)


def with_a_counted_rate(run, parts):
    count = itertools.count(1)

    def change(run, batch):
        parts.optimizer.param_groups[0]["lr"] = 0.05 / next(count)
        return batch

    plain(run, parts, change)


def with_counted_draws(run, parts):
    count = itertools.count(1)
    plain(run, parts, lambda run, batch: (np.random.rand(next(count)), batch)[1])


@pytest.mark.parametrize(
    ("script", "first"),
    [
        (with_a_running_mean, "the weights differ"),
        (with_a_counting_collate, "its batch differs"),
        (with_a_counted_rate, "the learning rates of 'optimizer' are"),
        (with_counted_draws, "generator 'numpy'"),
    ],
)
def test_a_difference_is_told_once_with_its_step_and_what_differed_first(script, first, tmp_path):
    start(tmp_path, script, crash_at=11)
    [warning] = [each for each in start(tmp_path, script).warnings if "is not exact" in each]
    assert "Step 9" in warning
    assert first in warning
    assert checks(tmp_path) == ["unchecked", "differs"]


def test_another_accumulate_at_an_epochs_end_is_named(tmp_path):
    def script(accumulate):
        return lambda run, parts: [
            parts.update(run, batch)
            for _ in run.epochs(3)
            for batch in run.train(parts.loader, accumulate=accumulate)
        ]

    start(tmp_path, script(1), crash_at=8, every=1000)
    [warning] = start(tmp_path, script(2)).warnings
    assert "accumulates 2 batch(es), not 1" in warning


def test_a_cause_that_was_named_gets_no_second_warning(tmp_path):
    def smaller(run, parts):
        parts.loader = DataLoader(parts.loader.dataset, 2, shuffle=True)
        plain(run, parts)

    start(tmp_path, plain, crash_at=11)
    resumed = start(tmp_path, smaller)
    assert ["batch_size was 4" in warning for warning in resumed.warnings] == [True]
    assert resumed.outcome.resume_check == "differs"


@dataclass
class Sample:
    inputs: torch.Tensor
    extras: object


@pytest.mark.parametrize(
    "make_extras",
    [
        time.perf_counter,
        lambda: str(uuid.uuid4()),
        object,
        lambda: torch.eye(3).to_sparse(),
        lambda: {"rows": iter([1]), "none": None, "big": 10**5000, "text": "\ud800"},
        lambda: UserDict(a=np.array([object()]), b=torch.ones(2, 3).T.bfloat16(), c=torch.ones(0)),
    ],
)
def test_odd_batches_raise_no_false_alarm(make_extras, tmp_path):
    def script(run, parts):
        for epoch in run.epochs(3):
            for sample in run.train(
                [Sample(row + epoch, make_extras()) for row in INPUTS[:6, None]]
            ):
                parts.update(run, sample.inputs)

    start(tmp_path, script, crash_at=10, every=1000)
    resumed = start(tmp_path, script)
    assert (resumed.outcome.resume_check, resumed.warnings) == ("verified", [])


def test_a_librarys_draws_from_pythons_generator_raise_no_false_alarm(tmp_path):
    def jitter(run, batch):
        random.seed(os.urandom(8))
        return batch

    assert_exact(tmp_path, lambda run, parts: plain(run, parts, jitter), 11)


def test_weights_that_are_nan_raise_no_false_alarm(tmp_path):
    def script(run, parts):
        plain(run, parts, lambda run, batch: batch * torch.nan if run.step == 9 else batch)

    start(tmp_path, script, crash_at=11)
    assert start(tmp_path, script).outcome.resume_check == "verified"


def test_a_batch_is_summed_by_its_contents_whatever_the_order_of_its_keys():
    first, second = {"a": torch.ones(2), "b": ["x"]}, {"b": ["x"], "a": torch.ones(2)}
    assert batch_checksum(first) == batch_checksum(second)
    assert batch_checksum(first) != batch_checksum(first | {"a": torch.zeros(2)})
    assert batch_checksum(Sample(torch.ones(2), 1)) != batch_checksum(Sample(torch.ones(2), 2))


@pytest.fixture
def like_a_gpu(monkeypatch):
    init = weights.WeightSample.__init__

    def not_on_cpu(self, taken):
        init(self, taken)
        self.is_on_cpu = False

    monkeypatch.setattr(weights.WeightSample, "__init__", not_on_cpu)


def with_rounding_errors(run, parts):
    for parameter in parts.model.parameters():
        parameter.register_hook(lambda grad: grad * (1 + 2**-21 * run.resumed))
    plain(run, parts)


def test_rounding_is_no_alarm_where_kernels_are_not_deterministic(like_a_gpu, tmp_path):
    start(tmp_path, with_rounding_errors, crash_at=18, every=1000)
    resumed = start(tmp_path, with_rounding_errors, plugins=[sink := Sink()])
    assert (resumed.outcome.resume_check, resumed.warnings) == ("verified", [])
    assert any(getattr(event, "has_rounding", False) for event in sink.events)
    assert traincore.read_run(tmp_path).attempts[-1]["resume_rounding"]


def test_a_real_difference_is_told_there_all_the_same(like_a_gpu, tmp_path):
    start(tmp_path, with_a_running_mean, crash_at=11)
    [warning] = start(tmp_path, with_a_running_mean).warnings
    assert "the weights differ" in warning


def test_rounding_is_named_as_such_where_kernels_are_deterministic(tmp_path):
    start(tmp_path, with_rounding_errors, crash_at=18, every=1000)
    [warning] = start(tmp_path, with_rounding_errors).warnings
    assert "differ by rounding" in warning


@pytest.mark.parametrize("damage", ["torn", "gone", "a file"])
def test_damaged_fingerprints_cost_only_the_check(damage, tmp_path):
    start(tmp_path, plain, crash_at=10)
    folder = tmp_path / "fingerprints"
    if damage == "torn":
        [file] = folder.iterdir()
        file.write_bytes(file.read_bytes()[:-30])
    else:
        shutil.rmtree(folder)
    if damage == "a file":
        folder.touch()
    resumed = start(tmp_path, plain)
    assert (resumed.outcome, resumed.outcome.resume_check) == ("completed", "unchecked")


def test_the_fingerprints_on_disk_stay_bounded_and_usable(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_ROTATE_AT_BYTES", 100)
    start(tmp_path, plain, crash_at=16, every=2)
    lines = [line for f in (tmp_path / "fingerprints").iterdir() for line in f.open().readlines()]
    assert sorted(json.loads(line)["step"] for line in lines) == [13, 14, 15]
    assert start(tmp_path, plain).outcome.resume_check == "verified"


@pytest.mark.parametrize(("culprit", "result"), [(None, "verified"), (1, "differs")])
def test_every_rank_is_checked(culprit, result, tmp_path):
    run_ranks(2, hidden_state_on_a_rank, tmp_path, culprit, 7)
    children = run_ranks(2, hidden_state_on_a_rank, tmp_path, culprit, None)
    assert results(children) == [result, None]
    assert ("on rank 1 the weights differ" in children[0].output) == (culprit == 1)


HIDDEN_STATE = {
    "nothing": lambda: lambda run, batch: batch,
    "step": lambda: lambda run, batch: batch * (1 + run.step % 3),
    "mean": lambda: (lambda mean: lambda run, x: x - mean.lerp_(x.mean(0), 0.3))(torch.zeros(3)),
    "counter": lambda: (lambda count: lambda run, x: x * next(count) / 20)(itertools.count()),
    "generator": lambda: (lambda own: lambda run, x: x + own.random())(random.Random(0)),
    "previous": lambda: (lambda seen: lambda run, x: (seen.append(x), x + seen[-2])[1])([0]),
    "cycle": lambda: (lambda rows: lambda run, x: x + next(rows))(itertools.cycle(INPUTS[:5])),
}


@settings(max_examples=40)
@given(
    kinds=st.lists(st.sampled_from(sorted(HIDDEN_STATE)), min_size=1, max_size=3),
    shape=st.sampled_from(["epochs", "steps", "owned", "accumulate"]),
    every=st.integers(2, 7),
    checkpoint=st.integers(1, 2),
)
def test_a_loop_with_hidden_state_is_exact_or_told(
    kinds, shape, every, checkpoint, tmp_path_factory
):
    def script(run, parts):
        changes = [HIDDEN_STATE[kind]() for kind in kinds]

        def update(batch):
            for change in changes:
                batch = change(run, batch)
            parts.update(run, batch.tanh())

        if shape == "steps":
            for index in run.steps(20):
                update(INPUTS[index : index + 4])
        elif shape == "owned":
            while run.step < 20:
                with run.train_step():
                    update(INPUTS[torch.randint(24, (4,))])
        else:
            for _ in run.epochs(7):
                for batch in run.train(parts.loader, accumulate=1 + (shape == "accumulate")):
                    update(batch)

    folder, crash = tmp_path_factory.mktemp("loop"), every * checkpoint + 2
    resumed, unbroken = resumed_and_unbroken(folder, script, crash, every=every)
    if resumed.outcome.resume_check == "unchecked":  # the crash came right after an epoch's end
        assert (crash - 1) % (3 if shape == "accumulate" else 6) == 0
    else:
        assert resumed.same_as(unbroken) == (resumed.outcome.resume_check == "verified")
        assert resumed.same_as(unbroken) == (not resumed.warnings)
