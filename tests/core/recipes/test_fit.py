"""What `fit` does besides training, and what it refuses."""

import inspect
import re
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

import traincore
from support.fitting import Fitting, Points, bits, loss_fn
from support.pages import DOCS, run_page
from support.recording import Sink, rows
from support.training import CrashError, files_in

# Each epoch's last step is saved twice: before it has a score, and after.
RANKED = {"checkpoint": {"monitor": "val/score", "every_steps": 5}}


@pytest.fixture
def job():
    return Fitting()


def test_more_values_are_logged_and_outputs_reach_plugins(job, tmp_path):
    def with_more(model, batch):
        return loss_fn(model, batch) | {"size": len(batch[1]), "note": traincore.Text("hello")}

    sink, seen = Sink(), []
    with job.run(tmp_path, [sink]) as run:
        run.on("batch_end")(lambda batch: seen.append((dict(run.outputs), batch)))
        job.fit(run, loss_fn=with_more, epochs=1)
    assert [set(values) for *_, values in rows(tmp_path)] == [{"loss", "size"}] * 7
    assert run.metrics["val/size"] == (3 * 3 + 3 * 3 + 1 * 1) / 7
    assert run.metrics["epoch/size"] == (4 * 4 * 4 + 2 * 2) / 18
    assert sink.records[0].media["note"].text == "hello"
    assert len(seen) == 5 + 3
    for outputs, (_, y) in seen:
        assert torch.equal(outputs["target"], y)
        assert outputs["preds"].shape == (len(y), 3)
        assert not outputs["preds"].requires_grad


def test_a_collection_of_metrics_is_copied_and_left_as_it_was(job, tmp_path):
    metrics = MetricCollection({"accuracy": MulticlassAccuracy(3), "f1": MulticlassF1Score(3)})
    with job.run(tmp_path, []) as run:
        job.fit(run, metrics=metrics, epochs=1)
    assert {"val/accuracy", "val/f1", "epoch/accuracy", "epoch/f1"} <= set(run.metrics)
    assert not any(metric.update_called for metric in metrics.values())


def test_modes_and_gradients_suit_each_phase(job, tmp_path):
    seen = set()

    def watched(model, batch):
        seen.add((run.phase, model.training, model[1].training, torch.is_grad_enabled()))
        return loss_fn(model, batch)

    with job.run(tmp_path, []) as run:
        job.model.eval()  # as a pretrained model comes
        run.on("step_start")(lambda: run.batch == 0 and job.model[1].eval())
        job.fit(run, loss_fn=watched, evaluate_every=2)
    assert seen == {("train", True, False, True), ("val", False, False, False)}


def test_gradients_from_before_are_dropped(job, tmp_path):
    with job.run(tmp_path, []) as run:
        job.model[0].weight.grad = torch.ones(8, 3)
        result = job.fit(run)
    assert result == job.plain()[0]


def test_a_batch_samplers_sampler_is_told_the_epoch(job, tmp_path):
    sampler, told = DistributedSampler(Points(8), 1, 0), []
    sampler.set_epoch = told.append
    with job.run(tmp_path, []) as run:
        job.fit(run, train=DataLoader(Points(8), batch_sampler=BatchSampler(sampler, 4, False)))
    assert told == [0, 1, 2]


def test_what_state_holds_in_any_form_is_not_saved_twice(job, tmp_path):
    job.build()
    state = {"nets": nn.ModuleDict({"student": job.model}), "adam": job.optimizer}
    with traincore.Run(tmp_path, state=state, plugins=["checkpoint"]) as run:
        job.fit(run, model=torch.compile(job.model, backend="eager"), epochs=0)
    assert set(run.state) == {"nets", "adam"}


def test_another_model_in_state_is_left_alone(job, tmp_path):
    job.build()
    teacher = nn.Linear(1, 1)
    with traincore.Run(tmp_path, state={"model": teacher}, plugins=["checkpoint"]) as run:
        job.fit(run, epochs=1)
    assert (run.state["model"], run.state["model_2"]) == (teacher, job.model)


def test_max_steps_ends_it_with_an_evaluation(job, tmp_path):
    for _ in range(2):
        with job.run(tmp_path, max_steps=7) as run:
            job.fit(run)
        assert [row[0] for row in rows(tmp_path) if row[2] == "val"] == [5, 7]


# Devices. `meta` is the one other device that every machine has.


@pytest.fixture
def parameters_survive_a_move():
    """As they do between the CPU and a GPU."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


Pair = namedtuple("Pair", "x note")


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor


@pytest.mark.usefixtures("parameters_survive_a_move")
def test_device_moves_the_model_the_restored_optimizer_and_a_nested_batch(tmp_path):
    job = Fitting(in_state=("model", "optimizer"))
    with job.run(tmp_path) as run:
        job.fit(run, epochs=1)
    x, seen = torch.ones(2, 3), []
    batch = {"a": [x, (Pair(x, "text"),)], "b": UserDict(c=Sample(x)), "d": None}

    def look(model, batch):
        seen.append(batch)
        raise CrashError

    with pytest.raises(CrashError), job.run(tmp_path) as run:
        job.fit(run, loss_fn=look, train=[batch] * 5, device="meta")
    [got] = seen
    first, (pair,) = got["a"]
    moments = [state["exp_avg"] for state in job.optimizer.state.values()]
    weights = job.model.parameters()
    assert len(moments) == 6
    assert all(each.is_meta for each in [first, pair.x, got["b"]["c"].x, *moments, *weights])
    assert (pair.note, type(got["b"]), got["d"]) == ("text", UserDict, None)
    assert batch["a"][0] is batch["b"]["c"].x is x


def test_a_move_that_replaces_the_parameters_is_refused(job, tmp_path):
    refusal = pytest.raises(traincore.ConfigError, match="none of the model's parameters")
    with refusal, job.run(tmp_path, []) as run:
        job.fit(run, device="meta")


# load_best


def best_in_epoch(run, best):
    return lambda model, batch: loss_fn(model, batch) | {"score": abs(run.epoch - best)}


@pytest.mark.parametrize("best", [0, 1, 2])
def test_load_best_leaves_the_best_weights_and_keeps_the_last_checkpoint(best, job, tmp_path):
    (expected, *_), _ = Fitting(epochs=best + 1).plain()
    (last, *_), _ = job.plain()
    for _ in range(2):  # the finished run gives the same
        with job.run(tmp_path, RANKED) as run:
            job.fit(run, loss_fn=best_in_epoch(run, best), load_best=True)
        assert bits(job.model) == expected
        traincore.load(tmp_path, {"model": job.model})
        assert bits(job.model) == last


def test_the_last_weights_stay_by_default(job, tmp_path):
    with job.run(tmp_path, RANKED) as run:
        result = job.fit(run, loss_fn=best_in_epoch(run, 0))
    assert result == job.plain()[0]


def test_with_an_average_the_best_weights_are_those_that_were_scored(tmp_path):
    (_, expected, _), _ = Fitting({"average_decay": 0.8}, epochs=2).plain()
    job = Fitting({"average_decay": 0.8})
    with job.run(tmp_path, RANKED) as run:
        job.fit(run, loss_fn=best_in_epoch(run, 1), load_best=True)
    assert bits(job.model) == expected
    traincore.load(tmp_path, {"average": job.build().model}, "best")
    assert bits(job.model) == expected


def test_load_best_after_an_early_stop(job, tmp_path):
    (expected, *_), _ = Fitting(epochs=2).plain()
    plugins = RANKED | {"early-stopping": {"monitor": "val/score", "patience": 2}}
    for _ in range(2):
        with job.run(tmp_path, plugins) as run:
            job.fit(run, loss_fn=best_in_epoch(run, 1), load_best=True, epochs=9)
        assert (run.outcome, run.step, bits(job.model)) == ("stopped", 20, expected)


@pytest.mark.parametrize("plugins", [[], ["checkpoint"]])
def test_load_best_with_nothing_to_rank_by_is_refused_at_once(plugins, job, tmp_path):
    refusal = pytest.raises(traincore.ConfigError, match=r"load_best needs.*monitor")
    with refusal, job.run(tmp_path, plugins) as run:
        job.fit(run, load_best=True)
    assert run.step == 0


# Dry runs


def test_dry_batches_takes_a_few_of_each_loader_once(job, tmp_path):
    phases = []
    with job.run(tmp_path) as run:
        run.on("batch_end")(lambda: phases.append(run.phase))
        job.fit(run, dry_batches=2, evaluate_every=100)
    assert phases == ["train", "train", "val", "val"]
    assert (run.outcome, run.outcome.reason) == ("stopped", "a dry run")


def test_overfit_steps_learns_one_batch_that_loss_fn_may_take_apart(job, tmp_path):
    seen = []

    def destructive(model, batch):
        y, x = batch.pop(), batch.pop()
        seen.append(x)
        return loss_fn(model, (x, y))

    with job.run(tmp_path) as run:
        job.fit(run, loss_fn=destructive, overfit_steps=60, accumulate=4)
    assert run.step == 60
    assert [x.tolist() for x in seen] == [seen[0].tolist()] * 61
    assert run.metrics["val/loss"] < 0.05 < rows(tmp_path)[0][3]["loss"]


@pytest.mark.parametrize("option", ["dry_batches", "overfit_steps"])
def test_a_dry_run_leaves_nothing_to_resume(option, job, tmp_path):
    with job.run(tmp_path, {"checkpoint": {"every_steps": 1, "monitor": "val/loss"}}) as run:
        run.on("step_end")(lambda: run.request_checkpoint())
        job.fit(run, load_best=True, **{option: 3})
    assert run.checkpoints() == []
    with job.run(tmp_path) as run:
        result = job.fit(run)
    assert not run.resumed
    assert result == job.plain()[0]
    assert [row[0] for row in rows(tmp_path) if row[2] == "train"] == list(range(1, 16))


def test_a_dry_run_does_not_touch_a_run_with_checkpoints(job, tmp_path):
    with job.run(tmp_path) as run:
        job.fit(run, epochs=1)
    before = files_in(tmp_path / "checkpoints"), rows(tmp_path)
    with pytest.raises(traincore.ConfigError, match="another folder"), job.run(tmp_path) as run:
        job.fit(run, dry_batches=1)
    assert (files_in(tmp_path / "checkpoints"), rows(tmp_path)) == before


# Mistakes


class Empty:
    def __iter__(self):
        return iter(())


def scheduler_of(kind, *arguments):
    return kind(torch.optim.SGD([nn.Parameter(torch.ones(1))]), *arguments)


STEPPED = scheduler_of(lr_scheduler.StepLR, 1)
PLATEAU = scheduler_of(lr_scheduler.ReduceLROnPlateau)
ACCURACY = MulticlassAccuracy(3)
BEFORE_ANY_STEP = [
    ({"model": "resnet"}, "model must be a torch.nn.Module, but it is a str"),
    ({"optimizer": torch.optim.Adam}, "optimizer must be a torch.optim.Optimizer"),
    ({"optimizer": STEPPED.optimizer}, "none of the model's parameters"),
    ({"loss_fn": "mse"}, "loss_fn must be a function"),
    ({"loss_fn": nn.MSELoss()}, "loss_fn is a MSELoss, but it is called with the model"),
    ({"train": None}, "train must be an iterable of batches"),
    ({"train": []}, "train gave no batches"),
    ({"train": Empty()}, "train gave no batches"),
    ({"train": Empty(), "dry_batches": 1}, "train gave no batches"),
    ({"train": DataLoader(Points(3), 4, drop_last=True)}, "drop_last"),
    ({"train": (batch for batch in [])}, "train is a generator"),
    ({"val": DataLoader([])}, "val gave no batches"),
    ({"val": (batch for batch in [])}, "val is a generator"),
    ({"epochs": 1.5}, "epochs must be a whole number"),
    ({"accumulate": 0}, "accumulate must be a whole number, 1 or more"),
    ({"evaluate_every": 0}, "evaluate_every must be a whole number"),
    ({"evaluate_every": 2, "val": None}, "evaluate_every needs validation data"),
    ({"clip_norm": float("nan")}, "clip_norm must be a number above 0"),
    ({"average_decay": 1}, "average_decay must be a number above 0 and below 1"),
    ({"device": "gpu"}, "device='gpu' cannot be used"),
    ({"device": "cuda:99"}, "device='cuda:99' cannot be used"),
    ({"precision": 16}, 'precision must be "bf16", "fp16" or None, but it is 16'),
    ({"scheduler": "cosine"}, "scheduler must be a learning-rate scheduler"),
    ({"schedule_on": "step"}, "has no scheduler"),
    ({"scheduler": STEPPED, "schedule_on": "batch"}, "but it is 'batch'"),
    ({"scheduler": STEPPED, "schedule_on": "val/loss"}, "StepLR takes no metric"),
    ({"scheduler": PLATEAU}, "ReduceLROnPlateau steps on a metric"),
    ({"scheduler": PLATEAU, "schedule_on": "val/loss", "val": None}, "needs validation data"),
    ({"metrics": [ACCURACY]}, "metrics must be a mapping"),
    ({"metrics": {"top": "accuracy"}}, "metrics['top'] is 'accuracy', which is no metric"),
    ({"metrics": {"top": MulticlassAccuracy}}, "which is no metric"),
    ({"dry_batches": True}, "dry_batches must be a whole number"),
    ({"dry_batches": 1, "overfit_steps": 1}, "Choose one"),
]
AT_THE_FIRST_BATCH = [
    ({"loss_fn": lambda m, b: m(b[0]).sum(1)}, "a loss of shape (4,). Reduce it to a scalar"),
    ({"loss_fn": lambda m, b: None}, "returned None as the loss"),
    ({"loss_fn": lambda m, b: (m(b[0]).sum(), b[1])}, "returned a tuple as the loss"),
    ({"loss_fn": lambda m, b: {"mse": m(b[0]).sum()}}, 'a mapping with no "loss"'),
    ({"loss_fn": lambda m, b: m(b[0]).sum().item()}, "a loss that has no gradient"),
    ({"loss_fn": lambda m, b: loss_fn(m, b) | {"logits": m(b[0])}}, "Cannot log 'logits'"),
    ({"loss_fn": lambda m, b: m(b[0]).sum(), "metrics": {"top": ACCURACY}}, "'top' has nothing"),
    ({"metrics": {"loss": ACCURACY}}, "'loss' is in metrics and in loss_fn's result"),
]
AT_THE_FIRST_EVALUATION = [
    ({"val": Empty()}, "The loader of 'val' gave no batches"),
    ({"scheduler": PLATEAU, "schedule_on": "val/los"}, "never logged. Did you mean 'val/loss'?"),
]


@pytest.mark.parametrize(
    ("changes", "message", "step"),
    [
        pytest.param(changes, message, step, id=message[:40])
        for step, cases in {
            0: BEFORE_ANY_STEP,
            1: AT_THE_FIRST_BATCH,
            5: AT_THE_FIRST_EVALUATION,
        }.items()
        for changes, message in cases
    ],
)
def test_a_mistake_is_named_as_soon_as_it_can_be(changes, message, step, job, tmp_path):
    refusal = pytest.raises(traincore.TraincoreError, match=re.escape(message))
    with refusal, job.run(tmp_path, []) as run:
        job.fit(run, **changes)
    assert run.step == step


def test_an_average_of_half_precision_weights_is_refused(job, tmp_path):
    refusal = pytest.raises(traincore.ConfigError, match=r"0\.weight is torch\.bfloat16")
    with refusal, job.run(tmp_path, []) as run:
        job.fit(run, model=job.model.bfloat16(), average_decay=0.999)


def test_a_run_must_be_open(job, tmp_path):
    with pytest.raises(traincore.ConfigError, match=r"run must be a traincore\.Run"):
        job.build().fit(tmp_path)
    with pytest.raises(traincore.ConfigError, match="not open"):
        job.fit(job.run(tmp_path))


# The manual


def test_load_best_does_not_take_a_wrapper_for_the_store(tmp_path):
    class SaveTimer:
        @traincore.hookimpl(wrapper=True)
        def save_checkpoint(self):
            return (yield)

    def loss_fn(model, x):
        return (model(x) - 1).square().mean()

    model, batches = torch.nn.Linear(1, 1), [torch.ones(2, 1)]
    optimizer = torch.optim.SGD(model.parameters(), lr=2)  # it diverges, so the first is the best
    plugins = [SaveTimer(), {"checkpoint": {"monitor": "val/loss"}}]
    with traincore.Run(tmp_path, plugins=plugins) as run:
        traincore.fit(run, model, optimizer, loss_fn, batches, batches, epochs=3, load_best=True)
    best = traincore.load(tmp_path, which="best")
    assert best.step == 1
    assert torch.equal(model.weight, best.state["model"]["weight"])


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("fit.md")
    assert traincore.load("runs/simple").metrics["val/loss"] < 0.3
    assert traincore.load("runs/full", which="best").metrics["val/accuracy"] > 0.9
    assert traincore.read_run("runs/dry").status == "stopped"


def test_the_manual_lists_every_option_with_its_default():
    parameters = inspect.signature(traincore.fit).parameters.values()
    options = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty]
    listed = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", (DOCS / "fit.md").read_text(), re.M)
    assert listed == [(p.name, repr(p.default).replace("'", '"')) for p in options]
