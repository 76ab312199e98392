"""The notice that no plugin keeps logged media."""

import numpy as np
import pytest
import torch

import traincore
from traincore import hookimpl
from traincore.testing._odd_values import FutureMedia
from traincore_csv import Csv

IMAGE, TEXT = traincore.Image(np.zeros((2, 2))), traincore.Text("a")


class Undeclared:
    """A sink as released versions let one write it: it does not say what it keeps."""

    @hookimpl
    def write_records(self, records):
        pass


class CsvAndMore(Csv):
    pass


class Wrapper:
    @hookimpl(wrapper=True)
    def write_records(self, records):
        return (yield)


class EventsOnly:
    @hookimpl
    def handle_event(self, event):
        pass


class ImagesOnly(Undeclared):
    kept_media_types = (traincore.Image,)


class TurnsMediaOff:
    @hookimpl
    def configure_run(self, plugin_manager):
        plugin_manager.unregister(name="media")


def notices(folder, plugins, value, caplog):
    with traincore.Run(folder, plugins=plugins) as run:
        for _ in run.train(range(3)):
            run.log({"sample": value, "other": value})
            run.alert("so that the records come in several batches")
    return [message for message in caplog.messages if "no plugin keeps" in message]


@pytest.mark.parametrize(
    ("plugins", "value"),
    [
        (None, IMAGE),
        ([], IMAGE),
        (["csv"], TEXT),
        ({"console": {"max_lines": 0}}, TEXT),
        ([EventsOnly()], IMAGE),
        ([ImagesOnly()], TEXT),
    ],
)
def test_media_that_go_nowhere_get_one_notice(tmp_path, caplog, plugins, value):
    [notice] = notices(tmp_path, plugins, value, caplog)
    assert f"the {type(value).__name__} that was logged as 'sample'" in notice
    assert 'extra_plugins=["media"]' in notice


@pytest.mark.parametrize(
    ("plugins", "value"),
    [
        (["csv", Undeclared()], IMAGE),
        (["csv", "media"], IMAGE),
        (["console"], TEXT),
        ([CsvAndMore()], IMAGE),
        (["csv", Wrapper()], IMAGE),
        ([ImagesOnly()], IMAGE),
        (["media", TurnsMediaOff()], IMAGE),
        ([], FutureMedia()),
    ],
)
def test_media_that_may_be_kept_get_none(tmp_path, caplog, plugins, value):
    assert notices(tmp_path, plugins, value, caplog) == []


def test_the_preview_that_predict_logs_unasked_gets_none(tmp_path, caplog):
    with traincore.Run(tmp_path, plugins=["csv"]) as run:
        traincore.predict(torch.nn.Linear(2, 1), [torch.ones(3, 2)], run=run)
    assert run.metrics["run/predict/count"] == 3
    assert not caplog.messages
