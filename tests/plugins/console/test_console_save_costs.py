"""The summary's line about what saving cost."""

import re
from pathlib import Path

import pytest

import traincore
from traincore_console._save_costs import SaveCosts


def test_the_summary_has_the_sum_of_this_attempts_saves(tmp_path, capsys):
    plugins = {"console": {}, "checkpoint": {"every_steps": 1, "every_epochs": None}}
    for steps in (2, 5):
        costs = SaveCosts()
        with traincore.Run(tmp_path, plugins=plugins, max_steps=steps) as run:
            run.on("checkpoint_saved")(costs.add)
            list(run.train(range(9)))
        *_, line, outcome, _ = capsys.readouterr().err.splitlines()
    assert " at step 5 " in outcome
    assert re.fullmatch(r"3 saves cost training .* \(\d+\.\d\d%\)", line)
    assert line.partition("(")[0] == costs.lines(1)[0].partition("(")[0]


@pytest.mark.parametrize(
    ("each", "lines"),
    [
        ([0.0123], ["1 save cost training 12 ms (0.01%)"]),
        ([1.5, None, 1.0], ["2 saves cost training 2.5 s (2.50%)"]),
        ([None], []),
    ],
)
def test_only_measured_saves_count(each, lines):
    costs = SaveCosts()
    for cost in each:
        costs.add(traincore.Checkpoint(path=Path(), step=1, cost=cost))
    assert costs.lines(100) == lines
