"""Logged metrics whose state was saved by the first release."""

import torch
import torchmetrics

from traincore._metrics.metric_objects import MetricObjects
from traincore._ranks.base import SingleProcess


def make():
    recall = torchmetrics.Recall("multiclass", num_classes=2, average=None)
    return torchmetrics.ClasswiseWrapper(recall, prefix="")


def test_parts_that_were_saved_as_a_list_are_merged_once(caplog):
    earlier, later = make(), make()
    earlier.update(torch.tensor([0, 1]), torch.tensor([0, 1]))
    later.update(torch.tensor([1, 1]), torch.tensor([0, 1]))
    parts = [dict(part.metric_state) for part in earlier.modules()]
    metrics = MetricObjects({"m": {"results": {}, "parts": parts}})
    metrics.add("m", later)
    assert list(metrics.compute(SingleProcess())["m"].values()) == [0.5, 1.0]
    assert not caplog.messages
