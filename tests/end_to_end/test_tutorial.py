"""Follows docs/writing-plugins.md as a reader would, from an empty folder to a wheel."""

import re
import shlex

from support.borrowed_environment import BorrowedEnvironment
from support.pages import DOCS, code_blocks
from traincore import testing

PAGE = "writing-plugins.md"


def as_shell(block):
    if block.language == "sh":
        return block.code
    code = shlex.quote(block.code)
    if order := re.search(r"(Replace|Make|Add to) `(\S+)`:$", block.lead):
        return f"printf %s {code} {'>>' if order[1] == 'Add to' else '>'} {order[2]}"
    assert block.lead.endswith("in `pyproject.toml`:"), f"What is the reader to do? {block}"
    return f'[[ "$(cat pyproject.toml)" == *{code}* ]]'


def test_the_tutorial_ends_with_a_working_wheel(tmp_path):
    *steps, printed = code_blocks(PAGE, "From an empty folder to a wheel")
    (empty := tmp_path / "empty").mkdir()
    environment = BorrowedEnvironment(tmp_path / "environment")
    before, after = "\n".join(map(as_shell, steps)).split("\npytest\n")
    package = environment.run(f"{before}\npwd", empty).splitlines()[-1]
    assert "11 passed" in environment.run_module("pytest", package)
    output = environment.run(after, package)
    assert "The database's name in the run's folder." in output
    assert output.endswith(printed.code)
    assert list(tmp_path.glob("environment/lib/*/site-packages/traincore_sqlite/cli.py"))


def test_the_page_covers_the_whole_kit():
    page = (DOCS / PAGE).read_text()
    members = [name for name in vars(testing.PluginContract) if not name.startswith("_")]
    assert [name for name in (*testing.__all__, *members) if f"`{name}" not in page] == []
