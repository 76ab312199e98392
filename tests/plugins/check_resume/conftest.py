import tempfile

import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in a folder of its own, and the command makes its scratch folder in this."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    mkdtemp = tempfile.mkdtemp
    monkeypatch.setattr(
        "traincore_check_resume._command.cli.tempfile",
        type("", (), {"mkdtemp": lambda prefix: mkdtemp(prefix=prefix, dir=folder)}),
    )
    return folder
