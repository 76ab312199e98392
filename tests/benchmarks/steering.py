"""For the kill test: commands at random moments, and what they entitle one to expect."""

import shutil
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import traincore
from benchmarks.harness import quiet
from support import tensorboard_reader
from support.processes import run_child
from support.steering import killed_at_operation, reported, steps_of
from support.training import timeless_csv, train
from traincore_checkpoint import pin

PHASE = "bench"
MOST_WAYS_BACK = 3  # for each run, so that it ends
MOST_OPERATIONS = 70  # about twice what a command does to files, so that half are killed


class Steering:
    """Steers one run. After a fork, `folder` is the new run's."""

    def __init__(self, folder, chance, counts):
        self.folder = folder
        self.skips = {}
        self._chance, self._counts = chance, counts
        self._reports = {}  # the step of each that the history must hold, by its value
        self._pins = []
        self._lost_pins = self._ways_back = 0

    def between_starts(self):
        """Run a command that may be killed at any of its writes."""
        if steps := steps_of(self.folder):
            may_go_back = self._ways_back < MOST_WAYS_BACK
            commands = [
                self._killed_report,
                *[self._rewind, self._rewind, self._fork] * may_go_back,
            ]
            self._chance.choice(commands)(self._chance.choice(steps))

    def beside_the_run(self, seconds):
        """Run a command while the run starts, trains, dies or ends."""
        time.sleep(seconds)
        step = self._chance.choice(steps_of(self.folder) or [0])
        name, value = self._chance.choice(["save", "stop", "report", "pin"]), self._chance.random()
        # They are refused if the run is not live, dies first, or has rotated that step away.
        with suppress(traincore.ConfigError, traincore.CheckpointError), quiet():
            if name == "pin":
                self._pins.append(pin(self.folder, step).path.name)
            elif name == "report" and step:
                traincore.report(self.folder, {"loss": value}, step=step, name=PHASE)
                self._reports[value] = step
            elif name != "report":
                getattr(traincore, name)(self.folder, timeout=60)
            self._counts[f"{name}s"] += 1

    def after_start(self):
        """A resume drops the reports of later steps."""
        with suppress(traincore.ConfigError):  # killed before it made the folder
            for attempt in traincore.read_run(self.folder).attempts[-1:]:
                self._go_back(attempt["from_step"])

    def unbroken_run(self, folder, job):
        """Train with the same skips and nothing else, and return the result."""
        for step, count in sorted(self.skips.items()):
            train(folder, replace(job, options={"max_steps": step}))
            traincore.rewind(folder, step, skip_batches=count)
        return train(folder, job)

    def faults(self):
        """Count the reports that a log has lost or doubled, and the pinned checkpoints lost."""
        self._check_pins()
        curve = tensorboard_reader.read_scalars(self.folder).get(f"{PHASE}/loss", ())
        found = Counter(values["loss"] for _, values in reported(self.folder, PHASE))
        copies = len(curve), sum(PHASE in row for row in timeless_csv(self.folder))
        return {
            "lost rows": len(self._reports.keys() - found.keys())
            + sum(max(found.total() - count, 0) for count in copies),
            "doubled rows": sum(max(count - len(found), 0) for count in (found.total(), *copies)),
            "lost pins": self._lost_pins,
        }

    def _killed_report(self, step):
        value = self._chance.random()
        report = partial(traincore.report, self.folder, {"loss": value}, step=step, name=PHASE)
        if self._run_and_maybe_kill("reports", report):
            self._reports[value] = step

    def _rewind(self, step):
        before, count = traincore.read_run(self.folder).rewinds, self._chance.choice([0, 0, 1, 9])
        rewind = partial(traincore.rewind, self.folder, step, skip_batches=count)
        self._run_and_maybe_kill("rewinds", rewind)
        if traincore.read_run(self.folder).rewinds != before:
            self._ways_back += 1
            self._go_back(step)
            self.skips = {at: each for at, each in self.skips.items() if at < step}
            self.skips |= {step: count} if count else {}

    def _fork(self, step):
        new = self.folder.with_name(f"{self.folder.name}-fork")
        self._run_and_maybe_kill("forks", partial(traincore.fork, self.folder, new, step))
        if new.exists():
            self._ways_back += 1
            self._go_back(step)
            self.skips = {at: each for at, each in self.skips.items() if at <= step}
            self._check_pins()
            shutil.rmtree(self.folder)
            self.folder = new

    def _run_and_maybe_kill(self, name, command):
        child = run_child(killed_at_operation, self._chance.randint(1, MOST_OPERATIONS), command)
        if child.code > 0 and "DamagedCheckpointError" not in child.output:
            raise SystemExit(f"A command failed:\n{child.output}")
        self._counts[{0: name, -9: "killed commands"}.get(child.code, "refused commands")] += 1
        return child.code == 0

    def _go_back(self, step):
        self._reports = {value: at for value, at in self._reports.items() if at <= step}

    def _check_pins(self):
        """One that was damaged or superseded has only moved."""
        self._lost_pins += sum(not any(self.folder.glob(f"*/{name}")) for name in self._pins)
        self._pins = []
