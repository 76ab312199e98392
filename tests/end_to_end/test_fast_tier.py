"""The tests that `make check` runs cover every package and plugin, and start no process."""

import subprocess
import sys
from pathlib import Path

from support.slow_tests import FAST_CASES_PER_TEST, TESTS

RULE = """
import subprocess

import pytest
from hypothesis import given, strategies

from support import ranks
from support.processes import run_child, wait_until
from support.visdom_server import VisdomServer

def helper():
    return (lambda: subprocess.run("true"))()

@pytest.fixture
def server(tmp_path):
    return VisdomServer(tmp_path)

@pytest.fixture
def address(server):
    return server.url

def test_plain(tmp_path): wait_until(tmp_path.exists)
def test_child(): run_child(print)
def test_ranks(): ranks.run_ranks(2, print)
def test_helper(): helper()
def test_fixture(address): pass

@given(strategies.none())
def test_property(value): pass

@pytest.mark.parametrize("case", "abc")
def test_cases(case): pass

@pytest.mark.slow
def test_marked(): pass
"""


def fast_tests(root, *arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "not slow", *arguments]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [line.split("::", 1) for line in done.stdout.splitlines() if "::" in line]


def test_each_kind_of_slow_test_is_left_out(tmp_path):
    (tests := tmp_path / "tests" / "support").mkdir(parents=True)
    for file in (TESTS / "support").glob("*.py"):
        (tests / file.name).write_bytes(file.read_bytes())
    for name in ("pyproject.toml", "tests/conftest.py"):
        (tmp_path / name).write_bytes((TESTS.parent / name).read_bytes())
    (tmp_path / "tests" / "test_rule.py").write_text(RULE)
    fast = ["test_plain", *(f"test_cases[{case}]" for case in "abc"[:FAST_CASES_PER_TEST])]
    assert fast_tests(tmp_path) == [["tests/test_rule.py", name] for name in fast]


def test_every_folder_of_tests_and_every_plugin_has_a_fast_test():
    found = fast_tests(TESTS.parent, "tests/core", "tests/plugins")
    covered = {TESTS.parent / Path(file).parent for file, _ in found}
    folders = {file.parent for file in TESTS.glob("*/*/test_*.py")}
    plugins = [path.name.replace("-", "_") for path in (TESTS.parent / "plugins").iterdir()]
    assert not (folders | {TESTS / "plugins" / name for name in plugins}) - covered
