import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import traincore
from support.fake_cuda import SlowCopy
from support.ranks import results, run_ranks
from support.recording import rows
from support.reducing import REDUCTIONS, log_every_way, reducing
from traincore import LogError, Run
from traincore._values import means
from traincore._values.numbers import Deferred


def every_way(*values):
    found = sum(values) / len(values), sum(values), values[-1], min(values), max(values)
    return dict(zip(REDUCTIONS, found, strict=True))


@pytest.mark.parametrize("stops", [[None], [1, None]], ids=["unbroken", "resumed"])
def test_values_are_reduced_over_a_step_an_evaluation_and_an_epoch(stops, tmp_path, caplog):
    metrics = reducing(0, tmp_path, stops)
    assert rows(tmp_path)[len(REDUCTIONS) :] == [
        (1, 0, "train", every_way(3, 1)),
        (2, 0, "train", every_way(4, 2)),
        (2, 0, "val", every_way(5, 7, 6)),
        (2, 0, "epoch", every_way(3, 1, 4, 2) | {"before": 1}),
    ]
    assert (metrics["val/max"], metrics["epoch/sum"]) == (7, 10)
    assert type(traincore.history(tmp_path)[-1].values["sum"]) is int
    assert not caplog.messages


def test_values_are_reduced_over_the_ranks_also_when_their_number_changes(tmp_path):
    results(run_ranks(2, reducing, tmp_path / "two", [1]))
    shutil.copytree(tmp_path / "two", tmp_path / "one")
    first, second = results(run_ranks(2, reducing, tmp_path / "two", [None]))
    assert first == second
    assert rows(tmp_path / "two") == [
        *((0, 0, "run", {how: value}) for how, value in every_way(1, 10).items()),
        (1, 0, "train", every_way(3, 1, 30, 10)),
        (2, 0, "train", every_way(4, 2, 40, 20)),
        (2, 0, "val", every_way(5, 7, 6, 50, 70)),
        (2, 0, "epoch", every_way(3, 1, 4, 2, 30, 10, 40, 20) | {"before": 11}),
    ]
    reducing(0, tmp_path / "one", [None])
    assert rows(tmp_path / "one")[-1][3] == every_way(3, 1, 30, 10, 4, 2) | {"before": 11}


def test_hooks_and_metrics_see_the_open_step_reduced(tmp_path):
    seen = []
    with Run(tmp_path, plugins=[]) as run:
        run.on("step_end")(lambda metrics: seen.append(metrics["tokens"]))
        for count in run.train([2, 3], accumulate=2):
            run.log({"tokens": torch.tensor(count)}, reduce="sum")
            seen.append(run.metrics["train/tokens"])
    assert seen == [2, 5, 5]


def test_a_long_pass_is_reduced_whole_and_only_the_mean_is_weighted(tmp_path):
    values = [(step * 37) % 1009 for step in range(2000)]
    with Run(tmp_path, plugins=[]) as run:
        for value in run.train(values):
            log_every_way(run, value, weight=value % 3)
    mean = sum(value * (value % 3) for value in values) / sum(value % 3 for value in values)
    assert rows(tmp_path)[-1][3] == every_way(*values) | {"mean": mean}


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_nan_is_never_hidden_by_min_or_max(place, tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        for index in run.evaluate(range(3)):
            log_every_way(run, math.nan if index == place else index)
    assert all(math.isnan(run.metrics[f"val/{how}"]) for how in ("sum", "min", "max"))


def test_a_sum_of_integers_is_exact_until_it_outgrows_64_bits(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        for _ in run.train(range(4), accumulate=2):
            run.log({"flops": 2**61 + 1}, reduce="sum")
    assert [row[3]["flops"] for row in rows(tmp_path)] == [2**62 + 2, 2**62 + 2, 2.0**63]


@pytest.mark.parametrize("bad", ["avg", None, torch.sum, ["sum"]])
def test_an_unknown_reduce_is_refused(bad, tmp_path):
    with Run(tmp_path, plugins=[]) as run, pytest.raises(LogError, match="'mean', 'sum', 'last'"):
        run.log({"a": 1}, reduce=bad)
    assert rows(tmp_path) == []


@pytest.mark.parametrize(("first", "second"), [("mean", "sum"), ("sum", "mean"), ("min", "max")])
def test_a_name_keeps_one_reduce_in_each_phase(first, second, tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        for _ in run.train([0]):
            run.log({"a": 1}, reduce=first)
            with pytest.raises(LogError, match=f"'a' with reduce='{second}'.*reduce='{first}'"):
                run.log({"a": 5}, reduce=second)
        for _ in run.evaluate([0]):
            run.log({"a": 2}, reduce=second)
    assert [row[3] for row in rows(tmp_path)] == [{"a": 1}, {"a": 1}, {"a": 2}]


@pytest.mark.parametrize(("before", "after", "result"), [("mean", "sum", 7), ("max", "mean", 3.5)])
def test_a_resume_with_another_reduce_says_what_the_epoch_covers(
    before, after, result, tmp_path, caplog
):
    for how, stop in [(before, 2), (after, None)]:
        with Run(tmp_path, plugins=["checkpoint"], max_steps=stop) as run:
            for value in run.train([1, 2, 3, 4]):
                run.log({f"was_{before}": value}, reduce=how)
    assert run.metrics[f"epoch/was_{before}"] == result
    assert len(caplog.messages) == 1
    assert "another reduce before the resume" in caplog.text


NUMBERS = st.floats() | st.integers(-(2**63), 2**63 - 1) | st.just(0.1)
SHAPES = st.sampled_from([["ab"], ["ab", "c"], ["ab", "ba"], ["a", "ab", ""]])
WEIGHTS = st.sampled_from([[1], [1, 1.0], [0.3, 7], [0, 2], ["max"]])


@settings(max_examples=60)
@given(SHAPES, WEIGHTS, st.data())
def test_folding_by_column_gives_the_same_bits_as_folding_in_turn(shapes, weights, data):
    numbers = st.sampled_from(data.draw(st.lists(NUMBERS, min_size=1, max_size=4)))
    calls = st.sampled_from(shapes).flatmap(
        lambda names: st.fixed_dictionaries(dict.fromkeys(names, numbers))
    )
    entries = data.draw(
        st.lists(st.tuples(calls, st.sampled_from(weights)), min_size=20, max_size=30)
    )
    one_at_a_time, at_once = means.Means(), means.Means()
    for entry in entries:
        one_at_a_time.extend([entry])
        one_at_a_time.totals()
    at_once.extend(entries)
    assert repr(at_once.totals()) == repr(one_at_a_time.totals())


def test_numbers_that_are_still_on_their_device_are_folded(monkeypatch):
    monkeypatch.setattr("traincore._values.numbers.CudaCopy", SlowCopy)
    monkeypatch.setattr(SlowCopy, "synchronize", lambda self: None)
    folded = means.Means()
    for value in range(40):
        deferred = Deferred(torch.tensor(value))
        folded.extend([({"a": deferred}, 2), ({"b": deferred}, "sum"), ({"c": value}, deferred)])
    assert means.means_of(folded.totals()) == {"a": 19.5, "b": 780, "c": 79 / 3}
