"""Each of our plugins passes the suite that we give to other authors."""

import csv

import pytest

from support.slack_standin import SlackStandin
from support.tensorboard_reader import read_scalars
from support.visdom_server import VisdomServer
from support.wandb_standin import WandbStandin, point_wandb_at
from traincore import read_run
from traincore._plugins.discovery import FIRST_PARTY
from traincore.testing import PluginContract
from traincore_slack import _sender


class TestCheckpoint(PluginContract):
    plugin = "checkpoint"
    options = {"monitor": "val/loss", "keep_last": 1}  # noqa: RUF012
    bad_options = ({"monitor": "loss"}, {"keep_last": 0}, {"mode": "lowest"})


class TestConsole(PluginContract):
    plugin = "console"
    bad_options = ({"smoothing": 1}, {"interval": -1})


class TestCsv(PluginContract):
    plugin = "csv"

    def read_back(self, folder):
        rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
        return [(int(row["step"]), float(row["loss"])) for row in rows if row["phase"] == "train"]


class TestEarlyStopping(PluginContract):
    plugin = "early-stopping"
    bad_options = ({"monitor": "train/loss"}, {"patience": 0})


class TestMedia(PluginContract):
    plugin = "media"
    bad_options = ({"max_mib": 0}, {"max_mib": "1 GB"})


class TestMonitor(PluginContract):
    plugin = "monitor"
    options = {"every": 1, "histograms_every": 5}  # noqa: RUF012
    bad_options = ({"non_finite": "raise"},)
    unrepeatable = ("*_seconds", "*_per_second", "*_mib")


class TestSlack(PluginContract):
    plugin = "slack"
    bad_options = ({"best": {"loss": "min"}}, {"channel": None})

    @pytest.fixture(autouse=True)
    def _server(self, monkeypatch):
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_sender, "_SPACING", 0.01)
        with SlackStandin() as slack:
            # These runs start far faster than Slack lets one channel take messages.
            monkeypatch.setattr(slack, "_is_within_rate", lambda: True)
            self.options = slack.token_options
            yield


class TestTensorBoard(PluginContract):
    plugin = "tensorboard"
    bad_options = ({"every": 0},)

    def read_back(self, folder):
        return read_scalars(folder)["train/loss"]


@pytest.fixture(scope="module")
def visdom(tmp_path_factory):
    with VisdomServer(tmp_path_factory.mktemp("visdom"), login=("ada", "visdom-pass-1815")) as it:
        yield it


class TestVisdom(PluginContract):
    plugin = "visdom"
    bad_options = ({"url": "localhost"}, {"smoothing": 1}, {"password": None})

    @pytest.fixture(autouse=True)
    def _server(self, visdom):
        self.server = visdom
        self.options = {"url": visdom.url, "username": "ada", "password": "visdom-pass-1815"}

    def read_back(self, folder):
        return self.server.curves(folder.name)["loss"]["train"]


class TestWandb(PluginContract):
    plugin = "wandb"
    bad_options = ({"mode": "sideways"},)

    @pytest.fixture(autouse=True)
    def _server(self, tmp_path, monkeypatch, request):
        # The check of the settings takes a second for each run. The other tests make it.
        if request.node.name in (
            "test_every_outcome",
            "test_an_empty_run",
            "test_odd_values",
            "test_resume",
        ):
            monkeypatch.setattr("traincore_wandb.Wandb._ask_the_sdk", lambda self: None)
        with WandbStandin() as self.server:
            point_wandb_at(self.server, tmp_path / "home", monkeypatch)
            yield

    def read_back(self, folder):
        # W&B deletes nothing, so a replayed step is there twice, as its page in the manual says.
        return list(dict.fromkeys(self.server.runs[read_run(folder).id].curve("train/loss")))


def test_none_is_left_out():
    suites = [suite for suite in PluginContract.__subclasses__() if suite.__module__ == __name__]
    # That plugin refuses to run without its command.
    assert {suite.plugin for suite in suites} == set(FIRST_PARTY) - {"check-resume"}
