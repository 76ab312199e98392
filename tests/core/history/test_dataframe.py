"""Reading by column: `iter_chunks`, `find_runs` and `dataframe`."""

import math
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import traincore
from support.processes import wait_until
from traincore import ConfigError, HistoryError, Record
from traincore._history import columns, frames
from traincore._history.lineage import Span
from traincore._history.writer import JournalWriter


def train(folder, hparams=None, plugins=()):
    with traincore.Run(folder, hparams=hparams, plugins=list(plugins)) as run:
        for _ in run.epochs(2):
            for _ in run.train(range(3)):
                run.log({"loss": 1 / run.step} | ({"norm": 2} if run.step == 2 else {}))
            for _ in run.evaluate([0]):
                run.log({"loss": 0.5, "acc": run.epoch / 4})


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "sweep"
    train(folder / "a", {"optim": {"lr": 0.1, "name": "sgd"}, "sizes": [8, [{"a": 1}]]}, ["csv"])
    train(folder / "old/b", {"optim": {"lr": 1, "name": "adam"}, "seed": 2**62 + 1})
    return folder


def test_a_runs_frame_is_its_csv_with_the_run_and_its_hparams(sweep):
    frame = traincore.dataframe(sweep / "a")
    assert list(frame) == [
        *("run", "phase", "step", "epoch", "time", "loss", "norm", "acc"),
        *("hparams.optim.lr", "hparams.optim.name", "hparams.sizes"),
    ]
    csv = pd.read_csv(sweep / "a/metrics.csv")
    pd.testing.assert_frame_equal(frame[list(csv)].astype({"phase": csv.phase.dtype}), csv)
    frame.loc[0, "loss"] = 7  # the frame owns its memory


def test_hparams_keep_their_values_and_can_be_grouped_by(sweep):
    frame = traincore.dataframe(sweep)
    first = frame.drop_duplicates("run").set_index("run")
    assert first["hparams.optim.lr"].to_dict() == {"a": 0.1, "old/b": 1}
    assert first["hparams.optim.name"].tolist() == ["sgd", "adam"]
    assert first["hparams.seed"].dropna().to_dict() == {"old/b": 2**62 + 1}
    assert frame.groupby("hparams.sizes").size().to_dict() == {(8, ('{"a": 1}',)): 10}


@pytest.mark.parametrize(
    ("limits", "names", "phases"),
    [
        ({"metrics": "acc"}, ["acc"], ["val"] * 2),
        ({"metrics": ["val/loss", "train/n*"]}, ["norm", "loss"], ["train", "val", "val"]),
        ({"phases": "val"}, ["loss", "acc"], ["val"] * 2),
        ({"phases": ["epoch", "val"], "metrics": ["loss"]}, ["loss"], ["val", "epoch"] * 2),
        ({"phases": "train", "metrics": "acc"}, [], []),
    ],
)
def test_it_can_be_limited(sweep, limits, names, phases):
    frame = traincore.dataframe(sweep / "a", **limits)
    assert (list(frame)[5:-3], frame.phase.tolist()) == (names, phases)


@pytest.mark.parametrize(
    ("path", "limits", "message"),
    [
        ("a", {"metrics": "val/los"}, "metric 'val/los'. Did you mean 'val/loss'"),
        ("a", {"phases": ["valid"]}, "phase 'valid'. Did you mean 'val'"),
        ("a", {"metrics": 3}, "metrics is 3. Pass a name"),
        ("a/history", {}, "holds no run"),
        ("nowhere", {}, "There is no folder .*nowhere"),
    ],
)
def test_a_mistake_is_named(sweep, path, limits, message):
    with pytest.raises(ConfigError, match=message):
        traincore.dataframe(sweep / path, **limits)


def test_each_run_is_found_once_under_a_name_of_its_own(sweep, tmp_path):
    def names(path):
        return list(traincore.find_runs(path))

    assert names(str(sweep)) == ["a", "old/b"]
    assert names([sweep / "old/b", sweep / "a", sweep / "old"]) == ["old/b", "a"]
    assert names(sweep.glob("old/*")) == ["b"]
    for folder in "x", "x/x", "x/.hidden":
        train(tmp_path / folder)
    assert names(tmp_path / "x") == ["x", "./x"]
    with pytest.raises(ConfigError, match="No folder was given"):
        names([])


def test_a_name_that_is_taken_gets_an_apostrophe_and_a_live_run_can_be_read(tmp_path):
    values = {"step": 7, "run": 2**62 + 1, "hparams.lr": 0.5, "'x": 1, "a/b": math.inf}
    with traincore.Run(tmp_path, hparams={"lr": 0.1}, plugins=[]) as run:
        assert traincore.dataframe(tmp_path).shape == (0, 6)
        run.log(values)
        [row] = wait_until(lambda: traincore.dataframe(tmp_path).to_dict("records"))
    assert (row["step"], row["run"], row["hparams.lr"]) == (0, tmp_path.name, 0.1)
    assert [row[name] for name in ("'step", "'run", "'hparams.lr", "''x", "a/b")] == [
        *values.values()
    ]


def test_a_run_that_cannot_be_read_is_left_out_with_a_warning(sweep, tmp_path, caplog):
    (tmp_path / "run.json").write_text("{")
    assert set(traincore.dataframe([tmp_path, sweep / "a"]).run.str[-2:]) == {"/a"}
    assert "is left out of the data frame" in caplog.text
    with pytest.raises(HistoryError, match=r"run\.json cannot be read"):
        traincore.dataframe(tmp_path)


def test_it_needs_no_torch_and_says_when_it_lacks_pandas(sweep, monkeypatch):
    code = "import sys, traincore; traincore.dataframe(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, sweep], text=True) == "False\n"
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ConfigError, match=r"needs pandas.*pip install pandas"):
        traincore.dataframe(sweep)


def write(folder, attempt, inherits, by_frame):
    journal, number = JournalWriter(folder, attempt, inherits), inherits[-1].last if inherits else 0
    for frame in by_frame:
        numbered = list(enumerate(frame, number + 1))
        journal.append([Record(n, 2 * n, n // 3, n + attempt / 4, *each) for n, each in numbered])
        number += len(frame)
    journal.close()


VALUES = st.dictionaries(st.sampled_from("abc"), st.integers(-9, 9) | st.floats(-9, 9))
FRAME = st.lists(st.tuples(st.sampled_from(["train", "val"]), VALUES), min_size=1, max_size=5)
FRAMES = st.lists(FRAME, min_size=1, max_size=4)


@settings(max_examples=60)
@given(FRAMES, FRAMES, st.integers(1, 20), st.sampled_from([1, 300, 10**6]))
def test_columns_hold_what_records_hold_wherever_frames_chunks_and_resumes_cut(
    first, second, cut, chunk_bytes
):
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(columns, "_CHUNK_BYTES", chunk_bytes),
    ):
        write(folder := Path(name), 1, [], first * 2)
        write(folder, 2, [Span(1, cut := min(cut, 2 * sum(map(len, first))))], second * 2)
        records, chunks = traincore.history(folder), list(traincore.iter_chunks(folder))
        rows = traincore.dataframe(folder).drop(columns="run").to_dict("records")

    assert [{k: v for k, v in row.items() if v == v} for row in rows] == [
        {"phase": r.phase, "step": r.step, "epoch": r.epoch, "time": r.time, **r.values}
        for r in records
    ]
    assert (chunks[0].first, chunks[-1].last) == (records[0], records[-1])
    for chunk in chunks:
        own = records[chunk.first.number - 1 : chunk.last.number]
        assert {1 + (r.number > cut) for r in own} == {chunk.attempt}
        assert chunk.metrics == list({f"{r.phase}/{n}": 0 for r in own for n in r.values})
        assert list(zip(*chunk.series("val/a"), strict=True)) == [
            (*r[:4], r.values["a"]) for r in own if r.phase == "val" and "a" in r.values
        ]


def test_damage_costs_only_its_frame_and_is_reported(tmp_path, caplog):
    write(tmp_path, 1, [], [[("train", {"x": x})] for x in range(3)])
    (file,) = (tmp_path / "history").iterdir()
    data = bytearray(file.read_bytes())
    data[data.index(b"train")] ^= 1
    file.write_bytes(data[:-1])
    assert traincore.dataframe(tmp_path).x.tolist() == [1]
    assert "records 1 to 1 are missing" in caplog.text


def test_rows_that_do_not_fit_their_shapes_are_refused(tmp_path, monkeypatch):
    pack = frames.pack
    monkeypatch.setattr(frames, "pack", lambda batch: pack(batch)[:-8])
    write(tmp_path, 1, [], [[("train", {"x": 1})] * 2])
    with pytest.raises(HistoryError, match="Records 1 to 2 of the history do not fit"):
        traincore.dataframe(tmp_path)


def test_many_frames_of_mixed_rows_are_walked_together(tmp_path, monkeypatch):
    (tmp_path / "sound").mkdir()
    (tmp_path / "cut").mkdir()

    def frame(n):
        return [("train", {"x": n}), ("val", {"x": -n, "y": 0}), *[("train", {"x": 0})] * (n % 3)]

    write(tmp_path / "sound", 1, [], rows := [frame(n) for n in range(200)])
    with mock.patch.object(columns, "_row_starts", side_effect=AssertionError):
        found = traincore.dataframe(tmp_path / "sound")
    expected = [(phase, values["x"]) for each in rows for phase, values in each]
    assert list(zip(found.phase, found.x, strict=True)) == expected

    pack = frames.pack
    monkeypatch.setattr(frames, "pack", lambda batch: pack(batch)[:-8])
    write(tmp_path / "cut", 1, [], rows)
    with pytest.raises(HistoryError, match="do not fit"):
        traincore.dataframe(tmp_path / "cut")
