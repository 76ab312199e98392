"""The contract suite passes sound plugins, and says what to change in broken ones."""

import json
import logging
import math
import os
import random
import sqlite3
import threading
import unittest
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytest
import torch

from traincore import ConfigError, hookimpl, option, warn
from traincore.testing import PluginContract, _watching, curve
from traincore.testing._memory_store import MemoryStore

TOKEN = "a-token-for-this-test"


@dataclass(kw_only=True)
class Sink:
    size: int = option(1, help="A number.")
    token: str | None = option(None, help="A secret.", secret=True)

    def validate(self):
        if self.size > 9:
            raise ConfigError("size must be below 10.")

    @hookimpl
    def open_sink(self, info):
        self.path = info.run_folder / "shown"
        self.path.touch()
        return self.start(info)

    def start(self, info):
        self.path.write_text("")
        return 0

    @hookimpl
    def write_records(self, records):
        for record in records:
            self.look_at(record)
        with self.path.open("a") as file:
            file.writelines(f"{json.dumps(point)}\n" for point in curve(records, "train/loss"))

    def look_at(self, record):
        pass


@dataclass(kw_only=True)
class Counter:
    def __post_init__(self):
        self.count = 0

    @hookimpl
    def on_step_end(self, run):
        self.count += 1
        run.log({"count": self.count})


class Control(Counter):
    def state_dict(self):
        return {"count": self.count, "more": [torch.ones(2), np.float32("nan"), {b""}]}

    def load_state_dict(self, state):
        self.count = state["count"]


@dataclass(kw_only=True)
class Store(MemoryStore):
    pass


class Suite(PluginContract):
    def __init__(self, plugin):
        self.plugin, self.is_sink = plugin, issubclass(plugin, Sink)
        if self.is_sink:
            self.options, self.bad_options = {"token": TOKEN}, [{"size": 10}]

    def read_back(self, folder):
        if self.is_sink:
            return [json.loads(line) for line in (folder / "shown").read_text().splitlines()]
        return None


CHECKS = [name for name in vars(PluginContract) if name.startswith("test_")]
_to_release = ExitStack()


@pytest.fixture(autouse=True)
def _quick_and_tidy(monkeypatch, tmp_path):
    monkeypatch.setattr("traincore._sinks.worker.FIRST_PAUSE", 0.001)
    monkeypatch.chdir(tmp_path)
    with _to_release:
        yield


def changed(base, **members):
    return type("Broken", (base,), members)


def with_field(annotation, default, **arguments):
    members = {"__annotations__": {"extra": annotation}, "extra": default}
    return dataclass(**{"kw_only": True} | arguments)(changed(Sink, **members))


def on_open(action):
    return changed(Sink, start=lambda self, info: (action(self, info), Sink.start(self, info))[1])


def on_record(action):
    return changed(Sink, look_at=lambda self, record: action(record))


def choking_on(ending):
    return changed(Sink, close_sink=hookimpl(lambda self, outcome: 1 / (outcome != ending)))


def start_thread(self, info):
    done = threading.Event()
    _to_release.callback(done.set)
    threading.Thread(target=done.wait, name="uploader").start()


def forget_momentum(self, path):
    snapshot = MemoryStore.load_checkpoint(self, path)
    optimizer = {**snapshot.state["optimizer"], "state": {}}
    return replace(snapshot, state={**snapshot.state, "optimizer": optimizer})


def refuse_vaguely(self):
    if self.size > 9:
        raise ConfigError("Too big.")


def io_in_constructor(action):
    return dataclass(kw_only=True)(changed(Sink, __post_init__=lambda self: action()))


BROKEN = {
    "test_options_are_declared": [
        (with_field(int, option(1, help="A."), kw_only=False), r"@dataclass\(kw_only=True\)"),
        (with_field(int, 1), "does not explain its option 'extra'. Declare it"),
        (with_field(Any, option(1, help="A.")), "cannot check its option 'extra'. Annotate it"),
        (with_field(int, option(None, help="A.")), "must be int.*Correct the default"),
        (with_field(int, field()), "'extra'.*Set `options`"),
    ],
    "test_bad_options_are_refused": [
        (changed(Sink, validate=lambda self: None), r"accepts .*size.* in validate\(\)"),
        (changed(Sink, validate=refuse_vaguely), "'Too big.'.*with the option's name"),
    ],
    "test_the_constructor_does_no_io": [
        (io_in_constructor(lambda: os.makedirs("logs")), "os.mkdir logs.*Move that"),  # noqa: PTH103
        (io_in_constructor(lambda: sqlite3.connect("a.db").close()), "sqlite3.connect a.db"),
        (io_in_constructor(lambda: start_thread(None, None)), "the thread 'uploader'"),
    ],
    "test_every_outcome": [
        *(
            (choking_on(ending), f"in a run that is {ending}: .*ZeroDivision.*all four outcomes")
            for ending in ("completed", "stopped", "interrupted", "failed")
        ),
        (changed(Sink, write_records=hookimpl(lambda self: None)), r"at steps \[\].*held back"),
        (changed(Control, on_epoch_end=hookimpl(lambda self, run: run.request_stop())), "step 5"),
    ],
    "test_an_empty_run": [
        (changed(Control, on_run_end=hookimpl(lambda self: 1 / self.count)), "Do not count on"),
    ],
    "test_odd_values": [
        (on_record(lambda r: json.dumps(dict(r.scalars), allow_nan=False)), "Expect NaN"),
        (on_record(lambda r: [name.encode("ascii") for name in r.values]), "any text as a name"),
        (on_record(lambda r: [math.isnan(v) for v in r.values.values()]), "record.scalars"),
        (
            on_record(lambda r: [1 / ("Future" not in repr(m)) for m in r.media.values()]),
            "skip the media that you do not know",
        ),
    ],
    "test_resume": [
        (changed(Sink, start=lambda self, info: info.cut), "9, 10, 9, 10, 11.*past info.cut"),
        (changed(Sink, start=lambda self, info: Sink.start(self, info) or info.cut), r"\[9, 10"),
        (on_open(lambda self, info: (info.folder / "new").mkdir()), "FileExistsError.*go on from"),
        (Counter, "lets a resume change train/count, epoch/count. Return .* state_dict"),
        (changed(Store, load_checkpoint=hookimpl(forget_momentum)), "change the weights"),
    ],
    "test_state_round_trip": [
        (changed(Counter, state_dict=lambda self: {}), "has only state_dict. Give it both"),
        (changed(Control, load_state_dict=lambda self, state: None), r"loses state\['count'\]"),
        (changed(Control, state_dict=lambda self: {"f": [print]}), r"state\['f'\]\[0\].*plain"),
        (changed(Sink, state_dict=dict), "in info.folder"),
    ],
    "test_secrets_are_kept": [
        (
            dataclass(kw_only=True)(
                changed(Sink, __annotations__={"api_key": str}, api_key=option("", help="A."))
            ),
            "shows 'api_key' in its repr. Declare it with secret=True",
        ),
        (on_open(lambda self, info: print(self.token)), "its option 'token' in its output"),
        (on_open(lambda self, info: logging.error(self.token)), "in its output.*redact"),
        (on_open(lambda self, info: (info.folder / "notes").write_text(self.token)), "in notes"),
        (
            on_open(lambda self, info: (info.folder / "env").write_text(secrets_in_environment())),
            "an environment variable's secret in env",
        ),
    ],
    "test_nothing_is_left_open": [
        (on_open(start_thread), "leaves the thread 'uploader'.*Join threads"),
        (
            on_open(lambda self, info: _to_release.enter_context(self.path.open())),
            "leaves the file .* close files",
        ),
    ],
    "test_random_generators_are_untouched": [
        (on_record(lambda record: random.random()), "python's global.*of its own"),
        (on_record(lambda record: np.random.rand()), "numpy's global"),
        (on_record(lambda record: torch.rand(1)), "torch's global"),
        (on_open(lambda self, info: random.seed(0)), "python's global"),
    ],
}


def secrets_in_environment():
    return os.environ["CONTRACT_API_KEY"]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("plugin", [Sink, Control, Store])
def test_a_sound_plugin_passes(plugin, check):
    getattr(Suite(plugin), check)()


@pytest.mark.parametrize(
    ("check", "plugin", "message"),
    [
        pytest.param(check, *case, id=f"{check}-{index}")
        for check, cases in BROKEN.items()
        for index, case in enumerate(cases)
    ],
)
def test_a_broken_plugin_is_told_what_to_change(check, plugin, message, monkeypatch):
    monkeypatch.setattr(_watching, "PATIENCE", 0.01)  # what is left open here stays open
    with pytest.raises(AssertionError, match=f"^Plugin '{plugin.__name__}' .*{message}"):
        getattr(Suite(plugin), check)()


def test_every_check_is_shown_to_catch_something():
    assert list(BROKEN) == CHECKS


def test_what_is_harmless_is_not_blamed(site, monkeypatch):
    monkeypatch.setattr(_watching, "PATIENCE", 0.2)  # the first run waits this long for the pool
    (site / "slow_sdk.py").write_text("")
    Suite(io_in_constructor(lambda: __import__("slow_sdk"))).test_the_constructor_does_no_io()
    Suite(on_open(lambda self, info: warn(self.token))).test_secrets_are_kept()
    pool = []  # as a library keeps for the whole process

    def connect_once(self, info):
        if not pool:
            pool.append(_to_release.enter_context(closing(self.path.open())))

    Suite(on_open(connect_once)).test_nothing_is_left_open()
    assert pool


def test_it_runs_under_unittest_too():
    class Case(PluginContract, unittest.TestCase):
        plugin = Counter

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    assert (result.testsRun, result.errors) == (len(CHECKS), [])
    assert [case.id().rpartition(".")[2] for case, _ in result.failures] == ["test_resume"]


def test_a_suite_with_no_plugin_says_so():
    with pytest.raises(ConfigError, match=r"Set PluginContract\.plugin"):
        PluginContract().test_options_are_declared()
