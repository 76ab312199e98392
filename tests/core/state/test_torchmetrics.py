"""torchmetrics objects across a resume: in the state, inside a model, or only logged."""

import pytest
import torch
import torchmetrics as tm
from torch import nn
from torchmetrics import classification, wrappers

import traincore

pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method", "ignore:No positive")


class Errors(tm.Metric):
    """Does not set `full_state_update`, as most that users write do not."""

    def __init__(self, persistent=False):
        super().__init__()
        self.add_state("total", torch.zeros(()), "sum", persistent=persistent)
        self.add_state("worst", [], None)

    def update(self, preds, target):
        self.total += (preds - target).abs().sum()
        self.worst.append((preds - target).abs().max())

    def compute(self):
        return self.total + torch.stack(self.worst).median()


class TwoColumns(tm.MeanSquaredError):
    def update(self, preds, target):
        super().update(preds.reshape(-1, 2), target.reshape(-1, 2))


def grouped():
    kinds = (
        classification.BinaryPrecision,
        classification.BinaryRecall,
        classification.BinaryAUROC,
    )
    return tm.MetricCollection(
        [kind() for kind in kinds] + [classification.BinaryAveragePrecision()]
    )


def with_wrapper():
    each = wrappers.ClasswiseWrapper(TwoColumns(num_outputs=2))
    return tm.MetricCollection({"each": each, "errors": Errors()})


MERGING = {
    "lists": classification.BinaryAUROC,
    "own": Errors,
    "persistent": lambda: Errors(persistent=True),
    "groups": grouped,
    "wrapper": with_wrapper,
    "window": lambda: wrappers.Running(tm.MeanSquaredError(), 2),
    "composed": lambda: tm.MeanSquaredError() + tm.MeanAbsoluteError(),
}
NOT_MERGING = {
    "pearson": tm.PearsonCorrCoef,
    "min and max": lambda: wrappers.MinMaxMetric(tm.MeanSquaredError()),
}
EVERY = MERGING | NOT_MERGING
KILLS = [[1, 3, 4, "end 1", 7]]


def batch():
    return torch.rand(8), torch.arange(8) % 2


def logging(make, where, call="update"):
    def script(job):
        metric = make()
        state = {"state": {"m": metric}, "model": {"m": nn.ModuleList([metric])}, "nowhere": {}}
        with job.run(**state[where]) as run:
            for _ in run.epochs(3):
                for _ in run.train(range(3)):
                    preds, target = batch()
                    is_pearson = isinstance(metric, tm.PearsonCorrCoef)
                    getattr(metric, call)(preds, target.float() if is_pearson else target)
                    run.log({"m": metric, "again": metric})

    return script


@pytest.mark.parametrize("kind", EVERY)
def test_a_metric_in_the_state_that_is_never_reset(kind, assert_exact):
    def script(job):
        metric = EVERY[kind]()
        with job.run(metric=metric) as run:

            def update():
                preds, target = batch()
                metric.update(preds, target.float() if kind == "pearson" else target)

            for _ in run.epochs(3):
                update()
                for _ in run.train(range(3)):
                    update()
                    result = metric.compute()
                    run.log(result if isinstance(result, dict) else {"m": result})

    assert_exact(script, KILLS)


@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("kind", MERGING)
def test_a_logged_metric(kind, call, assert_exact):
    assert_exact(logging(MERGING[kind], "nowhere", call), [[1, 2, 4, "end 1"]])


@pytest.mark.parametrize("where", ["state", "model"])
@pytest.mark.parametrize("kind", ["persistent", "groups", *NOT_MERGING])
def test_a_logged_metric_that_is_also_saved_counts_each_batch_once(kind, where, assert_exact):
    assert_exact(logging(EVERY[kind], where), KILLS)


@pytest.mark.parametrize("kind", NOT_MERGING)
def test_a_logged_metric_that_cannot_be_merged_is_named(kind, start, caplog):
    start(logging(NOT_MERGING[kind], "nowhere"), 1)
    start(logging(NOT_MERGING[kind], "nowhere"))
    assert "Put the metric in the run's state" in caplog.text


@pytest.mark.parametrize("in_state", [False, True])
def test_members_that_agree_on_the_first_resumed_batch_stay_apart(in_state, assert_exact):
    def script(job):
        metrics = tm.MetricCollection({f"{t}": tm.Accuracy("binary", t / 10) for t in (3, 7)})
        with job.run(**{"m": metrics} if in_state else {}) as run:
            for preds in run.train([0.5, 0.9, 0.5, 0.5]):
                metrics.update(torch.tensor([preds]), torch.tensor([1]))
                run.log({"m": metrics})

    assert_exact(script, [[1]])


def test_a_tracker_and_a_best_value(assert_exact):
    def script(job):
        tracker, best = wrappers.MetricTracker(tm.MeanSquaredError(), False), tm.MaxMetric()
        with job.run(tracker=tracker, best=best) as run:
            for _ in run.epochs(3):
                tracker.increment()
                for _ in run.train(range(3)):
                    tracker.update(*batch())
                best.update(tracker.compute())
        return tracker.compute_all().tolist(), best.compute().item()

    assert_exact(script, KILLS)


def test_a_models_file_has_only_its_own_keys_and_load_restores_its_metric(start, tmp_path):
    def make():
        return nn.ModuleDict({"layer": nn.Linear(1, 1), "seen": tm.SumMetric()})

    def script(job):
        with job.run(model=(model := make())) as run:
            [model["seen"].update(x) for x in run.train([2, 3])]

    start(script)
    loaded = traincore.load(tmp_path / "run", {"model": (model := make())})
    assert list(loaded.state["model"]) == ["layer.weight", "layer.bias"]
    assert model["seen"].compute() == 5


def test_a_metric_that_is_built_otherwise_now_is_named(start, caplog):
    def script(job):
        with job.run(m=classification.MulticlassRecall(3 + job.is_resumed)) as run:
            list(run.train("ab"))

    start(script, 1)
    start(script)
    assert "may not be exact: after the restore, the metric state['m'] lacks" in caplog.text


def test_a_save_does_not_fail_on_a_metric_that_has_too_few_samples_so_far(tmp_path):
    metric = tm.R2Score()
    with traincore.Run(tmp_path, plugins={"checkpoint": {"every_steps": 1}}) as run:
        for value in run.train([1.0, 2.0, 4.0]):
            metric.update(torch.tensor([value]), torch.tensor([value]))
            run.log({"r2": metric})
    assert run.metrics["epoch/r2"] == 1
