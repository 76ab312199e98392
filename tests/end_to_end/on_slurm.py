"""The manual's batch script on a real SLURM. `make slurm` runs these tests, and CI does not."""

import json
import shutil
import time
from functools import partial
from itertools import pairwise

import pytest

import traincore
from support import launched
from support.pages import code_blocks
from support.processes import wait_until
from support.ranks import results, run_ranks
from support.slurm_cluster import slurm_cluster

PATIENCE = 300


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return results(run_ranks(2, launched.train_in, folder))[0], losses(folder)


def losses(folder):
    return [(r.step, r.phase, dict(r.values)) for r in traincore.history(folder / "run")]


class Job:
    """The script as it stands in the manual. Flags of `sbatch` fit it to the one small node."""

    def __init__(self, cluster, folder, *flags):
        [script] = [b.code for b in code_blocks("launchers.md", "SLURM") if "#SBATCH" in b.code]
        (folder / "job.sh").write_text(script)
        shutil.copy(launched.__file__, folder / "train.py")
        (folder / "slow").touch()
        (folder / "closing").write_text("5")  # so that a kill which comes early shows
        self.cluster, self.folder = cluster, folder
        self.id = cluster.submit("--nodes=1", "--gpus-per-node=2", *flags, "job.sh", cwd=folder)

    def wait_until_training(self):
        (self.folder / "training").unlink(missing_ok=True)
        wait_until((self.folder / "training").exists, PATIENCE)

    def wait_for_state(self, *states):
        def reached():
            time.sleep(0.5)  # each question starts a process
            state = self.cluster.field(self.id, "State")
            return state in (*states, "COMPLETED", "FAILED", "TIMEOUT", "PREEMPTED") and state

        assert wait_until(reached, PATIENCE) in states, self.output()

    def set_time_limit(self, minutes):
        self.cluster.run("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def preempt(self):
        self.cluster.submit("--partition=urgent", "--exclusive", "--wrap=true", cwd=self.folder)
        self.wait_for_state("PENDING")

    def output(self):
        return (self.folder / f"slurm-{self.id}.out").read_text()

    def check_that_it_saved(self):
        [attempt] = traincore.read_run(self.folder / "run").attempts
        assert traincore.load(self.folder / "run").step == attempt["step"]
        assert (self.folder / "outcomes").read_text() == "interrupted\n", self.output()

    def check_that_it_ends_unbroken(self, unbroken, interruptions):
        (self.folder / "slow").unlink()
        self.wait_for_state("COMPLETED")
        attempts = traincore.read_run(self.folder / "run").attempts
        outcomes = ["interrupted"] * interruptions + ["completed"]
        assert [attempt["outcome"] for attempt in attempts] == outcomes, self.output()
        assert (self.folder / "outcomes").read_text().split() == outcomes
        for before, after in pairwise(attempts):
            assert f"step-{before['step']:08d}" in after["resumed_from"]
        weights = json.loads((self.folder / "weights-0.json").read_text())
        assert (weights, losses(self.folder)) == unbroken


@pytest.fixture
def submit(cluster, tmp_path):
    yield partial(Job, cluster, tmp_path)
    cluster.run("scancel", "--user=root")


def test_near_each_time_limit_it_saves_and_requeues(submit, unbroken, tmp_path):
    job = submit()
    for seconds in (40, 1):  # the first is longer than torchrun and SLURM wait by default
        (tmp_path / "closing").write_text(str(seconds))
        job.wait_until_training()
        job.set_time_limit(5)  # the script's warning is then due
        job.wait_for_state("PENDING")
        job.set_time_limit(60)
    job.check_that_it_ends_unbroken(unbroken, interruptions=2)


@pytest.mark.parametrize("partition", ["plain", "graceful"], ids=["no GraceTime", "GraceTime"])
def test_a_preempted_job_saves_and_comes_back(partition, submit, unbroken):
    job = submit(f"--partition={partition}")
    job.wait_until_training()
    job.preempt()
    job.check_that_it_ends_unbroken(unbroken, interruptions=1)


def test_a_failing_job_is_not_requeued_though_it_was_preempted_before(submit, cluster, tmp_path):
    job = submit("--partition=graceful")
    job.wait_until_training()
    (tmp_path / "broken").touch()
    job.preempt()
    job.wait_for_state("FAILED")
    assert cluster.field(job.id, "RestartCnt") == "1"


def test_a_cancelled_job_saves_and_stays_cancelled(submit, cluster):
    job = submit()
    job.wait_until_training()
    cluster.run("scancel", job.id)
    job.wait_for_state("CANCELLED")
    job.check_that_it_saved()


def test_a_job_that_reaches_its_limit_unwarned_saves(submit):
    job = submit("--signal=B:CONT@1")
    job.wait_until_training()
    job.set_time_limit(1)
    job.wait_for_state("TIMEOUT")
    job.check_that_it_saved()
