import tempfile
from functools import partial
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in a folder of its own, and the command makes its scratch folder in this."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    # Only the command's: the fork server keeps its own temporary folder for all tests.
    makes_in_folder = SimpleNamespace(mkdtemp=partial(tempfile.mkdtemp, dir=folder))
    monkeypatch.setattr("traincore_check_resume._command.cli.tempfile", makes_in_folder)
    return folder
