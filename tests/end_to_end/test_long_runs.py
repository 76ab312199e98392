"""The page on long runs, from top to bottom, beside real processes of its script."""

import os
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import traincore
from support.pages import code_blocks
from support.processes import Child, run_script, wait_until
from support.steering import command, reported


def run_in(folder, script):
    os.chdir(folder)
    run_script(script)


def without_numbers(text):
    return re.sub(r"[\da-f]{16}|\d+", "N", text)


def has_passed_the_spike(attempt):
    folder = Path("runs/long")
    return (
        (folder / ".step").exists()
        and any(each.step > 1000 for each in traincore.iter_history(folder, after=1000, until=1010))
        and len(traincore.read_run(folder).attempts) == attempt
    )


def test_every_command_says_and_does_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, *blocks = code_blocks("long-runs.md")
    exec(script.code.partition("with traincore.Run")[0], variables := {})
    with ExitStack() as stack:
        starts = []
        for block in blocks:
            if block.language == "python":
                exec(block.code, variables)
            for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block.code, re.M):
                if line == "python train.py &":
                    starts.append(stack.enter_context(Child(run_in, tmp_path, script.code)))
                    wait_until(lambda: has_passed_the_spike(len(starts)))
                    continue
                result = command(*shlex.split(line)[1:])
                said = result.output.replace(str(tmp_path), "/data")
                assert (result.exit_code, without_numbers(said)) == (0, without_numbers(shown))
        assert [(each.wait().code, each.output) for each in starts] == [(0, "")] * 2
    assert [step for step, _ in reported("runs/long")] == [500]
    assert reported("runs/branch") == reported("runs/long")
