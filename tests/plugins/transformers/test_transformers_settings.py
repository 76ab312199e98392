"""The Trainer's arguments keep their meaning, its logs are the history, and plugins work."""

import csv
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import traincore
from support.tensorboard_reader import accumulator
from support.transformers_processes import run_job


def train(folder, function="train", **job):
    child = run_job(function, folder, **job)
    assert child.code == 0, child.output
    assert "traincore:" not in child.output
    return child.result


def saved_steps(folder):
    return sorted(traincore.load(path).step for path in folder.glob("checkpoints/step-*"))


def logged(folder, phase, name):
    records = traincore.history(folder)
    return [(r.step, r.values[name]) for r in records if r.phase == phase and name in r.values]


def in_logs(result, name):
    return [(entry["step"], entry[name]) for entry in result["logs"] if name in entry]


@pytest.mark.parametrize(
    ("job", "logged_at", "saved_at"),
    [
        ({}, [4, 8, 12], [3, 6, 9, 12, 15]),
        ({"save_steps": 0.4, "save_total_limit": 2, "logging_steps": 7}, [7, 14], [12, 15]),
        ({"logging_strategy": "epoch", "save_strategy": "epoch"}, [5, 10, 15], [5, 10, 15]),
        ({"logging_first_step": True, "save_strategy": "no"}, [1, 4, 8, 12], [15]),
    ],
)
def test_the_trainers_logs_are_the_history_and_it_decides_the_saves(
    job, logged_at, saved_at, tmp_path
):
    result = train(tmp_path, **job)
    for name in ("loss", "grad_norm", "learning_rate"):
        assert logged(tmp_path, "train", name) == in_logs(result, name)
    assert [step for step, _ in logged(tmp_path, "train", "loss")] == logged_at
    assert logged(tmp_path, "val", "loss") == in_logs(result, "eval_loss") != []
    assert logged(tmp_path, "run", "train_loss") == [(15, result["loss"])]
    assert saved_steps(tmp_path) == saved_at
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("model", ["gpt", "lora"])
def test_the_best_model_is_kept_loaded_and_saved_for_from_pretrained(model, tmp_path):
    job = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 3}
    trained, reloaded = train(
        tmp_path, "train_and_reload", model=model, load_best_model_at_end=True, **job
    )
    best_step, _ = max(logged(tmp_path, "val", "loss"), key=lambda pair: pair[1])
    best = traincore.load(tmp_path, which="best")
    assert best.step == best_step < 12
    assert saved_steps(tmp_path) == [best_step, 12, 15]
    assert (
        trained == reloaded == {name: each.tolist() for name, each in best.state["model"].items()}
    )


def test_plugins_work_and_another_machine_resumes_from_the_mirror(tmp_path):
    plugins = {
        "checkpoint": {"mirror": f"file://{tmp_path}/mirror"},
        "early-stopping": {"mode": "max", "patience": 3, "min_delta": 10},
        "monitor": {"every": 1},
        "tensorboard": {},
    }
    job = {"traincore": {"extra_plugins": plugins}}
    stock = train(tmp_path / "stock", stock=True, flag=("on_step_end", 12, "should_training_stop"))
    first = run_job("train", tmp_path / "first", at=("on_step_end", 7, signal.SIGTERM), **job)
    assert first.code == 128 + signal.SIGTERM, first.output
    shutil.rmtree(tmp_path / "first")

    folder = tmp_path / "second"
    assert train(folder, **job) == stock
    assert (traincore.read_run(folder).status, len(traincore.read_run(folder).attempts)) == (
        "stopped",
        2,
    )
    assert [step for step, _ in logged(folder, "train", "lr/0")] == list(range(1, 13))
    assert [each.step for each in accumulator(folder).Scalars("val/loss")] == [3, 6, 9, 12]
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["phase"] == "train" and row["loss"]]
    assert [(int(row["step"]), float(row["loss"])) for row in rows] == in_logs(stock, "loss")


def test_check_resume_finds_it_exact(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    job = {"metric_for_best_model": "loss", "per_device_eval_batch_size": 1}
    script = f"from support.transformers_jobs import train; train('run', **{job})"
    check = [sys.executable, "-m", "traincore", "check-resume", "--evaluation-batches", "2", "--"]
    done = subprocess.run(
        [*check, sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "killed in mid-epoch" in done.stdout
    assert "killed in an evaluation" in done.stdout
    assert "warned" not in done.stdout
    assert not (tmp_path / "run/run.json").exists()


def test_other_evaluations_get_their_own_names(tmp_path):
    train(tmp_path, "train_with_other_evaluations", max_steps=3)
    records = [(r.step, r.phase, sorted(r.values)) for r in traincore.history(tmp_path)]
    assert records[:4] == [
        (2, "test", ["loss"]),
        (2, "train_set", ["loss"]),
        (2, "eval", ["own"]),
        (3, "val", ["long_loss", "short_loss"]),
    ]


def test_the_runs_arguments_are_passed_on(tmp_path):
    plugins = ["monitor", {"checkpoint": {"keep_every_steps": 7}}]
    given = {"plugins": plugins, "hparams": {"a": 1}, "state": {"totals": {"b": 2}}}
    train(tmp_path, traincore=given, save_total_limit=1, logging_steps=500)
    assert saved_steps(tmp_path) == [7, 14, 15]
    loaded = traincore.load(tmp_path)
    assert (loaded.hparams, loaded.state["totals"]) == ({"a": 1}, {"b": 2})


def test_what_cannot_be_kept_is_refused_before_anything_is_written(tmp_path):
    (stock := tmp_path / "checkpoint-3").mkdir()
    (stock / "trainer_state.json").touch()
    train_with = "trainer.{}; trainer.train()".format
    subclass = "make_trainer(folder, kind=type('Own', (type(trainer),), {%r: print})).train()"
    refused = {
        train_with("is_deepspeed_enabled = True"): "DeepSpeed",
        train_with("args.fsdp = True"): "FSDP",
        train_with("args.auto_find_batch_size = True"): "auto_find_batch_size",
        train_with("args.ignore_data_skip = True"): "ignore_data_skip",
        "make_trainer(folder, enable_jit_checkpoint=True).train()": "enable_jit_checkpoint",
        "make_trainer(folder, optim='lomo').train()": "lomo",
        "trainer.train(trial={})": "hyperparameter_search",
        f"trainer.train({str(stock)!r})": "saved by the stock Trainer",
        subclass % "get_resumed_dataloader": "skipped twice",
        "make_trainer(folder, traincore=['csv'])": "Pass a mapping",
        "make_trainer(folder, traincore={'folder': 'x'})": "folder is output_dir",
        train_with("traincore['plugins'] = 'csv'"): "plugins= is a str",
        train_with("traincore['state'] = {'model': {}}"): "saves itself",
        "make_trainer(folder, load_best_model_at_end=True, traincore={'plugins': []}).train()": (
            "needs checkpoints"
        ),
        "trainer.train(resume_from_checkpoint=True)": "has no checkpoint",
        "del transformers.Trainer._run_epoch; make_trainer(folder)": "no Trainer._run_epoch",
    }
    folder = tmp_path / "run"
    errors = train(folder, "errors_of", statements=list(refused))
    for (statement, expected), error in zip(refused.items(), errors, strict=True):
        assert expected in (error or ""), statement
    assert not (folder / "run.json").exists()


def test_what_has_another_effect_is_named(tmp_path):
    statement = "trainer.args.push_to_hub = trainer.args.save_only_model = True; trainer.train()"
    child = run_job("errors_of", tmp_path, [statement])
    assert child.result == [None], child.output
    assert "traincore: push_to_hub" in child.output
    assert "traincore: save_only_model" in child.output
