"""What the state relies on inside torchmetrics."""

import copy

import pytest
import torch
import torchmetrics as tm
from torchmetrics import wrappers

from traincore._compat import metrics, modules

KINDS = {
    "sums": tm.MeanSquaredError,
    "lists": tm.SpearmanCorrCoef,
    "collection": lambda: tm.MetricCollection({k: tm.MeanSquaredError(k == "a") for k in "ab"}),
    "window": lambda: wrappers.Running(tm.MeanSquaredError(), 2),
    "min and max": lambda: wrappers.MinMaxMetric(tm.MeanSquaredError()),
    "tracker": lambda: wrappers.MetricTracker(tm.MeanSquaredError(), False),
}
BATCHES = torch.rand(4, 2, 5, generator=torch.Generator().manual_seed(0))


def fed(metric, batches):
    if isinstance(metric, wrappers.MetricTracker):
        metric.increment()
    for batch in batches:
        metric.update(*batch)
        metric.compute()
    return metric


@pytest.mark.parametrize("kind", KINDS)
def test_use_changes_no_attribute_that_is_not_known(kind):
    before = dict(vars(metric := KINDS[kind]()))
    fed(metric, BATCHES)(*BATCHES[0])
    changed = {k for k, v in modules.own_attributes(metric).items() if before.get(k) is not v}
    assert metrics.is_part(metric)
    assert changed
    assert changed <= metrics.internal_names(metric)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_can_be_set(kind):
    source, target = fed(KINDS[kind](), BATCHES[:3]), fed(KINDS[kind](), BATCHES[3:])
    for old, new in zip(source.modules(), target.modules(), strict=True):
        state = copy.deepcopy(metrics.get_state(old))
        assert metrics.fits(new, state)
        metrics.set_state(new, state)
    assert target.compute() == source.compute()


@pytest.mark.parametrize("kind", ["sums", "lists", "collection", "window"])
def test_earlier_batches_can_be_merged(kind):
    earlier, later = fed(KINDS[kind](), BATCHES[:3]), fed(KINDS[kind](), BATCHES[3:])
    for old, new in zip(earlier.modules(), later.modules(), strict=True):
        metrics.merge_earlier(new, metrics.get_state(old))
    assert later.compute() == fed(KINDS[kind](), BATCHES).compute()


def test_the_result_of_the_latest_call():
    metric = tm.SumMetric()
    assert metrics.batch_result(metric) is None
    assert [metric(2), metric(3)][-1] == metrics.batch_result(metric) == 3


def test_syncing_can_be_turned_off_for_a_while():
    metric = tm.SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda x, **_: [x, x])
    metric.update(1)
    with metrics.without_syncing([metric]):
        assert metric.compute() == 1
    metric.update(1)
    assert metric.compute() == 4
