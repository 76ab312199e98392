"""`traincore runs` on a sweep: choosing, grouping, the best step, and CSV."""

import csv
import io
import math
import re
import statistics

import pandas as pd
import pytest

import traincore
from support.sweeps import call, json_of, train, write
from traincore._history import columns
from traincore_console._runs import runs


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The last values favour lr=0.01, and the best ones lr=0.1."""
    folder = tmp_path_factory.mktemp("sweep")
    odd = {"amp": True, "sizes": [8, "a"], "decay": "1e-3", "opt": {"name": "adam w"}, "step": 7}
    train(folder / "fast/0", {"lr": 0.1, "seed": 0} | odd, [3, 1.0, 4.0])
    train(folder / "fast/1", {"lr": 0.1, "seed": 1, "amp": False}, [1.5, 2, 5.0])
    train(folder / "slow/0", {"lr": 0.01, "seed": 2**62 + 1}, [4, 3, 2.0])
    train(folder / "slow/1", {"lr": 0.01, "seed": 2**62}, [4, 2.5])
    return folder


def names(*arguments):
    return " ".join(row["run"] for row in json_of(runs, *arguments))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["lr=0.1", "val/loss<4.5"], "fast/0"),
        ([" lr == 1e-2 "], "slow/0 slow/1"),
        (["lr!=0.1", "step>=6"], "slow/0"),
        (["val/loss:min<=1.5"], "fast/0 fast/1"),
        (["acc>0.15", "train/tokens=600", "status=completed"], "fast/0 fast/1 slow/0"),
        ([f"seed={2**62 + 1}"], "slow/0"),
        (["amp=true"], "fast/0"),
        (["amp!=False"], "fast/0 slow/0 slow/1"),
        (["amp=none"], "slow/0 slow/1"),
        (["sizes=[8,a]", "decay=0.001", "decay<1", "opt.name='adam w'"], "fast/0"),
        (["hparams.step=7"], "fast/0"),
        (["run=*/1"], "fast/1 slow/1"),
        (["status=killed"], ""),
        (["lr=3", "val/loss<2"], ""),
    ],
)
def test_where_keeps_the_runs_that_pass_every_condition(sweep, conditions, expected):
    assert names(sweep, *(f"--where={each}" for each in conditions)) == expected


def test_a_name_may_hold_a_sign_and_nan_is_below_nothing(tmp_path):
    for name, value in ("a", 0.5), ("b", math.nan):
        write(tmp_path / name, [(1, 0, "val", {"recall@k=5": value})])
    assert names(tmp_path, "--where", "val/recall@k=5<1") == "a"
    assert names(tmp_path, "--where", "recall@k=5=nan") == "b"


def test_when_no_run_passes_it_says_so(sweep):
    result = call(runs, sweep, "--where", "lr>1", "--group-by", "lr", "--at", "val/loss:min")
    assert (result.stdout, result.stderr) == ("", "None of the 4 runs passes --where.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--where", "sede=0"], "Cannot filter by 'sede'. Did you mean 'seed'"),
        (["--where", "name=adam"], "Did you mean 'opt.name'"),
        (["--where", "val/los<2"], "Did you mean 'val/loss'"),
        (["--where", "loss<2"], "ambiguous. Choose from: train/loss, val/loss, epoch/loss"),
        (["--where", "status=complete"], "Did you mean 'completed'"),
        (["--where", "val/loss"], "compares nothing.*in quotes"),
        (["--where", "lr=>0.1"], "needs a number after =, and not '>0.1'"),
        (["--where", "lr=0.1 and seed=0"], "repeat --where"),
        (["--where", "lr=1/10"], "needs a number"),
        (["--where", "opt.name<b"], "needs a number after <"),
        (["--group-by", "LR"], "Cannot group by 'LR'.*Did you mean 'lr'"),
        (["--group-by", "lr", "--sort", "seed"], "not grouped by it"),
        (["--at", "val/loss"], "Add :min or :max"),
        (["--at", "val/los:min"], "Did you mean 'val/loss'"),
        (["--at", "loss:min"], "ambiguous"),
        (["--csv", "--json"], "Choose one"),
    ],
)
def test_a_mistake_is_named(sweep, arguments, message):
    with pytest.raises(traincore.ConfigError, match=message):
        call(runs, sweep, *arguments)


def cells(*arguments):
    return [re.split("  +", line) for line in call(runs, *arguments).stdout.splitlines()]


def test_groups_have_a_count_and_a_deviation_and_the_header_says_which_values(sweep):
    arguments = sweep, "--group-by", "lr", "-m", "val/loss", "--sort", "val/loss"
    assert cells(*arguments) == [
        ["lr", "count", "step", "val/loss", "(last values)"],
        ["0.01", "2", "5 ± 1.414", "2.25 ± 0.3536"],
        ["0.1", "2", "6 ± 0", "4.5 ± 0.7071"],
    ]
    assert cells(*arguments, "--at", "val/loss:min") == [
        ["lr", "count", "step", "val/loss", "(best step, by val/loss:min)"],
        ["0.1", "2", "3 ± 1.414", "1.25 ± 0.3536"],
        ["0.01", "2", "5 ± 1.414", "2.25 ± 0.3536"],
    ]


def test_a_plain_table_in_a_pipe_keeps_its_header_and_says_it_aside(sweep):
    result = call(runs, sweep / "slow")
    assert result.stdout.split("\n")[0].split()[-1] == "val/loss"
    assert result.stderr == "(last values)\n"


def test_groups_as_json_and_csv_have_every_digit(sweep):
    arguments = sweep, "--group-by", "lr", "-m", "val/loss"
    spread = {"mean": 4.5, "std": pytest.approx(statistics.stdev([4, 5])), "count": 2}
    assert json_of(runs, *arguments)[1] == {
        "group": {"lr": 0.1},
        "count": 2,
        "runs": ["fast/0", "fast/1"],
        "step": {"mean": 6, "std": 0, "count": 2},
        "metrics": {"val/loss": spread},
    }
    row = pd.read_csv(io.StringIO(call(runs, *arguments, "--csv").stdout)).iloc[1]
    assert {part: row[f"val/loss:{part}"] for part in spread} == spread


def test_several_hparams_make_a_group_and_groups_sort_by_count(sweep):
    for by in ["--group-by", "lr,amp"], ["--group-by", "lr", "--group-by", "amp"]:
        assert [row[:3] for row in cells(sweep, *by, "--sort", "count")[1:]] == [
            ["0.1", "False", "1"],
            ["0.1", "True", "1"],
            ["0.01", "None", "2"],
        ]


def test_a_group_hides_neither_a_missing_value_nor_a_diverged_run(tmp_path):
    for name, lr, values in ("a", 1, {"x": 1, "y": 1}), ("b", 1.0, {"x": math.nan}):
        write(tmp_path / name, [(1, 0, "val", values)], hparams={"lr": lr})
    (tmp_path / "c").mkdir()
    (tmp_path / "c/run.json").write_text("{")
    assert cells(tmp_path, "--group-by", "lr")[1:] == [["1", "2", "1 ± 0", "nan ± nan", "1 (n=1)"]]
    assert json_of(runs, tmp_path, "--group-by", "lr")[0]["metrics"]["val/x"]["mean"] == "nan"


def test_at_shows_every_metric_and_the_step_as_of_the_best_step(sweep):
    shown = "-m", "acc", "-m", "train/loss", "-m", "epoch/loss", "-m", "acc:max"
    [row] = json_of(runs, sweep, "--at", "val/loss:min", "--where", "val/loss<1.2", *shown)
    assert (row["run"], row["step"], row["at"]) == ("fast/0", 4, "val/loss:min")
    assert row["metrics"] == {
        "val/acc": 0.1,
        "train/loss": 1 / 4,
        "epoch/loss": pytest.approx((1 / 3 + 1 / 4) / 2),
        "val/acc:max": 0.2,
        "val/loss": 1.0,
    }


@pytest.mark.parametrize("chunk_bytes", [1, 10**6])
def test_at_takes_the_first_best_record_and_no_later_step(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(columns, "_CHUNK_BYTES", chunk_bytes)
    rows = [(1, 0, "val", {"x": math.nan}), (1, 0, "other", {"z": 1})]
    rows += [(2, 0, "val", {"x": x, "y": y}) for y, x in enumerate([5, 9, 7])]
    rows += [(2, 0, "epoch", {"e": 2}), (3, 0, "val", {"x": 9, "y": 3}), (3, 0, "test", {"t": 1})]
    write(tmp_path / "a", rows, frame=1)
    write(tmp_path / "b", rows[:2])
    best, none = json_of(runs, tmp_path, "--at", "x:max", "-m", "*")
    assert (best["step"], none["step"], none["metrics"]) == (2, None, {})
    assert best["metrics"] == {"val/x": 9, "other/z": 1, "val/y": 1, "epoch/e": 2}


def test_it_unpacks_only_what_it_shows_and_opens_no_run_that_an_hparam_excludes(
    tmp_path, monkeypatch, caplog
):
    rows = [(step, 0, "train", {"loss": 1.0, "lr": 0.1}) for step in range(1, 11)]
    write(tmp_path / "a", [*rows, (10, 0, "val", {"acc": 0.5})], hparams={"lr": 1}, frame=10)
    write(tmp_path / "b", [], hparams={"lr": 2})
    (tmp_path / "b/history/attempt-0001.journal").write_text("damaged")
    unpacked, unpack = [], columns._rows_by_shape
    monkeypatch.setattr(columns, "_rows_by_shape", lambda f: unpacked.append(f) or unpack(f))

    [row] = json_of(runs, tmp_path, "--where", "lr=1", "--sort", "lr")
    assert (row["step"], row["metrics"]) == (10, {"val/acc": 0.5})
    assert [frame[2:] for frames in unpacked for frame in frames] == [(11, 1)]
    assert not caplog.text
    assert names(tmp_path, "--where", "status=unreadable") == "b"


def test_it_takes_several_folders(sweep):
    assert names(sweep / "slow", sweep / "fast/1", sweep / "slow/0") == "fast/1 slow/0 slow/1"


def test_csv_has_every_digit_and_no_formula(tmp_path):
    hparams = {"=name": "=1+1", "shift": -1, "note": "a,\n@b", "sizes": [1, "é"]}
    write(tmp_path / "-a", [(1, 0, "+val", {"x": -1 / 3})], hparams=hparams)
    write(tmp_path / "b", [])
    assert list(csv.reader(io.StringIO(call(runs, tmp_path, "--csv").stdout))) == [
        ["run", "status", "step", "'=name", "shift", "note", "sizes", "'+val/x"],
        ["'-a", "completed", "1", "'=1+1", "-1", "'a,%0A@b", '[1, "é"]', repr(-1 / 3)],
        ["b", "completed", "0", "", "", "", "", ""],
    ]
