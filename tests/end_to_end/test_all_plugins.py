"""All nine plugins at once: train, kill, resume, and read every back end."""

import io
import ipaddress
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

import traincore
from support import all_plugins, tensorboard_reader
from support.processes import wait_until
from support.ranks import Parallel, parallel_training, results, run_ranks
from support.slack_standin import TOKEN, SlackStandin
from support.training import Job, plain, train
from support.visdom_server import VisdomServer
from support.wandb_standin import API_KEY, WandbStandin, point_wandb_at

SECRET = "hunter2-is-not-for-uploading"


@pytest.fixture
def services(tmp_path, monkeypatch):
    """Turns on the four dashboards, for the processes that a test starts."""
    with (
        VisdomServer(tmp_path / "visdom") as visdom,
        WandbStandin() as wandb,
        SlackStandin() as slack,
    ):
        point_wandb_at(wandb, tmp_path / "home", monkeypatch)
        monkeypatch.setenv("TRAINCORE_PLUGINS", "tensorboard,wandb,visdom,slack")
        monkeypatch.setenv("TRAINCORE_VISDOM__URL", visdom.url)
        for name, value in slack.token_options.items():
            monkeypatch.setenv(f"TRAINCORE_SLACK__{name.upper()}", value)
        yield SimpleNamespace(visdom=visdom, wandb=wandb, slack=slack)


def addresses_in(trace):
    return re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace)


def pixels(png):
    return np.asarray(PIL.Image.open(io.BytesIO(png))).tolist()


def test_a_killed_run_has_one_history_in_every_back_end_and_calls_only_loopback(
    services, tmp_path, monkeypatch
):
    if shutil.which("strace") is None:
        pytest.skip("strace is not installed")
    folder, trace = tmp_path / "digits", tmp_path / "trace"
    watched = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "connect,sendto,sendmsg"]
    command = [
        *watched,
        sys.executable,
        "-m",
        "support.all_plugins",
        folder,
        f"--password={SECRET}",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    with subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as script:
        assert script.stdout.readline() == "ready\n", script.stderr.read()
        wait_until(
            lambda: services.wandb.runs and len(services.wandb.run.curve("train/loss")) == 12
        )
        wait_until(lambda: services.slack.posts)
        output, errors = script.communicate()  # the end of its input lets the kill come
    assert (output, script.returncode) == ("killed\n", 0), errors
    assert "step 10" in errors.partition("Resuming")[2].splitlines()[0]

    assert torch.load(folder.with_suffix(".pt")) == plain(all_plugins.JOB)
    monkeypatch.delenv("TRAINCORE_PLUGINS")
    train(tmp_path / "bare", Job(plugins=[]))
    table = pd.read_csv(folder / "metrics.csv")
    boards, panes = tensorboard_reader.read_scalars(folder), services.visdom.curves("digits")
    for phase, count in (("train", 21), ("val", 3)):
        bare = traincore.history(tmp_path / "bare")
        curve = [(r.step, r.values["loss"]) for r in bare if r.phase == phase]
        assert len(curve) == count
        rows = table[table.phase == phase]
        assert list(zip(rows.step, rows.loss, strict=True)) == curve
        assert boards[f"{phase}/loss"] == [(step, np.float32(value)) for step, value in curve]
        assert panes["loss"][phase] == curve
        assert sorted(set(services.wandb.run.curve(f"{phase}/loss"))) == curve
    assert (len(services.wandb.runs), services.wandb.run.exit_code) == (1, 0)
    assert len([post for post in services.slack.posts if post.thread_ts is None]) == 1
    assert "finished at step 21" in services.slack.texts[-1]

    (on_board,) = tensorboard_reader.accumulator(folder).Images("val/picture")
    (uploaded,) = (data for name, data in services.wandb.uploads.items() if name.endswith(".png"))
    for png in (
        on_board.encoded_image_string,
        uploaded,
        services.visdom.png("digits", "val/picture"),
    ):
        assert pixels(png) == all_plugins.PICTURE.tolist()

    addresses = set(addresses_in(trace.read_text()))
    assert addresses
    assert [each for each in addresses if not ipaddress.ip_address(each).is_loopback] == []
    secrets = API_KEY.encode(), TOKEN.encode(), SECRET.encode()
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert [file for file in files if any(s in file.read_bytes() for s in secrets)] == []
    assert not any(secret in body for body in services.wandb.bodies for secret in secrets)


def test_four_ranks_make_one_dashboard_run_and_one_thread(services, tmp_path):
    job = Parallel(epochs=1)
    results(run_ranks(4, parallel_training, tmp_path / "digits", job))
    assert [step for step, _ in services.wandb.run.curve("train/loss")] == [1, 2, 3]
    assert len(services.wandb.runs) == len(list(tmp_path.glob("digits/tensorboard/events*"))) == 1
    assert [step for step, _ in services.visdom.curves("digits")["loss"]["train"]] == [1, 2, 3]
    assert len([post for post in services.slack.posts if post.thread_ts is None]) == 1
