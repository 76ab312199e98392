import json
import math
import os
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import traincore
from support.fitting import Fitting
from support.training import files_in
from traincore import ConfigError, Run
from traincore._cli import main
from traincore_checkpoint._retention import Retention, RetentionPolicy


def candidate(step, score=None, ends_epoch=False, size=10):
    scores = {} if score is None else {"val/x": score}
    name = f"{step}{'e' * ends_epoch}"
    return SimpleNamespace(
        name=name, step=step, ends_epoch=ends_epoch, size=size, scores=scores, finite=True
    )


def reasons_to_keep(candidates, policy):
    return Retention(policy, {}).reasons_to_keep(candidates)


SAVED = [
    *(candidate(10, math.nan), candidate(20, 3), candidate(20, 3, True), candidate(30, 1)),
    *(candidate(40, 1, True), candidate(50), candidate(60, 9, True), candidate(70)),
]


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, "50 60e 70"),
        ({"keep_last": 99}, "10 20e 30 40e 50 60e 70"),
        ({"keep_last": 1, "monitor": "val/x"}, "30 70"),
        ({"keep_last": 1, "monitor": "val/x", "mode": "max", "keep_best": 2}, "20e 60e 70"),
        ({"keep_last": 1, "monitor": "val/x", "keep_best": 99}, "20e 30 40e 60e 70"),
        ({"keep_last": 1, "keep_epochs": 2}, "40e 60e 70"),
        ({"keep_last": 1, "keep_every_steps": 30}, "30 60e 70"),
        ({"keep_last": 5, "monitor": "val/x", "max_bytes": 30}, "30 60e 70"),
        ({"monitor": "val/x", "keep_every_steps": 50, "max_bytes": 1}, "30 50 70"),
    ],
)
def test_retention(rules, kept):
    assert sorted(reasons_to_keep(SAVED, RetentionPolicy(**rules))) == kept.split()


counts = st.integers(1, 4)


@given(
    st.lists(st.tuples(st.none() | st.floats(), st.booleans()), min_size=1, max_size=20),
    st.builds(
        RetentionPolicy,
        keep_last=counts,
        monitor=st.just("val/x"),
        mode=st.sampled_from(["min", "max"]),
        keep_best=counts,
        keep_epochs=st.none() | counts,
        keep_every_steps=st.none() | counts,
        max_bytes=st.none() | st.integers(1, 80),
    ),
)
def test_rotating_after_each_save_keeps_what_must_stay_and_stays_in_budget(saves, policy):
    everything = [candidate(step, *save) for step, save in enumerate(saves, 1)]
    on_disk = []
    for saved in everything:
        reasons = reasons_to_keep([*on_disk, saved], policy)
        on_disk = [each for each in [*on_disk, saved] if each.name in reasons]
    scored = [each for each in everything if not math.isnan(each.scores.get("val/x", math.nan))]
    best = sorted(scored, key=lambda each: each.scores["val/x"], reverse=policy.mode == "max")
    every = policy.keep_every_steps
    milestones = everything[every - 1 :: every] if every else []
    protected = {each.name for each in (everything[-1], *best[: policy.keep_best], *milestones)}
    assert protected <= set(reasons)
    assert set(reasons_to_keep(on_disk, policy)) == set(reasons)
    if policy.max_bytes is None:
        assert reasons == reasons_to_keep(everything, policy)
    else:
        assert 10 * len(on_disk) <= max(policy.max_bytes, 10 * len(protected))


def train(folder, scores, epochs=None, **options):
    """Two steps an epoch. The model's weight is the number of steps taken."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    plugins = {"checkpoint": {"keep_last": 1, "monitor": "val/x", **options}}
    with Run(folder, state={"model": model}, plugins=plugins) as run:
        for epoch in run.epochs(epochs or len(scores)):
            for _ in run.train("ab"):
                model.weight.data += 1
            for _ in run.evaluate("c"):
                run.log({"x": scores[epoch]})
    return [checkpoint.step for checkpoint in run.checkpoints()]


def test_the_best_are_saved_and_kept_as_with_no_restart(tmp_path):
    scores = [math.nan, 5, 2, 3, 2.5, 4, 6]
    for epochs in (1, 3, 4, 7):
        restarted = train(tmp_path / "a", scores, epochs, keep_best=2, every_epochs=None)
    assert restarted == train(tmp_path / "b", scores, keep_best=2, every_epochs=None) == [6, 10, 14]
    assert traincore.load(tmp_path / "a", which="best").step == 6


def test_order_comes_from_the_step_and_not_from_times(tmp_path):
    train(tmp_path, [3, 2, 1], keep_last=3)
    for age, folder in enumerate(sorted(tmp_path.glob("checkpoints/*"))):
        os.utime(folder, (1000 - age, 1000 - age))
    assert train(tmp_path, [3, 2, 1, 0], keep_last=2) == [6, 8]


def test_milestones_are_saved_and_a_step_has_one_checkpoint(tmp_path):
    assert train(tmp_path, [4, 3, 2, 1], keep_every_steps=3) == [3, 6, 8]
    assert len(list(tmp_path.glob("checkpoints/*"))) == 3


@pytest.mark.parametrize(("order", "best"), [("step, score", 1), ("score, step", None)])
def test_a_score_counts_only_if_no_optimizer_stepped_since(order, best, tmp_path, caplog):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    plugins = {"checkpoint": {"monitor": "val/x"}}
    with Run(tmp_path, state={"optimizer": optimizer}, plugins=plugins) as run:
        for x in run.train([1, 2]):
            for action in order.split(", "):
                if action == "step":
                    optimizer.step()
                else:
                    [run.log({"x": x}) for _ in run.evaluate("a")]
    assert next((c.step for c in run.checkpoints() if c.rank == 1), None) == best
    assert ("no checkpoint has a score" in caplog.text) == (best is None)


def test_a_baseline_is_no_score_for_later_weights(tmp_path):
    with Run(tmp_path, plugins={"checkpoint": {"monitor": "val/x"}}) as run:
        [run.log({"x": 0}) for _ in run.evaluate("a")]
        list(run.train("ab"))
    assert [(checkpoint.step, checkpoint.rank) for checkpoint in run.checkpoints()] == [(2, None)]


def test_an_epochs_metric_counts_whichever_hook_logs_it(tmp_path):
    with Run(tmp_path, plugins={"checkpoint": {"monitor": "epoch/x", "keep_last": 1}}) as run:
        run.on("epoch_end")(lambda run: run.log({"x": [2, 1, 3][run.epoch]}))
        [list(run.train("a")) for _ in run.epochs(3)]
    assert [(checkpoint.step, checkpoint.rank) for checkpoint in run.checkpoints()] == [
        (2, 1),
        (3, 2),
    ]


def test_a_monitor_that_is_never_logged(tmp_path, caplog):
    with pytest.raises(ConfigError, match=r"'val/y'.*choose among: val/x"):
        train(tmp_path / "a", [1, 2], monitor="val/y")
    assert train(tmp_path / "b", [1, 2], monitor="test/x") == [4]
    assert "'test/x', which was never logged" in caplog.text
    with pytest.raises(ConfigError, match="full name"):
        train(tmp_path / "c", [1], monitor="x")


def test_a_steps_metric_picks_the_best_between_scheduled_saves_and_across_a_resume(tmp_path):
    options = {"monitor": "train/x", "every_steps": 4, "keep_every_steps": 5, "keep_last": 9}
    for max_steps in (4, None):
        with Run(tmp_path, plugins={"checkpoint": options}, max_steps=max_steps) as run:
            [run.log({"x": x}) for x in run.train([5, 3, 4, 9, 9, 4, 2, 9, 9, 9, 9])]
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [1, 2, 4, 5, 7, 8, 10, 11]
    assert run.outcome.best.step == 7


def test_the_outcome_names_the_best_of_all_attempts(tmp_path):
    train(tmp_path, [2, 1, 3])
    with Run(tmp_path, state={"model": torch.nn.Linear(1, 1, bias=False)}) as run:
        pass
    assert (run.outcome.best.step, run.outcome.checkpoint.step) == (4, 6)


def test_a_missing_score_is_pointed_out_only_if_something_was_saved(tmp_path, caplog):
    for save, warnings in [(False, 0), (True, 1)]:
        with traincore.Run(
            tmp_path / str(save), plugins={"checkpoint": {"monitor": "val/x"}}
        ) as run:
            [run.request_stop(save=save) for _ in run.train([0])]
            [run.log({"x": 1}) for _ in run.evaluate([0])]
        assert caplog.text.count("no checkpoint has a score") == warnings


def test_only_what_this_run_committed_is_deleted(tmp_path):
    run, on_disk = tmp_path / "run", tmp_path / "run/checkpoints"
    train(run, [3])
    train(tmp_path / "other", [2, 1])
    (ours,) = on_disk.iterdir()
    shutil.copytree(ours, on_disk / "my-favourite")
    shutil.copytree(ours, on_disk / "step-00000001")
    shutil.copytree(tmp_path / "other/checkpoints", on_disk, dirs_exist_ok=True)
    (on_disk / ".notes").mkdir()
    theirs = {
        path: data for path, data in files_in(on_disk).items() if not path.is_relative_to(ours)
    }
    (ours / "plot.png").write_text("mine")
    assert train(run, [3, 2, 1]) == [6]
    assert theirs.items() <= files_in(on_disk).items()
    assert [file.read_text() for file in on_disk.rglob("plot.png")] == ["mine"]


def test_a_checkpoint_renamed_during_the_run_stays_and_makes_room(tmp_path):
    plugins = {"checkpoint": {"every_steps": 1, "keep_last": 3}}
    with traincore.Run(tmp_path, plugins=plugins) as run:
        for _ in run.train(range(9)):
            if run.step == 4:
                run.checkpoints()[1].path.rename(tmp_path / "checkpoints/mine")
            elif run.step == 5:
                assert [checkpoint.step for checkpoint in run.checkpoints()] == [1, 3, 4]
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [7, 8, 9]
    assert traincore.load(tmp_path / "checkpoints/mine").step == 2


def checkpoints(*arguments):
    return CliRunner().invoke(main, ["checkpoints", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("run", [2, 1, 3, math.nan], keep_last=2)
    return tmp_path / "run"


def test_list(folder):
    rows = json.loads(checkpoints("list", "run", "--json").stdout)
    assert [(row["step"], row["epoch"], row["kept_for"], row["metrics"]) for row in rows] == [
        (4, 1, ["best"], {"val/x": 1}),
        (6, 2, ["last"], {"val/x": 3}),
        (8, 3, ["newest", "last"], {"val/x": "nan"}),
    ]
    first = folder / "checkpoints/step-00000004-epoch-0001"
    assert rows[0]["path"] == str(first)
    assert rows[0]["size"] == sum(file.stat().st_size for file in first.iterdir())
    assert checkpoints("list", "run").stdout.splitlines()[1].split()[-3:] == [
        "best",
        "val/x=1",
        first.name,
    ]
    assert "is not a run's folder" in checkpoints("list", ".").stderr


def test_verify_reports_damage_and_changes_nothing(folder):
    assert checkpoints("verify", folder).exit_code == 0
    os.truncate(folder / "checkpoints/step-00000006-epoch-0002/model.safetensors", 9)
    before = files_in(folder)
    result = checkpoints("verify", folder)
    assert (result.exit_code, result.stdout.count("whole")) == (1, 2)
    assert "step-00000006-epoch-0002/model.safetensors is damaged" in result.stdout
    assert files_in(folder) == before


@pytest.mark.parametrize(("choice", "step"), [(["--best"], 4), (["--last"], 8), (["--step", 6], 6)])
def test_export(choice, step, folder):
    for file, read in [("w.safetensors", safetensors.torch.load_file), ("w.pt", torch.load)]:
        assert checkpoints("export", folder, *choice, "-o", file).exit_code == 0
        assert read(file) == {"weight": torch.tensor([[step]])}
        assert "exists" in checkpoints("export", folder, "-o", file).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", 5, "-o", "w.pt"], "The steps are 4, 6, 8"),
        (["--best", "--last", "-o", "w.pt"], "Choose one"),
        (["-o", "w.bin"], "NAME.safetensors or NAME.pt"),
        (["--entry", "net", "-o", "w.pt"], "among: model"),
        (["-o", "run/run.json/w.pt"], "Cannot write run/run.json/w.pt"),
    ],
)
def test_export_names_a_mistake(arguments, message, folder):
    result = checkpoints("export", folder, *arguments)
    assert (result.exit_code > 0, message in result.stderr) == (True, True)


def test_export_makes_a_missing_folder(folder):
    assert checkpoints("export", folder, "-o", "new/deeper/w.pt").stderr == ""
    assert torch.load("new/deeper/w.pt") == {"weight": torch.tensor([[8]])}


def test_export_says_that_the_average_earned_the_best_score(tmp_path):
    job, output = Fitting({"average_decay": 0.5}, epochs=1), ["-o", tmp_path / "w.pt", "--force"]
    with job.run(tmp_path / "run", {"checkpoint": {"monitor": "val/loss"}}) as run:
        job.fit(run)
    assert "--entry average" in checkpoints("export", run.folder, "--best", *output).stderr
    for choice in (["--last"], ["--best", "--entry", "average"]):
        assert checkpoints("export", run.folder, *choice, *output).stderr == ""
    assert torch.equal(torch.load(output[1])["0.weight"], run.state["average"][0].weight)


def test_prune(folder):
    before = files_in(folder)
    assert checkpoints("prune", folder).stdout == "Nothing to delete.\n"
    dry = checkpoints("prune", folder, "--keep-last", 1, "--dry-run")
    assert dry.stdout == "Would delete step-00000006-epoch-0002\n"
    with traincore.lock_run(folder):
        assert "live process" in checkpoints("prune", folder, "--keep-last", 1).stderr
    assert files_in(folder) == before
    checkpoints("prune", folder, "--keep-last", 1)
    assert [row["step"] for row in json.loads(checkpoints("list", folder, "--json").stdout)] == [
        4,
        8,
    ]


@pytest.mark.parametrize("file", ["w.safetensors", "w.pt"])
def test_an_exported_file_has_the_permissions_that_the_umask_allows(file, folder):
    before = os.umask(0o027)
    try:
        checkpoints("export", folder, "-o", file)
    finally:
        os.umask(before)
    assert (folder.parent / file).stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in folder.parent.iterdir()) == ["run", file]
