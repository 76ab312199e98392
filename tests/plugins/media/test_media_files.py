"""The `media` plugin, in real runs."""

import csv
import os
import signal
import struct
import wave
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import traincore
from support.processes import run_child, wait_until
from traincore._cli import main
from traincore_media._paths import folder_of

PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def texts(folder):
    return {name: (folder / name).read_text() for name in files(folder)}


def log_once(folder, values, **options):
    with traincore.Run(folder, plugins={"media": options}, strict=True) as run:
        run.log(values)
    return folder / "media/run"


def test_each_kind_is_a_file_that_its_usual_reader_opens(tmp_path, caplog):
    samples = np.array([[0, 1], [-2, 3], [4, 5]], np.int16)
    with traincore.Run(tmp_path, plugins=["media"], strict=True) as run:
        run.log({"notes": traincore.Text("é\n<b>"), "loss": 1.0})
        for _ in run.train(range(2)):
            run.log({"in/picture": traincore.Image(PIXELS, caption="Güte 損")})
        for _ in run.evaluate([0]):
            run.log(
                {
                    "voice": traincore.Audio(samples, sample_rate=8000, caption="Güte!"),
                    "guesses": traincore.Table({"text": ["a,\nb", None], "score": [-0.5, 2]}),
                    "weights": traincore.Histogram([0, 1, 4], bins=2),
                }
            )

    media = tmp_path / "media"
    assert files(media) == [
        "run/notes/step-00000000.txt",
        "train/in/picture/step-00000001.png",
        "train/in/picture/step-00000002.png",
        "val/guesses/step-00000002.csv",
        "val/voice/step-00000002.wav",
        "val/weights/step-00000002.csv",
    ]
    assert (media / "run/notes/step-00000000.txt").read_text() == "é\n<b>"
    with Image.open(media / "train/in/picture/step-00000002.png") as picture:
        assert np.array_equal(picture, PIXELS)
        assert picture.text == {"Description": "Güte 損"}
    with wave.open(str(clip := media / "val/voice/step-00000002.wav")) as sound:
        assert (sound.getframerate(), sound.readframes(9)) == (8000, samples.tobytes())
    assert struct.unpack_from("<I", clip.read_bytes(), 4) == (clip.stat().st_size - 8,)
    assert clip.read_bytes().endswith(b"INAM\x07\0\0\0" + "Güte!\0\0".encode())
    guesses = pd.read_csv(media / "val/guesses/step-00000002.csv", keep_default_na=False)
    assert guesses.to_dict("list") == {"text": ["a,\nb", ""], "score": [-0.5, 2]}
    weights = pd.read_csv(media / "val/weights/step-00000002.csv")
    assert weights.to_dict("list") == {"from": [0, 2], "to": [2, 4], "count": [2, 1]}
    assert not caplog.text


def test_a_tables_text_is_no_formula_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "Secret-Value-1815")
    cells = ["=1+1", " @x 5%", "a;=b", "a\n-b", "'q", "a\0"]
    table = traincore.Table([[cell] for cell in [*cells, "Secret-Value-1815"]], columns=["+x"])
    with (log_once(tmp_path, {"t": table}) / "t/step-00000000.csv").open(newline="") as file:
        *escaped, secret = [cell for (cell,) in csv.reader(file)]

    assert escaped == ["'+x", "'=1+1", "' @x 5%25", "'a%3B=b", "'a%0A-b", "''q", "'a%00"]
    assert [unquote(cell[1:]) for cell in escaped[1:]] == cells
    assert secret == "[hidden]"


def test_odd_names_stay_inside_the_folder_and_apart(tmp_path):
    names = ["../../../x", "/x", "x", "x/", "x//", "..", ".", "%2E", "a\\b", "a\nb", "損" * 255]
    names += ["損" * 256, "x/step-00000000.txt"]
    log_once(tmp_path / "a/b", {name: traincore.Text(name) for name in names})

    assert sorted(texts(tmp_path / "a/b/media").values()) == sorted(names)
    assert len([name for name in files(tmp_path) if name.endswith("0.txt")]) == len(names)


@settings(max_examples=100)
@given(st.sets(st.text("./%2E \\s\0\ud800", max_size=5), min_size=2, max_size=30))
def test_no_two_names_share_a_folder_or_leave_the_root(names):
    folders = {os.path.normpath(Path("/root") / folder_of(name)) for name in names}
    assert len(folders) == len(names)
    assert all(folder.startswith("/root/") for folder in folders)


def test_the_last_value_of_a_name_and_step_is_its_one_file(tmp_path):
    with traincore.Run(tmp_path, plugins=["media"], strict=True) as run:
        for value in traincore.Image(PIXELS), traincore.Text("first"), traincore.Text("last"):
            run.log({"x": value})
    assert texts(tmp_path / "media") == {"run/x/step-00000000.txt": "last"}


def test_keys_choose_the_names(tmp_path):
    values = {"a": traincore.Text(""), "b": traincore.Text("")}
    assert files(log_once(tmp_path, values, keys=["*/b"])) == ["b/step-00000000.txt"]


def train(folder, steps, *, word="step", kill_at=None, **arguments):
    plugins = {"media": {}, "checkpoint": {"every_steps": 3}}
    state = {"model": torch.nn.Linear(1, 1)}
    with traincore.Run(folder, state=state, plugins=plugins, strict=True, **arguments) as run:
        for _ in run.steps(steps):
            if run.step == kill_at:
                run.checkpoints()
                wait_until((folder / f"media/train/x/step-{kill_at - 1:08d}.txt").exists)
                os.kill(os.getpid(), signal.SIGKILL)
            run.log({"x": traincore.Text(f"{word} {run.step}")})


def train_until_killed(folder):
    train(folder, 9, kill_at=6)


def test_a_resume_leaves_one_file_for_each_step_and_none_past_the_history(tmp_path):
    assert run_child(train_until_killed, tmp_path).code == -signal.SIGKILL
    assert len(files(tmp_path / "media")) == 5
    (tmp_path / "media/train/x/.step-00000006.txt.partial").touch()
    (tmp_path / "media/train/x/mine.txt").write_text("mine")
    train(tmp_path, 4)

    assert list(texts(tmp_path / "media").values()) == ["mine", *(f"step {n}" for n in range(1, 5))]
    assert texts(tmp_path / "media-superseded") == {
        "before-attempt-0002/train/x/step-00000005.txt": "step 5"
    }
    train(tmp_path, 6)
    assert len(files(tmp_path / "media")) == 7
    assert not (tmp_path / "media-superseded").exists()


def test_a_restart_sets_all_aside_and_a_replay_changes_nothing(tmp_path):
    train(tmp_path, 2)
    train(tmp_path, 1, word="again", resume="restart")
    assert CliRunner().invoke(main, ["replay", str(tmp_path), "--to", "media"]).exit_code == 0

    assert list(texts(tmp_path / "media").values()) == ["again 1"]
    assert list(texts(tmp_path / "media-superseded").values()) == ["step 1", "step 2"]


def test_the_bound_takes_superseded_files_and_then_the_largest_names_oldest(tmp_path, caplog):
    def fill(letter, steps):
        plugins = {"media": {"max_mib": 1000 / 2**20}}
        with traincore.Run(tmp_path, plugins=plugins, strict=True) as run:
            run.log({"notes": traincore.Text(letter * 300)})
            for _ in run.steps(steps):
                run.log({"big": traincore.Text(letter * 200), "small": traincore.Text(letter)})

    fill("a", 3)
    assert not caplog.text
    fill("b", 10)

    assert not (tmp_path / "media-superseded").exists()
    assert files(tmp_path / "media/train/big") == [f"step-{n:08d}.txt" for n in (8, 9, 10)]
    assert len(files(tmp_path / "media/train/small")) == 10
    assert list(texts(tmp_path / "media/run").values()) == ["b" * 300]
    assert caplog.text.count("oldest files are being deleted") == 1


def test_the_bound_counts_the_files_of_earlier_attempts(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINCORE_MEDIA__MAX_MIB", str(20 / 2**20))
    train(tmp_path, 3)
    train(tmp_path, 5)
    assert list(texts(tmp_path / "media").values()) == ["step 3", "step 4", "step 5"]


@pytest.mark.parametrize(("max_mib", "kept"), [(1e-4, ["a"]), (None, ["a", "b", "c"])])
def test_a_file_larger_than_the_bound_is_left_out_and_costs_no_other(
    tmp_path, caplog, max_mib, kept
):
    values = {"a": traincore.Text("a")} | dict.fromkeys("bc", traincore.Text("x" * 200))
    folder = log_once(tmp_path, values, max_mib=max_mib)
    assert [name[0] for name in files(folder)] == kept
    assert caplog.text.count("'run/b' at step 0 takes") == len(caplog.messages) == bool(max_mib)


def test_the_start_after_a_rewind_sets_the_later_files_aside(tmp_path):
    train(tmp_path, 6)
    traincore.rewind(tmp_path, 3)
    train(tmp_path, 4, word="again")
    assert list(texts(tmp_path / "media").values()) == ["step 1", "step 2", "step 3", "again 4"]
    assert list(texts(tmp_path / "media-superseded").values()) == ["step 4", "step 5", "step 6"]
