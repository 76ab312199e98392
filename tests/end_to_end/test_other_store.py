"""A stranger's store, the one in the manual, takes the place of ours and keeps exact resume."""

import signal

import pytest

import traincore
from support.distributions import install
from support.pages import code_blocks
from support.processes import run_child
from support.training import CrashError, Job, Parts, crash_at, plain, timeless, train
from support.victims import signal_at
from traincore.testing import PluginContract

PLUGINS = {"torch-files": {"every_steps": 3}}


@pytest.fixture(autouse=True)
def _installed(site):
    [store] = code_blocks("writing-plugins.md", "A store")
    install(site, "core-plugin-torch-files", store.code, {"torch-files": "TorchFiles"})


class TestContract(PluginContract):
    plugin = "torch-files"
    bad_options = ({"every_steps": 0},)


def test_a_killed_run_resumes_to_the_weights_of_a_plain_loop(tmp_path):
    job = Job(workers=2, plugins=PLUGINS)
    killed = run_child(signal_at, tmp_path / "killed", job, "batch", 11, signal.SIGKILL)
    assert killed.code == -signal.SIGKILL, killed.output
    assert traincore.load(tmp_path / "killed").step == 9
    assert train(tmp_path / "killed", job) == train(tmp_path / "unbroken", job) == plain(job)
    assert timeless(tmp_path / "killed") == timeless(tmp_path / "unbroken")
    assert not (tmp_path / "killed/checkpoints").exists()


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog):
    job = Job(plugins=PLUGINS)
    with pytest.raises(CrashError):
        train(tmp_path, job, crash_at("batch", 11))
    newest = max(tmp_path.glob("*.saved"))
    newest.write_bytes(newest.read_bytes()[:-1])
    assert train(tmp_path, job) == plain(job)
    assert f"{newest} is not as it was written. Using 000000006" in caplog.text


def test_load_finds_the_store_by_its_entry_point(tmp_path):
    job = Job(plugins=PLUGINS)
    weights, *_ = train(tmp_path, job)
    parts = Parts(job)
    assert traincore.load(tmp_path, {"model": parts.model}).step == 21
    assert parts.result()[0] == weights


def test_it_cannot_be_on_beside_ours(tmp_path):
    with pytest.raises(traincore.ConfigError, match="torch-files and checkpoint all store"):
        traincore.Run(tmp_path, plugins=["torch-files", "checkpoint"])
