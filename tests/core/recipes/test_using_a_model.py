"""`evaluate`, `predict`, `measure_latency` and `seed`."""

import random
import re
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, log_loss
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassF1Score

import traincore
from support.fitting import bits, loss_fn
from support.pages import run_page
from support.recording import Sink, rows
from traincore._recipes import latency

X = torch.linspace(-9, 9, 33).reshape(11, 3).cos()
Y = torch.arange(11) % 3
LOADER = DataLoader(TensorDataset(X, Y), batch_size=4)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))


@pytest.fixture(params=["alone", "in a run"])
def maybe_run(request, tmp_path):
    if request.param == "alone":
        yield None
    else:
        with traincore.Run(tmp_path, plugins=[]) as run:
            yield run


@torch.no_grad()
def logits_of(model):
    return model.eval()(X)


def on_inputs(model, batch):
    return model(batch[0])


# evaluate


def test_evaluate_agrees_with_scikit_learn_over_uneven_batches(model, maybe_run):
    metrics = {"f1": MulticlassF1Score(3), "all": MetricCollection({"f1": MulticlassF1Score(3)})}
    scores = traincore.evaluate(model, loss_fn, LOADER, metrics=metrics, run=maybe_run)
    logits = logits_of(model)
    f1 = f1_score(Y, logits.argmax(1), average="macro")
    loss = log_loss(Y, logits.double().softmax(1))
    assert scores == pytest.approx({"loss": loss, "f1": f1, "all/f1": f1})


def test_evaluate_takes_weights_media_and_no_loss(model, maybe_run):
    def score(model, batch):
        value, weight = batch
        return {"value": value, "weight": torch.tensor(weight), "note": traincore.Text("hello")}

    batches = [(1.0, 1), (float("nan"), 0), (np.float32(5), 3)]
    assert traincore.evaluate(model, score, batches, run=maybe_run) == {"value": 4.0}


def test_a_metric_that_loss_fn_updates_starts_afresh_in_each_evaluation(model, maybe_run):
    f1 = MulticlassF1Score(3, average="micro")

    def score(model, batch):
        f1.update(*batch)
        return {"f1": f1}

    for guesses, expected in ((Y, 1), ((Y + 1) % 3, 0)):
        assert traincore.evaluate(model, score, [(guesses, Y)], run=maybe_run) == {"f1": expected}


def test_the_result_has_nothing_of_an_earlier_evaluation(model, maybe_run):
    first, second = (
        traincore.evaluate(model, lambda *_, name=name: {name: 1}, LOADER, run=maybe_run)
        for name in "ab"
    )
    assert (first, second) == ({"a": 1}, {"b": 1})


def test_in_a_run_it_is_a_pass_that_plugins_see_and_add_to(model, tmp_path):
    with traincore.Run(tmp_path, plugins=["csv"]) as run:
        run.on("batch_end")(lambda: run.log({"size": len(run.outputs["target"])}))
        scores = traincore.evaluate(model, loss_fn, LOADER, run=run, name="holdout")
    assert scores["size"] == 11 / 3
    assert rows(tmp_path) == [(0, 0, "holdout", scores)]
    assert ",holdout," in (tmp_path / "metrics.csv").read_text()


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.ones(n, 7),
        lambda n: np.ones((n, 7)),
        lambda n: {"ids": {"a": torch.ones(n, 7)}, "temperature": torch.tensor(1.0), "name": "a"},
        lambda n: [("source",) * n, ["target"] * n],
        lambda n: [{"images": torch.ones(n, 2)}],
        lambda n: (pack_sequence([torch.ones(7)] * n), torch.ones(n)),
    ],
)
def test_a_batchs_size_is_found_in_any_usual_shape(make, model, caplog):
    values = iter([10.0, 20.0])
    scores = traincore.evaluate(model, lambda *_: next(values), [make(4), make(1)])
    assert scores == {"loss": 12.0}
    assert not caplog.messages


@pytest.mark.parametrize(
    ("batch", "found"),
    [((torch.ones(9, 3), torch.ones(2)), "sizes [2, 9]"), (SimpleNamespace(), "no tensor")],
)
def test_a_size_that_is_in_doubt_gets_one_warning(batch, found, model, caplog):
    traincore.evaluate(model, lambda *_: 1.0, [batch] * 3)
    [warning] = caplog.messages
    assert found in warning
    assert '"weight"' in warning


@pytest.mark.parametrize(
    ("score", "loader", "message"),
    [
        (loss_fn, [], "loader gave no batches"),
        (loss_fn, iter([]), "gave no batches"),
        (loss_fn, 5, "loader must be an iterable"),
        (on_inputs, LOADER, "a loss of shape (4, 3)"),
        (lambda m, b: {"logits": m(b[0])}, LOADER, "'logits'"),
        (lambda m, b: {"word": "one"}, LOADER, "'word'"),
        (lambda m, b: {"loss": 1, "weight": -1}, LOADER, "weight is -1"),
    ],
)
def test_evaluate_names_a_mistake(score, loader, message, model, maybe_run):
    with pytest.raises(traincore.TraincoreError, match=re.escape(message)):
        traincore.evaluate(model, score, loader, run=maybe_run)
    assert model.training


# All three


USES = {
    "evaluate": lambda model, f, **options: traincore.evaluate(model, f, LOADER, **options),
    "predict": lambda model, f, **options: traincore.predict(model, LOADER, f, **options),
    "latency": lambda model, f, **options: traincore.measure_latency(model, LOADER, f, **options),
}


@pytest.mark.parametrize("use", USES)
def test_the_model_runs_as_for_inference_and_is_left_as_it_was(use, model):
    seen = set()

    def watched(model, batch):
        logits = model(batch[0])
        seen.add((model[2].training, logits.requires_grad, logits.dtype))
        return logits.mean()

    model[0].eval()
    before = bits(model), [module.training for module in model.modules()]
    USES[use](model, watched, precision="bf16")
    assert seen == {(False, False, torch.bfloat16)}
    assert (bits(model), [module.training for module in model.modules()]) == before


@pytest.mark.parametrize("use", USES)
def test_device_moves_the_model_and_the_batches(use, model, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    seen = set()
    USES[use](model, lambda m, batch: seen.add(m(batch[0]).device.type) or 1.0, device="meta")
    assert seen == {"meta"}


@pytest.mark.parametrize("use", USES)
def test_run_must_be_a_run(use, model):
    with pytest.raises(traincore.ConfigError, match=r"run must be a traincore\.Run"):
        USES[use](model, on_inputs, run="runs/test")


# predict


@pytest.mark.parametrize(
    "inputs",
    [X, (X,), [X], {"input": X}, DataLoader(X, 4), DataLoader(TensorDataset(X), 4), "iterator"],
)
def test_predict_takes_one_input_or_a_loader(inputs, model, maybe_run):
    inputs = iter(X.split(4)) if isinstance(inputs, str) else inputs
    torch.testing.assert_close(traincore.predict(model, inputs, run=maybe_run), logits_of(model))


Guess = namedtuple("Guess", "label word")


def test_outputs_of_any_shape_are_joined_in_order(model, maybe_run):
    def forward(model, batch):
        y = batch[1]
        return {
            "guess": Guess(y, [str(each) for each in y.tolist()]),
            "array": y.numpy(),
            "ragged": y[:, None].repeat(1, len(y)),
            "per batch": len(y),
            "sum": y.sum(),
        }

    result = traincore.predict(model, LOADER, forward, run=maybe_run)
    labels = Y.tolist()
    assert result["guess"].label.tolist() == result["array"].tolist() == labels
    assert result["guess"].word == [str(each) for each in labels]
    assert [row.tolist() for row in result["ragged"]] == [
        [label] * (4 if index < 8 else 3) for index, label in enumerate(labels)
    ]
    assert (result["per batch"], result["sum"].tolist()) == ([4, 4, 3], [3, 4, 3])


def test_predictions_reach_plugins(model, tmp_path):
    sink, seen = Sink(), []
    with traincore.Run(tmp_path, plugins=[sink]) as run:
        run.on("batch_end")(lambda: seen.extend(run.outputs["preds"].tolist()))
        labels = traincore.predict(
            model, DataLoader(X.repeat(2, 1), 4), lambda m, x: m(x).argmax(1), run=run
        )
    assert seen == labels.tolist() == logits_of(model).argmax(1).tolist() * 2
    [record] = sink.records
    assert record.values["predict/count"] == 22
    assert [row[0] for row in record.values["predict/first"].rows] == seen[:16]


@pytest.mark.parametrize("width", [1, 3])
def test_a_last_batch_of_one_that_lost_its_axis_is_refused(width):
    with pytest.raises(traincore.ConfigError, match=r"cannot be joined.*squeeze\(-1\)"):
        traincore.predict(nn.Linear(3, width), DataLoader(X, 5), lambda m, x: m(x).squeeze())


def test_predict_names_a_mistake(model):
    with pytest.raises(traincore.ConfigError, match="inputs gave no batches"):
        traincore.predict(model, DataLoader([]))
    with pytest.raises(traincore.ConfigError, match="forward must be a function"):
        traincore.predict(model, X, "cpu")
    with pytest.raises(TypeError, match="forward=lambda"):
        traincore.predict(model, LOADER)


# measure_latency


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test says so."""
    clock = SimpleNamespace(now=0, queued=0)
    monkeypatch.setattr(latency, "perf_counter", lambda: clock.now)
    return clock


def test_latency_leaves_out_the_warm_up_and_the_loading(model, clock, tmp_path):
    def loader():
        for seconds in [500, 500, *range(101, 0, -1), 500]:
            clock.now += 1000
            yield seconds

    def forward(model, seconds):
        clock.now += seconds

    with traincore.Run(tmp_path, plugins=[]) as run:
        result = traincore.measure_latency(
            model, loader(), forward, warmup=2, repeats=101, limit=25, run=run
        )
    assert result.seconds == tuple(range(101, 0, -1))
    assert [result.percentile(n) for n in (0, 12.5, 100)] == [1, 13.5, 101]
    figures = {"mean": 51, "p50": 51, "p90": 91, "p95": 96, "p99": 100}
    figures["share_under_limit"] = 25 / 101
    assert dict(run.metrics) == pytest.approx({f"run/latency/{k}": v for k, v in figures.items()})


def test_latency_waits_for_the_device_around_each_call(model, clock, monkeypatch):
    def synchronize(device):
        clock.now, clock.queued = clock.now + clock.queued, 0

    def forward(model, batch):
        clock.queued += 3

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    clock.queued = 1000
    result = traincore.measure_latency(model, X, forward, warmup=0, repeats=2, device="meta")
    assert result.seconds == (3, 3)


def test_latency_of_a_real_model_on_a_short_loader(model):
    result = traincore.measure_latency(model, LOADER, on_inputs, repeats=20)
    assert len(result.seconds) == 20
    assert min(result.seconds) > 0
    assert result.share_under_limit is None


def test_latency_reads_well():
    assert repr(traincore.Latency(seconds=(0.001, 0.003), limit=0.002)) == (
        "<Latency of 2 calls: mean 2 ms, p50 2 ms, p90 2.8 ms, p95 2.9 ms, p99 2.98 ms, "
        "50.0% under 2 ms>"
    )


@pytest.mark.parametrize(
    "bad", [{"repeats": 0}, {"warmup": -1}, {"limit": 0}, {"inputs": range(0)}]
)
def test_measure_latency_names_a_mistake(bad, model):
    with pytest.raises(traincore.ConfigError, match=next(iter(bad))):
        traincore.measure_latency(model, **{"inputs": X} | bad)


# seed


@pytest.mark.parametrize("n", [0, np.int64(7), 2**32 - 1])
def test_seed_seeds_each_generator(n):
    traincore.seed(n)
    assert random.random() == random.Random(int(n)).random()
    assert np.random.rand() == np.random.RandomState(n).rand()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(int(n)))


@pytest.mark.parametrize("n", [-1, 2**32, 1.5, "1", None])
def test_a_bad_seed_is_refused(n):
    with pytest.raises(traincore.ConfigError, match="The seed must be"):
        traincore.seed(n)


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page("using-a-model.md")
    assert page["scores"]["accuracy"] == 1
    assert page["labels"].tolist() == [0, 1, 1, 0]
    logged = {name for *_, values in rows("runs/words-test") for name in values}
    assert {"loss", "predict/count", "latency/p99"} <= logged
