"""Plugins that note what they are given."""

import threading

import traincore
from traincore import hookimpl

CONTROL_EVENTS = [
    *("run_start", "epoch_start", "step_start", "batch_start", "batch_end", "step_end"),
    *("evaluation_start", "evaluation_finishing", "evaluation_end", "epoch_end"),
    *("checkpoint_start", "checkpoint_saved", "run_end"),
]


def hook_log(calls, note=lambda event, run: event):
    """A control plugin that appends to `calls` at every hook."""

    def implementation(event):
        return hookimpl(lambda self, run: calls.append(note(event, run)))

    return type("HookLog", (), {f"on_{e}": implementation(e) for e in CONTROL_EVENTS})()


class Sink:
    def __init__(self):
        self.info = self.outcome = None
        self.records, self.events, self.threads = [], [], set()

    @hookimpl
    def open_sink(self, info):
        self.info = info

    @hookimpl
    def write_records(self, records):
        self.threads.add(threading.current_thread())
        self.records += records

    @hookimpl
    def handle_event(self, event):
        self.events.append(event)

    @hookimpl
    def close_sink(self, outcome):
        self.outcome = outcome

    @property
    def numbers(self):
        return [record.number for record in self.records]


def rows(folder):
    return [(r.step, r.epoch, r.phase, dict(r.values)) for r in traincore.history(folder)]
