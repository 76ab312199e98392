"""The manual's recipe for Accelerate is killed and resumed, on one process and on two."""

import itertools
import os
import signal

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import traincore
from support.pages import run_page
from support.processes import run_child
from support.ranks import results, run_ranks
from support.training import timeless


def recipe(rank, size, folder, kill_in):
    """Sets the variables as `accelerate launch --cpu` does. Dies in its `kill_in`th update."""
    os.environ |= {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    if size > 1:
        os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))
    os.chdir(folder)
    updates = itertools.count(1)

    def die(*_):
        if next(updates) == kill_in:
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(die)
    script = run_page("accelerate.md")
    assert script["accelerator"].num_processes == size
    model, (x, y) = script["accelerator"].unwrap_model(script["model"]), script["val"].dataset[:]
    error = torch.nn.functional.mse_loss(model(x), y).item()
    assert script["run"].metrics["val/loss"] == pytest.approx(error, rel=1e-5)
    return {name: each.tolist() for name, each in model.state_dict().items()}


@pytest.mark.parametrize(("size", "steps"), [(1, 21), (2, 12)])
def test_the_recipe_resumes_exactly_and_silently(size, steps, tmp_path, monkeypatch):
    config = tmp_path / "traincore.toml"
    config.write_text("[plugins.checkpoint]\nbackground = false\n")  # committed before the kill
    monkeypatch.setenv("TRAINCORE_CONFIG", str(config))

    def start(name, kill_in=None):
        (tmp_path / name).mkdir(exist_ok=True)
        if size == 1:
            return [run_child(recipe, 0, size, tmp_path / name, kill_in)]
        return run_ranks(size, recipe, size, tmp_path / name, kill_in)

    broken, whole = (tmp_path / name / "runs/accelerate" for name in ("broken", "whole"))
    killed = start("broken", kill_in=11)
    assert killed[0].code == -signal.SIGKILL, killed[0].output
    saved = traincore.load(broken)
    assert (saved.step, saved.epoch > 0) == (9, True)
    resumed = start("broken")

    assert results(resumed) == results(start("whole"))
    assert timeless(broken) == timeless(whole)
    assert traincore.load(broken).step == steps
    assert "Resume verified" in resumed[0].output
    assert not [child.output for child in resumed if "traincore:" in child.output]
