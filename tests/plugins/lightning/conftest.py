import pytest

from support.preloaded import launcher_for


@pytest.fixture(scope="session")
def jobs():
    with launcher_for("support.lightning_jobs") as launcher:
        yield launcher
