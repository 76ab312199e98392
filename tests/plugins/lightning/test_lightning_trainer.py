"""What the Trainer logs and keeps, how it works with the plugins, and what it refuses."""

import csv
import shutil
from textwrap import dedent

import pytest

import traincore
from support.pages import python_of
from support.tensorboard_reader import read_scalars

KILLED = {"signal_at": ("batch", 12)}


def finished(child):
    assert child.code == 0, child.output
    return child.result


def values_of(folder, phase, name):
    return [it.values[name] for it in traincore.history(folder) if it.phase == phase]


def test_the_manuals_script_runs(jobs, tmp_path):
    child = jobs.run("run_manual_page", tmp_path, "plugins/lightning.md")
    assert "trainer" in finished(child)


def test_the_records_hold_what_lightning_computes_in_an_unbroken_run(jobs, tmp_path):
    folder = tmp_path / "run"
    stock = finished(jobs.run("fit", tmp_path / "stock", {}, True))
    jobs.run("fit", folder, KILLED)
    finished(jobs.run("fit", folder, {}))
    records = traincore.history(folder)
    assert [it.phase for it in records] == (["train"] * 7 + ["val", "epoch"]) * 3
    assert [it.step for it in records if it.phase == "train"] == list(range(1, 22))
    assert set(records[0].values) == {"loss", "size", "error"}
    assert values_of(folder, "train", "loss") == stock.losses
    for name in ("val_loss", "worst"):
        expected = [each[name] for each in stock.validations]
        assert values_of(folder, "val", name) == pytest.approx(expected)
    for name in ("loss", "size", "error"):
        expected = [each[name] for each in stock.epochs]
        assert values_of(folder, "epoch", name) == pytest.approx(expected)
    assert values_of(folder, "epoch", "count") == [17, 34, 51]
    assert traincore.read_run(folder).hparams == {"batch_size": 4, "lr": 0.02}
    assert set(traincore.load(folder).state) == {"model", "optimizer", "scheduler", "lightning"}


def test_a_step_is_one_group_of_accumulated_batches(jobs, tmp_path):
    job = {"trainer": {"accumulate_grad_batches": 3, "max_epochs": 1}}
    losses = finished(jobs.run("fit", tmp_path, job)).losses
    expected = [sum(losses[:3]) / 3, sum(losses[3:6]) / 3, losses[6]]
    assert values_of(tmp_path, "train", "loss") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "best"),
    [({"monitor": "val_loss"}, "val/val_loss"), ({"monitor": "worst"}, "epoch/worst")],
)
def test_a_model_checkpoint_keeps_its_meaning_over_a_resume(settings, best, jobs, tmp_path):
    folder = tmp_path / "run"
    job = {
        "callbacks": [("ModelCheckpoint", settings | {"save_top_k": 2})],
        "trainer": {"logger": True, "max_epochs": 4},
        "traincore": {"plugins": {"checkpoint": {"keep_last": 1}}},
    }
    stock = finished(jobs.run("fit", tmp_path / "stock", job, True))
    jobs.run("fit", folder, job | {"signal_at": ("batch", 16)})
    child = jobs.run("fit", folder, job)
    assert (finished(child).best, child.output) == (stock.best, "")
    names = [sorted(it.name for it in at.rglob("*.ckpt")) for at in (folder, tmp_path / "stock")]
    assert names[0] == names[1]
    loaded = traincore.load(folder, which="best")
    assert stock.best.endswith(f"step={loaded.step}.ckpt")
    assert loaded.metrics[best] == min(values_of(folder, *traincore.split_name(best)))


def test_a_monitor_that_only_sounds_like_a_validations_is_left_to_lightning(jobs, tmp_path):
    child = jobs.run("fit", tmp_path, {"callbacks": [("ModelCheckpoint", {"monitor": "late_val"})]})
    assert finished(child).best.endswith("step=21.ckpt")
    assert "no checkpoint has a score" in child.output


def test_every_n_train_steps_is_the_interval_of_the_runs_checkpoints(jobs, tmp_path):
    job = {"callbacks": [("ModelCheckpoint", {"every_n_train_steps": 5})]}
    job |= {"traincore": {"plugins": ["checkpoint"]}}
    jobs.run("fit", tmp_path, job | KILLED)
    assert traincore.load(tmp_path).step == 10
    child = jobs.run("fit", tmp_path, job)
    assert (len(finished(child).losses), child.output) == (11, "")


def test_a_moved_run_redoes_steps_and_ends_with_the_files_of_an_unbroken_one(jobs, tmp_path):
    job = {"callbacks": [("ModelCheckpoint", {"every_n_train_steps": 3, "save_last": True})]}
    job |= {"traincore": {"plugins": {"checkpoint": {"every_steps": 3}}}}
    jobs.run("fit", tmp_path / "old", job | {"signal_at": ("batch", 13)})
    folder = (tmp_path / "old").rename(tmp_path / "new")
    shutil.rmtree(traincore.load(folder).path)  # as if the kill had come before its commit
    child = jobs.run("fit", folder, job)
    assert (len(finished(child).losses), child.output) == (12, "")
    assert {it.name for it in folder.rglob("*.ckpt")} == {"epoch=2-step=21.ckpt", "last.ckpt"}


def test_check_resume_finds_the_manuals_script_exact_and_leaves_its_folder_alone(jobs, tmp_path):
    [script] = python_of("plugins/lightning.md")
    code, report = finished(jobs.run("rehearse", tmp_path, script.partition("assert")[0]))
    assert code == 0, report
    assert [it.name for it in tmp_path.iterdir()] == ["train.py"]


def test_the_plugins_work_and_the_mirror_brings_a_lost_run_back(jobs, tmp_path):
    folder = tmp_path / "run"
    plugins = {
        "checkpoint": {"every_steps": 2, "mirror": (tmp_path / "mirror").as_uri()},
        "early-stopping": {"monitor": "val/rising", "patience": 2},
        "monitor": {"every": 1},
        "tensorboard": {},
    }
    job = {"traincore": {"extra_plugins": plugins}, "trainer": {"max_epochs": 9}}
    stopped = jobs.run("fit", folder, job | KILLED | {"signal": 15})
    assert stopped.code == 143, stopped.output
    shutil.rmtree(folder)
    child = jobs.run("fit", folder, job)
    stock = finished(jobs.run("fit", tmp_path / "stock", {}, True))
    assert (finished(child).weights, len(child.result.losses)) == (stock.weights, 9)
    assert "did not improve" in child.output
    assert traincore.read_run(folder).status == "stopped"
    curves = read_scalars(folder)
    assert [value for _, value in curves["train/loss"]] == stock.losses
    assert [step for step, _ in curves["train/grad_norm"]] == list(range(1, 22))
    with (folder / "metrics.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 27


def test_ckpt_path_counts_only_until_the_run_has_a_checkpoint(jobs, tmp_path):
    first = {"callbacks": [("ModelCheckpoint", {})], "trainer": {"max_epochs": 1}}
    path = tmp_path / "old" / finished(jobs.run("fit", tmp_path / "old", first, True)).best
    job = {"fit": {"ckpt_path": path}, "callbacks": [("ModelCheckpoint", {})]}
    stock = finished(jobs.run("fit", tmp_path / "stock", job, True))
    assert "that start is not exact" in jobs.run("fit", tmp_path / "run", job | KILLED).output
    child = jobs.run("fit", tmp_path / "run", job)
    assert (finished(child).weights, child.result.position) == (stock.weights, (3, 21))
    assert "traincore:" not in child.output


def run_code(jobs, folder, code):
    return jobs.run("run_code", folder, dedent(code))


def test_trials_leave_the_run_alone_and_a_second_fit_trains_on(jobs, tmp_path):
    code = """
        trainer, job = prepare(folder / "trial", {"trainer": {"fast_dev_run": True}})
        trainer.fit(Model(job), Data(job))
        trainer, job = prepare(None, {"trainer": {"max_epochs": 1, "enable_progress_bar": True}})
        model, data = Model(job), Data(job)
        Tuner(trainer).lr_find(model, datamodule=data, num_training=5, update_attr=False)
        result = [list(folder.rglob("run.json"))]
        for trainer.fit_loop.max_epochs in (1, 2):
            trainer.fit(model, data)
            result.append((trainer.outcome.step, trainer.global_step, trainer.run))
    """
    assert finished(run_code(jobs, tmp_path, code)) == [[], (7, 7, None), (14, 14, None)]
    assert traincore.load(tmp_path / "lightning_logs/traincore").step == 14


REFUSED = {
    "strategy deepspeed_stage_2": "Trainer(strategy='deepspeed_stage_2')",
    "strategy ModelParallelStrategy": "Trainer(strategy=strategies.ModelParallelStrategy())",
    "folder must be local": "Trainer(default_root_dir='memory://run')",
    "has 'plugin'. Run takes": "Trainer(traincore={'plugin': []})",
    "traincore= is a list": "Trainer(traincore=['csv'])",
    "import lightning.pytorch as pl": "Trainer().fit(type('M', (OldModule,), {})())",
    "dataloader_iter": "Trainer().fit(Iterating(job))",
    "Tuner before fit": "fit(folder, {'callbacks': [('LearningRateFinder', {})]})",
    "saves 'model' itself": "fit(folder, {'traincore': {'state': {'model': {}}}})",
    "fit_loop.on_advance_start, which lightning": "del _FitLoop.on_advance_start; Trainer()",
}


def test_what_cannot_be_resumed_is_refused_before_anything_is_written(jobs, tmp_path):
    code = f"""
        from lightning.pytorch import strategies
        from lightning.pytorch.loops import _FitLoop
        from pytorch_lightning import LightningModule as OldModule
        from traincore import ConfigError
        from traincore_lightning import Trainer

        class Iterating(Model):
            def training_step(self, dataloader_iter): ...

        result, job = [], SimpleNamespace(**DEFAULTS)
        for line in {list(REFUSED.values())}:
            try:
                exec(line)
            except ConfigError as error:
                result.append(str(error))
    """
    for expected, error in zip(REFUSED, finished(run_code(jobs, tmp_path, code)), strict=True):
        assert expected in error
    assert not list(tmp_path.iterdir())


def test_what_may_not_resume_exactly_is_named_at_the_start(jobs, tmp_path):
    job = {
        "callbacks": [("StochasticWeightAveraging", {"swa_lrs": 0.1})],
        "trainer": {"val_check_interval": "00:01:00:00"},
        "signal_at": ("batch", 1),
    }
    output = jobs.run("fit", tmp_path, job).output
    assert "may not be exact: StochasticWeightAveraging" in output
    assert "may not be exact: val_check_interval" in output


def test_state_that_cannot_be_stored_fails_in_the_first_step(jobs, tmp_path):
    code = """
        Model.on_save_checkpoint = lambda self, checkpoint: checkpoint.update(odd=object())
        fit(folder, {"traincore": {"plugins": ["checkpoint"]}})
    """
    assert "['odd']" in run_code(jobs, tmp_path, code).output.rpartition("StateError")[2]
    assert traincore.read_run(tmp_path).attempts[-1]["step"] == 1


def test_an_omegaconf_config_that_does_not_resolve_is_kept_as_written(jobs, tmp_path):
    code = """
        from omegaconf import OmegaConf

        trainer, job = prepare(folder, {"trainer": {"max_epochs": 1}})
        model = Model(job)
        model._hparams = OmegaConf.create({"lr": 0.02, "rate": "${lr}", "odd": ["???", "${no}"]})
        Model.on_save_checkpoint = lambda self, checkpoint: None
        trainer.fit(model, Data(job))
    """
    finished(run_code(jobs, tmp_path, code))
    hparams = {"batch_size": 4, "lr": 0.02, "rate": 0.02, "odd": ["???", "${no}"]}
    assert traincore.load(tmp_path).hparams == hparams
