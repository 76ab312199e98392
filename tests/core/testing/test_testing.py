"""The recording sink, the builders and the tiny run."""

import math
import os
import subprocess
import sys

import pytest

import traincore
from traincore import ConfigError, hookimpl
from traincore._state import generators
from traincore.testing import RecordingSink, curve, make_event, make_info, make_record, train
from traincore_csv import Csv


def test_it_imports_neither_pytest_nor_torch():
    code = "import sys, traincore.testing; print({'pytest', 'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_run_learns_and_a_recording_sink_sees_all_of_it(tmp_path):
    sink = RecordingSink()
    trained = train(tmp_path, [sink], hparams={"lr": 0.1}, each_step=lambda run: run.alert("hi"))
    assert sink.records == trained.records
    assert [step for step, _ in curve(sink.records, "train/loss")] == list(range(1, 16))
    (_, first), _, (_, last) = curve(sink.records, "val/loss")
    assert last < first < math.log(2)
    assert (sink.info.hparams, sink.outcome) == ({"lr": 0.1}, "completed")
    assert sum(isinstance(event, traincore.Alert) for event in sink.events) == 15


@pytest.mark.parametrize("store", [[], ["checkpoint"]], ids=["memory", "checkpoint"])
@pytest.mark.parametrize("ending", ["stopped", "interrupted", "failed"])
def test_each_ending_comes_about_and_resumes_exactly(ending, store, tmp_path):
    cut = train(tmp_path / "cut", store, ending=ending)
    assert (cut.outcome, cut.outcome.step) == (ending, 11)
    sink = RecordingSink()
    resumed, unbroken = train(tmp_path / "cut", [*store, sink]), train(tmp_path / "unbroken")
    assert resumed.run.resumed
    assert cut.weights != resumed.weights == unbroken.weights
    assert curve(sink.records, "train/loss") == curve(unbroken.records, "train/loss")


def test_the_run_leaves_the_generators_and_the_developers_dashboards_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINCORE_PLUGINS", "csv")
    before = generators.capture(generators.host_generators())
    assert "csv" not in train(tmp_path).run.plugins
    assert generators.capture(generators.host_generators()) == before
    assert os.environ["TRAINCORE_PLUGINS"] == "csv"


def test_an_error_while_closing_a_failed_run_is_raised(tmp_path):
    class Clumsy:
        @hookimpl
        def on_run_end(self):
            raise LookupError

    with pytest.raises(LookupError):
        train(tmp_path, [Clumsy()], ending="failed")


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="Choose among: completed, stopped"):
        train(tmp_path, ending="crashed")
    with pytest.raises(ValueError, match="'train/loss'"):
        curve([], "loss")
    train(tmp_path)
    monkeypatch.setattr("traincore.testing._memory_store._saved", {})
    with pytest.raises(traincore.CheckpointError, match="memory of another process"):
        train(tmp_path)


def test_built_records_drive_a_real_sink(tmp_path):
    sink, text = Csv(), traincore.Text("hi")
    records = [make_record({"loss": 0.5, "note": text}), make_record({"loss": 2}, step=2)]
    assert (records[0].media, records[0].scalars) == ({"note": text}, {"loss": 0.5})
    sink.open_sink(make_info(tmp_path / "run"))
    sink.write_records(records)
    sink.close_sink()
    assert (tmp_path / "run/metrics.csv").read_text().splitlines()[1:] == [
        "1,0,1767225601.0,train,0.5",
        "2,0,1767225602.0,train,2",
    ]


def test_every_public_kind_of_event_can_be_built():
    public = [getattr(traincore, name) for name in traincore.__all__]
    kinds = [it for it in public if isinstance(it, type) and issubclass(it, traincore.Event)]
    assert traincore.Progress in kinds
    for kind in kinds:
        event = make_event(kind, step=7)
        assert (type(event), event.step) == (kind, 7)
    assert make_event(traincore.Alert, text="hot").text == "hot"
    assert make_event(traincore.CheckpointSaved, step=7).checkpoint.step == 7
