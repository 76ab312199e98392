import math
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_score, roc_auc_score

import traincore
from support.fake_cuda import OnDevice, SlowCopy
from support.recording import Sink, rows
from traincore import LogError, Run


def test_each_phase_makes_its_record(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        run.log({"size": 7})
        for _ in run.epochs(1):
            for x, weight in run.train(
                [(1.0, 1), (4.0, 2), (None, 0), (None, 0), (8.0, 5)], accumulate=2
            ):
                run.log({} if x is None else {"loss": x}, weight=weight)
            assert run.metrics["epoch/loss"] == 49 / 8
            for x in run.evaluate([1.0, 3.0], "test"):
                run.log({"loss": x}, weight=x)
            run.log({"lr": 0.5})
    assert rows(tmp_path) == [
        (0, 0, "run", {"size": 7}),
        (1, 0, "train", {"loss": 3.0}),
        (3, 0, "train", {"loss": 8.0}),
        (3, 0, "test", {"loss": 2.5}),
        (3, 0, "epoch", {"loss": 49 / 8, "lr": 0.5}),
    ]
    assert [record.number for record in traincore.history(tmp_path)] == [1, 2, 3, 4, 5]
    assert run.metrics == {
        "run/size": 7,
        "train/loss": 8.0,
        "test/loss": 2.5,
        "epoch/loss": 49 / 8,
        "epoch/lr": 0.5,
    }


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.floats(0, 1e6), st.integers(1, 99)), min_size=1),
    st.sampled_from([1, 200]),
)
def test_means_agree_with_exact_arithmetic(tmp_path_factory, pairs, repeats):
    exact = sum(Fraction(x) * weight for x, weight in pairs) / sum(weight for _, weight in pairs)
    with Run(tmp_path_factory.mktemp("run"), plugins=[]) as run:
        for loop in (run.train, run.evaluate):
            for x, weight in loop(pairs * repeats):
                run.log({"x": x}, weight=weight)
    assert run.metrics["val/x"] == run.metrics["epoch/x"] == pytest.approx(float(exact), rel=1e-11)


def test_an_empty_batchs_nan_does_not_reach_the_mean(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        for x, weight in run.evaluate([(math.nan, 0), (2.0, torch.tensor(3)), (math.nan, 0)]):
            run.log({"x": x}, weight=weight)
    assert run.metrics["val/x"] == 2


def test_every_kind_of_number_comes_back_exactly(tmp_path):
    logged = {
        "big": (2**62 + 1, 2**62 + 1),
        "huge": (10**30, 1e30),
        "flag": (True, 1),
        "numpy": (np.float32(0.1), float(np.float32(0.1))),
        "array": (np.array([[3]]), 3),
        "tensor": (torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True), 0.5),
        "infinite": (-math.inf, -math.inf),
    }
    with Run(tmp_path, plugins=[]) as run:
        run.log({name: given for name, (given, _) in logged.items()})
    (record,) = traincore.history(tmp_path)
    assert repr(dict(record.values)) == repr({name: out for name, (_, out) in logged.items()})
    with pytest.raises(TypeError):
        record.values["big"] = 0


def test_values_are_as_of_the_call_and_no_step_waits_for_the_device(tmp_path, monkeypatch):
    waiting = []  # the threads that have waited for the device
    monkeypatch.setattr("traincore._values.numbers.CudaCopy", SlowCopy)
    monkeypatch.setattr(SlowCopy, "synchronize", lambda _: waiting.append(threading.get_ident()))
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        for total in (torch.zeros(()), torch.zeros(()).as_subclass(OnDevice)):
            for _ in run.train(range(3)):
                total += 1
                run.log({"total": total}, weight=total)
                total += 1
                assert threading.get_ident() not in waiting
    assert waiting
    assert [values["total"] for *_, values in rows(tmp_path)] == [1, 3, 5, 35 / 9] * 2


def test_hooks_read_and_extend_their_records(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        run.on("step_end")(lambda run, metrics: run.log({"b": metrics["train/a"] + metrics["a"]}))
        run.on("step_end")(lambda run: run.log({"c": run.metrics["train/b"]}))
        run.on("evaluation_finishing")(lambda run: run.log({"bleu": 30}))
        run.on("epoch_end")(lambda run, metrics: run.log({"d": metrics["epoch/c"]}))
        for _ in run.epochs(1):
            for _ in run.train([0]):
                run.log({"a": 1})
            list(run.evaluate([0]))
    assert [values for *_, values in rows(tmp_path)] == [
        {"a": 1, "b": 2, "c": 2},
        {"bleu": 30},
        {"a": 1, "b": 2, "c": 2, "d": 2},
    ]
    with pytest.raises(KeyError, match="Did you mean 'val/bleu'"):
        run.metrics["val/blue"]


def test_media_arrive_with_their_pass_and_stay_out_of_the_journal(tmp_path):
    sink, text = Sink(), traincore.Text("hello")
    with Run(tmp_path, plugins=[sink]) as run:
        for x in run.evaluate([1.0, 2.0]):
            run.log({"x": x} | ({"note": text} if run.batch == 0 else {}))
    (record,) = sink.records
    assert (record.values, record.scalars) == ({"x": 1.5, "note": text}, {"x": 1.5})
    assert rows(tmp_path) == [(0, 0, "val", {"x": 1.5})]


@pytest.mark.parametrize(
    ("values", "weight", "message"),
    [
        ({"a": "0.5"}, 1, "'a'.*traincore.Text"),
        ({"a": None}, 1, "'a'.*Leave the name out"),
        ({"a": torch.ones(2, 3)}, 1, r"'a'.*shape \(2, 3\)"),
        ({"a": np.ones(2)}, 1, r"'a'.*shape \(2,\)"),
        ({"a": torch.tensor(1j)}, 1, "'a'.*no real number"),
        ({"a": {"b": 1}}, 1, "'a'.*Flatten"),
        ({"a": 10**400}, 1, "'a'.*too large"),
        ({3: 1}, 1, "must be text"),
        ({"": 1}, 1, "must be text"),
        ({"a" * 257: 1}, 1, "over 256"),
        ({"\ud800": 1}, 1, "a character"),
        ({f"m{i}": 1 for i in range(10_001)}, 1, "10,000 names"),
        ({"a": 1}, -1, "weight"),
        ({"a": 1}, math.nan, "weight"),
        (0.5, 1, "takes a mapping"),
    ],
)
def test_what_cannot_be_logged_is_refused_whole(values, weight, message, tmp_path):
    if isinstance(values, dict):
        values = {"good": 1, **values}
    with Run(tmp_path, plugins=[]) as run, pytest.raises(LogError, match=message):
        run.log(values, weight)
    assert rows(tmp_path) == []


def train_with_metrics(folder, stop_at=None):
    torch.manual_seed(0)
    batches = [(torch.rand(8), torch.randint(2, (8,))) for _ in range(5)]
    auroc = torchmetrics.AUROC("binary")
    both = torchmetrics.MetricCollection(
        {"p": torchmetrics.Precision("binary"), "r": torchmetrics.Recall("binary")}
    )
    with Run(folder, plugins=["checkpoint"], max_steps=stop_at) as run:
        for _ in run.epochs(2):
            for batch in run.train(batches):
                auroc(*batch)
                both.update(*batch)
                run.log({"auroc": auroc, "both": both})
            for batch in run.evaluate(batches[:2]):
                auroc.update(*batch)
                run.log({"auroc": auroc})
    return batches


def test_torchmetrics_are_computed_over_their_pass_and_then_reset(tmp_path):
    batches = train_with_metrics(tmp_path)
    scores, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    expected = {
        "epoch": roc_auc_score(labels, scores),
        "val": roc_auc_score(labels[:16], scores[:16]),
    }
    for step, _, phase, values in rows(tmp_path):
        batch_scores, batch_labels = batches[(step - 1) % 5]
        wanted = expected.get(phase) or roc_auc_score(batch_labels, batch_scores)
        assert values["auroc"] == pytest.approx(wanted)
    assert rows(tmp_path)[-1][3]["both/p"] == pytest.approx(precision_score(labels, scores > 0.5))


def test_torchmetrics_span_a_resume(tmp_path, caplog):
    train_with_metrics(tmp_path / "unbroken")
    for stop_at in (1, 2, 5, 8, None):
        train_with_metrics(tmp_path / "resumed", stop_at)
    assert rows(tmp_path / "resumed") == rows(tmp_path / "unbroken")
    assert not caplog.messages


def test_latest_values_and_means_are_right_at_every_step_of_a_long_pass(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        for x in run.train(range(700)):
            if x:
                assert dict(run.metrics) == {"train/x": x - 1, "train/rare": (x - 1) // 300 * 300}
            run.log({"x": x} | ({} if x % 300 else {"rare": x}))
    assert (run.metrics["epoch/x"], run.metrics["epoch/rare"]) == (349.5, 300)
