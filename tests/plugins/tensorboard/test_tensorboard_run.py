"""Real training with the plugin on, killed and resumed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import traincore
from support.tensorboard_reader import (
    eventually,
    read_hparams,
    read_media_steps,
    read_scalars,
    serve,
)


def train(folder, after_step=lambda step: None):
    """Three epochs of 20 steps. Only the environment can turn TensorBoard on."""
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.rand(80, 1, 5, 5), torch.rand(80, 1))
    loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(25, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with traincore.Run(
        folder,
        state={"model": model, "optimizer": optimizer},
        hparams={"optimizer": {"lr": 0.01}, "clip": None, "api_key": "hunter2hunter2"},
        plugins={"checkpoint": {"every_steps": 40}},
        strict=True,
    ) as run:
        for _ in run.epochs(3):
            for x, y in run.train(loader):
                loss = (model(x) - y).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log({"loss": loss})
                if run.step % 15 == 0:
                    run.log({"weights": traincore.Histogram(model[2].weight)})
                after_step(run.step)
            for x, y in run.evaluate(loader):
                run.log({"loss": (model(x) - y).square().mean()})
                if run.batch == 0:
                    run.log({"inputs": traincore.Image(x, caption="key hunter2hunter2")})
    return model[2].weight


def train_until_killed(folder):
    def last_shown_step():
        if not Path(folder, "tensorboard").exists():
            return None
        return read_scalars(folder).get("train/loss", [(None,)])[-1][0]

    def die_past_a_checkpoint(step):
        if step == 48:
            eventually(last_shown_step, 47)
            eventually(lambda: any(Path(folder).glob("checkpoints/*/manifest.json")), True)
            os.kill(os.getpid(), signal.SIGKILL)

    train(folder, die_past_a_checkpoint)


def test_a_killed_run_shows_each_point_once_and_keeps_its_weights(tmp_path, monkeypatch):
    weights = train(tmp_path / "plain")
    assert not (tmp_path / "plain/tensorboard").exists()
    expected = {}
    for record in traincore.history(tmp_path / "plain"):
        point = (record.step, float(np.float32(record.values["loss"])))
        expected.setdefault(f"{record.phase}/loss", []).append(point)
    assert [step for step, _ in expected["train/loss"]] == list(range(1, 61))

    folder = tmp_path / "killed"
    monkeypatch.setenv("TRAINCORE_PLUGINS", "tensorboard")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    assert subprocess.run([sys.executable, __file__, folder]).returncode == -signal.SIGKILL
    with serve(tmp_path) as server:
        eventually(lambda: server.scalars(folder).get("train/loss"), expected["train/loss"][:47])
        assert torch.equal(train(folder), weights)
        eventually(lambda: server.scalars(folder), expected)

    assert read_scalars(folder) == expected
    assert read_media_steps(folder) == {
        "train/weights": [15, 30, 45, 60],
        "val/inputs": [20, 40, 60],
        "val/inputs/caption": [20, 40, 60],
    }
    assert read_hparams(folder) == {"optimizer.lr": 0.01, "clip": "None", "api_key": "[hidden]"}
    assert not any(b"hunter2" in path.read_bytes() for path in folder.glob("tensorboard/*"))


if __name__ == "__main__":
    train_until_killed(sys.argv[1])
