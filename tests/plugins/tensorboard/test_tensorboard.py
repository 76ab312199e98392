"""The sink, driven by hand beside a real journal, and read by TensorBoard's three readers."""

import io
import math
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import traincore
from support.tensorboard_reader import (
    accumulator,
    eventually,
    read_hparams,
    read_media_steps,
    read_scalars,
    scalars_of,
    serve,
)
from traincore._history.lineage import latest_attempt, lineage
from traincore._history.writer import JournalWriter
from traincore._types.records import with_media
from traincore_tensorboard import TensorBoard, _index, _resume

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
MARKUP = (
    "**a** <b>b</b> &amp; <img src=x> [c](http://127.0.0.1/)\n\n"
    "```\n  # d | e\n```\n\n~~~\nü\n~~~\n</p></td>"
)


class Attempt:
    """Does for the sink what a run does. To kill an attempt, stop using it."""

    def __init__(self, folder, cut=0, *, hparams=None, sink_on=True, **options):
        folder.mkdir(exist_ok=True)
        before = latest_attempt(folder)
        self.folder, self.attempt, self.number = folder, before + 1, cut
        self.inherits, self.records = lineage(folder, before, cut), []
        JournalWriter(folder, self.attempt, self.inherits).close()
        self.sink = TensorBoard(**options) if sink_on else None
        if self.sink:
            info = traincore.SinkInfo(
                run_id="id", run_folder=folder, folder=folder, hparams=hparams or {}, cut=cut
            )
            self.had = self.sink.open_sink(info)
            if missed := list(info.history(after=self.had)):
                self.sink.write_records(missed)

    def journal(self, step, phase="train", **values):
        self.number += 1
        media = {k: v for k, v in values.items() if isinstance(v, traincore.Media)}
        numbers = {k: v for k, v in values.items() if k not in media}
        self.records.append(traincore.Record(self.number, step, 0, time.time(), phase, numbers))
        journal = JournalWriter(self.folder, self.attempt, self.inherits)
        journal.append(self.records)
        journal.close()
        return with_media(self.records[-1], media) if media else self.records[-1]

    def log(self, step, phase="train", **values):
        record = self.journal(step, phase, **values)
        if self.sink:
            self.sink.write_records([record])

    def train(self, first, last, **values):
        """Each attempt logs its own number, so that a stale point stands out."""
        for step in range(first, last + 1):
            self.log(step, loss=self.attempt, **values)


def curves_of_history(folder):
    curves = {}
    for record in traincore.history(folder):
        for name, value in record.values.items():
            curves.setdefault(f"{record.phase}/{name}", []).append((record.step, value))
    return curves


def event_files(folder):
    return sorted(folder.glob("tensorboard/*tfevents*"))


def curves_in_files(folder):
    """With no purging, as a plain converter would read them."""
    curves = {}
    for path in event_files(folder):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves.setdefault(value.tag, []).append((event.step, value.simple_value))
    return curves


def parsed(markup):
    """The elements and the text that a browser would find."""
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(markup.replace("<br>", "\n"))
    return tags, [text.replace("\xa0", " ") for text in texts if text.strip()]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logdir")
    with serve(logdir, fast=True) as rust, serve(logdir, fast=False) as python:
        yield rust, python


@pytest.fixture
def served(servers, request):
    """A run's folder where both servers watch."""
    return servers[0].logdir / request.node.name


def assert_served(servers, folder, curves):
    for server in servers:
        eventually(lambda server=server: server.scalars(folder), curves)


def test_readers_that_stay_open_show_each_point_once(servers, served):
    first = Attempt(served)
    first.train(1, 40, early=7)
    cut = first.number  # after step 40's training record, and before its evaluation
    first.log(40, "val", loss=1)
    first.train(41, 47)
    live = accumulator(served)
    assert_served(servers, served, curves_of_history(served))

    second = Attempt(served, cut)
    second.log(40, "val", loss=2)
    second.train(41, 45)
    assert_served(servers, served, curves_of_history(served))

    third = Attempt(served, cut + 1)
    third.train(41, 100)
    expected = {
        "train/loss": [(step, 1 if step <= 40 else 3) for step in range(1, 101)],
        "train/early": [(step, 7) for step in range(1, 41)],
        "val/loss": [(40, 2)],
    }
    assert scalars_of(live) == expected
    assert_served(servers, served, expected)


def test_readers_that_start_later_see_nothing_superseded(servers, served, tmp_path):
    picture = traincore.Image(PIXELS)
    first = Attempt(tmp_path)
    first.train(1, 4, picture=picture)
    first.log(4, "val", never_again=1, picture=picture)
    first.train(5, 9, picture=picture)
    Attempt(tmp_path, cut=4).train(5, 6)
    shutil.copytree(tmp_path / "tensorboard", tmp_path / "copy/tensorboard")
    (tmp_path / "copy").rename(served)

    expected = {"train/loss": [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 2)]}
    assert read_scalars(tmp_path) == expected
    assert read_media_steps(tmp_path) == {"train/picture": [1, 2, 3, 4]}
    assert_served(servers, served, expected)
    for server in servers:
        images = server.series("images/images", served, "train/picture")
        assert [image["step"] for image in images] == [1, 2, 3, 4]


def test_superseded_events_can_be_brought_back(tmp_path):
    Attempt(tmp_path).train(1, 4, picture=traincore.Image(PIXELS))
    Attempt(tmp_path, cut=2)
    [aside] = tmp_path.glob("tensorboard/superseded-*")
    (tmp_path / "old/tensorboard").mkdir(parents=True)
    aside.rename(tmp_path / "old/tensorboard/old.tfevents")
    assert read_media_steps(tmp_path / "old") == {"train/picture": [3, 4]}


ATTEMPTS = st.fixed_dictionaries(
    {
        "lost_records": st.integers(0, 8),
        "sink_on": st.sampled_from([True, True, False]),
        "steps_forward": st.lists(st.integers(0, 1), max_size=6),
        "torn_bytes": st.sampled_from([0, 0, 1, 20, 70, 150]),
    }
)


@settings(max_examples=60)
@given(st.lists(ATTEMPTS, min_size=1, max_size=5), st.sampled_from([1, 150, _index.SPACING]))
def test_after_any_kills_the_files_equal_the_history(plans, spacing):
    with tempfile.TemporaryDirectory() as name, mock.patch.object(_index, "SPACING", spacing):
        folder, history = Path(name), []
        for plan in plans:
            kept = history[: max(0, len(history) - plan["lost_records"])]
            attempt = Attempt(folder, len(kept), sink_on=plan["sink_on"])
            step = kept[-1].step if kept else 0
            for forward in plan["steps_forward"]:
                step += forward
                attempt.log(step, "train" if forward else "val", loss=attempt.attempt)
            for path in event_files(folder)[-1:]:
                os.truncate(path, max(0, path.stat().st_size - plan["torn_bytes"]))
            history = traincore.history(folder)
        Attempt(folder, len(history))
        assert read_scalars(folder) == curves_in_files(folder) == curves_of_history(folder)


def test_a_kill_while_resuming_loses_no_media(tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    Attempt(tmp_path).train(1, 5, picture=traincore.Image(PIXELS))
    with monkeypatch.context() as patch:
        patch.setattr(os, "truncate", die)
        with pytest.raises(KeyboardInterrupt):
            Attempt(tmp_path, cut=5)
    Attempt(tmp_path, cut=5).train(6, 6)
    assert read_scalars(tmp_path) == curves_in_files(tmp_path) == curves_of_history(tmp_path)
    assert read_media_steps(tmp_path) == {"train/picture": [1, 2, 3, 4, 5]}


@pytest.mark.parametrize("index", ["whole", "torn", "garbled"])
def test_a_resume_reads_only_the_events_near_its_cut(index, tmp_path, monkeypatch):
    monkeypatch.setattr(_index, "SPACING", 200)
    Attempt(tmp_path).train(1, 30)
    Attempt(tmp_path, cut=25).train(26, 60)
    file = tmp_path / "landmarks"
    data = file.read_bytes()
    file.write_bytes({"whole": data, "torn": data[:-3], "garbled": data[::-1]}[index])
    with mock.patch.object(_resume, "_skip_to_record_of", wraps=_resume._skip_to_record_of) as read:
        assert Attempt(tmp_path, cut=50).had == 50
    assert read.call_count in ([51] if index == "garbled" else range(2, 7))
    assert read_scalars(tmp_path) == curves_in_files(tmp_path) == curves_of_history(tmp_path)


@pytest.mark.parametrize("spacing", [1, _index.SPACING])
@pytest.mark.parametrize("damage", ["flip a bit", "delete a file", "delete the folder"])
def test_damage_is_mended_from_the_journal(tmp_path, damage, spacing, monkeypatch):
    monkeypatch.setattr(_index, "SPACING", spacing)
    Attempt(tmp_path).train(1, 10)
    Attempt(tmp_path, cut=10).train(11, 20)
    path = event_files(tmp_path)[0]
    if damage == "flip a bit":
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    elif damage == "delete a file":
        event_files(tmp_path)[-1].unlink()
    else:
        shutil.rmtree(path.parent)
    assert Attempt(tmp_path, cut=20).had < 20
    assert read_scalars(tmp_path) == curves_of_history(tmp_path)


def test_a_write_that_failed_halfway_can_be_repeated(tmp_path):
    attempt = Attempt(tmp_path)
    records = [attempt.journal(step, loss=step) for step in range(1, 21)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            attempt.sink.write_records(records)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert event_files(tmp_path)[0].stat().st_size == 500
    attempt.sink.write_records(records)
    assert read_scalars(tmp_path) == {"train/loss": [(step, step) for step in range(1, 21)]}


def test_a_sink_that_opens_after_its_deadline_cuts_nothing(tmp_path):
    Attempt(tmp_path).train(1, 3)
    late = traincore.SinkInfo(
        run_id="id", run_folder=tmp_path, folder=tmp_path, time_left=lambda: 0
    )
    with pytest.raises(TimeoutError):
        TensorBoard().open_sink(late)
    assert read_scalars(tmp_path) == {"train/loss": [(1, 1), (2, 1), (3, 1)]}


def test_other_writers_files_are_left_alone(tmp_path):
    Attempt(tmp_path).train(1, 3)
    theirs = tmp_path / "tensorboard/events.out.tfevents.1700000000.traincore"
    theirs.write_bytes(b"theirs")
    Attempt(tmp_path, cut=0)
    assert theirs.read_bytes() == b"theirs"


def test_keys_and_every_choose_the_points_across_a_resume(tmp_path):
    options = {"keys": ["*/loss", "*/note"], "every": 3}
    Attempt(tmp_path, **options).train(1, 10, lr=1, note=traincore.Text("hi"))
    second = Attempt(tmp_path, cut=2, **options)
    second.train(3, 7, lr=1)
    second.log(7, "val", loss=5)
    Attempt(tmp_path, cut=8, **options)
    assert read_scalars(tmp_path) == {"train/loss": [(3, 2), (6, 2)], "val/loss": [(7, 5)]}
    assert read_media_steps(tmp_path) == {"train/note": [1, 2]}


@pytest.mark.slow
def test_names_that_come_and_go_keep_their_own_values(tmp_path):
    draw, expected = random.Random(0), {}
    names = ["a", "b", "train/a", "val/b", "hidden", "c"]
    attempt = Attempt(tmp_path, keys=["*/[abc]"], every=2)
    for step in range(1, 400):
        phase, chosen = draw.choice(["train", "val"]), draw.sample(names, draw.randint(1, 3))
        values = {name: draw.randrange(1000) for name in chosen}
        attempt.log(step, phase, **values)
        for name in set(chosen) - {"hidden"} if phase == "val" or step % 2 == 0 else ():
            expected.setdefault(f"{phase}/{name}", []).append((step, values[name]))
    assert read_scalars(tmp_path) == expected


@pytest.mark.parametrize("media", [{}, {"note": traincore.Text("")}])
def test_odd_numbers_and_names_survive(tmp_path, media):
    values = {"nan": math.nan, "huge": -1e300, "int": 2**62, "a b/ü\n../c": 0}
    Attempt(tmp_path).log(0, "run", **values, **media)
    found = {tag: value for tag, [(_, value)] in read_scalars(tmp_path).items()}
    assert math.isnan(found.pop("run/nan"))
    assert found == {"run/huge": -math.inf, "run/int": 2**62, "run/a b/ü\n../c": 0}
    [record] = traincore.history(tmp_path)
    assert accumulator(tmp_path).Scalars("run/int")[0].wall_time == record.time


def test_all_media_arrive_in_their_native_form(servers, served):
    class Hologram(traincore.Media):
        nbytes = 0

    audio = traincore.Audio([0.0, 0.5], sample_rate=8000, caption="a *beep*")
    Attempt(served).log(
        3,
        "val",
        picture=traincore.Image(PIXELS, caption=MARKUP),
        weights=traincore.Histogram([0, 1, 1, 4], bins=2),
        constant=traincore.Histogram([7, 7]),
        all_nan=traincore.Histogram([math.nan]),
        note=traincore.Text(MARKUP),
        table=traincore.Table([[MARKUP, 0.5], [None, True]], columns=["<i>", "n"]),
        sound=audio,
        unknown=Hologram(),
        loss=1,
    )
    assert_served(servers, served, {"val/loss": [(3, 1)]})
    for server in servers:
        [image] = server.series("images/images", served, "val/picture")
        png = server.fetch("images/individualImage", blob_key=image["query"].split("=")[1])
        assert np.array_equal(PIL.Image.open(io.BytesIO(png)), PIXELS)

        [clip] = server.series("audio/audio", served, "val/sound")
        query = dict(pair.split("=") for pair in clip["query"].replace("%2F", "/").split("&"))
        assert server.fetch("audio/individualAudio", **query) == audio.wav()

        for tag, buckets in {
            "val/weights": [[0, 2, 3], [2, 4, 1]],
            "val/constant": [[7, 7, 2]],
            "val/all_nan": [],
        }.items():
            [row] = server.series("histograms/histograms", served, tag)
            assert row[1:] == [3, buckets]

        for tag, shown in {
            "val/note": (["p"], [MARKUP]),
            "val/picture/caption": (["p"], [MARKUP]),
            "val/sound/caption": (["p"], ["a *beep*"]),
            "val/table": (
                ["table", "thead", "tr", "th", "th", "tbody", *["tr", "td", "td"] * 2],
                ["<i>", "n", MARKUP, "0.5", "True"],
            ),
        }.items():
            [text] = server.series("text/text", served, tag)
            assert parsed(text["text"]) == shown


def test_the_hparams_tab_shows_the_latest_attempts_values(servers, served, tmp_path):
    hparams = {"optimizer": {"lr": 0.5, "betas": [0.9, None]}, "clip": None, "amp": True}
    hparams |= {"seed": 2**64 + 1, "model": "mlp", "extra": {}}
    folder = tmp_path / "digits"
    Attempt(folder, hparams={"dropped": 1, "model": "old"}).train(1, 3)
    Attempt(folder, cut=0, hparams=hparams).train(1, 2)
    expected = {
        "optimizer.lr": 0.5,
        "optimizer.betas": "[0.9, null]",
        "clip": "None",
        "amp": True,
        "seed": "18446744073709551617",
        "model": "mlp",
        "extra": "{}",
    }
    assert read_hparams(folder) == expected
    folder.rename(served)
    assert_served(servers, served, {"train/loss": [(1, 2), (2, 2)]})
    for server in servers:
        row = server.hparams()["digits id"]
        assert row["hparams"] == expected
        assert [(m["name"]["tag"], m["value"]) for m in row["metricValues"]] == [("train/loss", 2)]


def test_the_plugin_needs_no_torch_and_draws_no_random_number(tmp_path):
    script = f"""
import pathlib, pickle, random, sys, numpy, traincore
states = lambda: pickle.dumps((random.getstate(), numpy.random.get_state()))
before, folder = states(), pathlib.Path({str(tmp_path)!r})
from traincore_tensorboard import TensorBoard, _index, _resume
sink, media = TensorBoard(), {{"note": traincore.Text("hi")}}
info = traincore.SinkInfo(run_id="id", run_folder=folder, folder=folder, hparams={{"a": 1}})
sink.open_sink(info)
sink.write_records([traincore.Record(1, 1, 0, 1.0, "train", media, media)])
print("torch" in sys.modules, states() == before)
"""
    Attempt(tmp_path, sink_on=False)
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False True\n"
    assert read_media_steps(tmp_path) == {"train/note": [1]}
