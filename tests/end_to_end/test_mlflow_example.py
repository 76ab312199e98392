"""The MLflow example installs from a copy, and passes its own tests with the real client."""

import re
import shutil
from pathlib import Path

from support.borrowed_environment import BorrowedEnvironment

EXAMPLE = Path(__file__).parents[2] / "docs/examples/core-plugin-mlflow"


def test_it_installs_and_passes_its_tests(tmp_path):
    copy = shutil.copytree(EXAMPLE, tmp_path / EXAMPLE.name, ignore=shutil.ignore_patterns(".*"))
    environment = BorrowedEnvironment(tmp_path / "environment")
    environment.run("pip install .", copy)
    output = environment.run_module(f"pytest -q --basetemp {tmp_path}/temp", copy)
    assert re.search(r"^\d+ passed(?!.*skipped)", output, re.MULTILINE), output


def test_it_uses_only_public_names():
    source = (EXAMPLE / "src/traincore_mlflow/__init__.py").read_text()
    assert "import traincore" in source
    assert not re.search(r"traincore\._|from traincore import .*\b_", source)
