import functools
import gc
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from hypothesis import settings

from support.slow_tests import slow_among

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from threads, and test processes share the cores.
os.environ["OMP_NUM_THREADS"] = "1"

# A loader's forked worker must not collect what earlier tests left in reference cycles. Freeing a
# gloo process group there waits for ever for threads that only this process has.
os.register_at_fork(after_in_child=gc.freeze)

MAY_SKIP_IN_CI = {"gpu", "hub"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    for item in slow_among(items):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch  # not at the top, since it reads OMP_NUM_THREADS

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def pytest_collection_finish():
    gc.freeze()  # keeps the garbage collector from walking all that the tests import


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TRAINCORE_"):
            monkeypatch.delenv(name)


@pytest.fixture
def caplog(caplog):
    """Leaves out what torch and torchao log on import, which falls to the first test to ask."""

    def is_not_torchs(record):
        return not record.name.startswith("torch")

    caplog.handler.addFilter(is_not_torchs)
    yield caplog
    caplog.handler.removeFilter(is_not_torchs)


_scan = functools.cache(lambda group, installed: entry_points(group=group))


@pytest.fixture(autouse=True)
def _scan_the_same_distributions_once(monkeypatch):
    """Reading every distribution's entry points is a third of what a small run costs."""

    def scan(group):
        return _scan(group, tuple(found for at in sys.path for found in Path(at).glob("*-info")))

    monkeypatch.setattr("traincore._plugins.discovery.entry_points", scan)


def _fail_if_skipped_in_ci(report, node):
    excused = MAY_SKIP_IN_CI & {marker.name for marker in node.iter_markers()}
    if os.environ.get("CI") and report.skipped and not excused:
        report.outcome = "failed"
        report.longrepr = (
            f"CI installs all that the tests need, yet this skipped: {report.longrepr}"
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped_in_ci((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped_in_ci((yield), collector)


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    """A folder of installed distributions, for this process and for those that it starts."""
    folder = tmp_path_factory.mktemp("site")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    yield folder
    for module in folder.glob("*.py"):
        sys.modules.pop(module.stem, None)
