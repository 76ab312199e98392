"""What the check of resumes adds to a real step, at the default intervals."""

import time
from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

import torch

import traincore
from benchmarks.harness import one_thread, quiet, report, scratch
from benchmarks.steps import training_step
from traincore._resume_check.check import ResumeCheck


def main(epochs=8, size=1000):
    """All time inside the check is counted. Each epoch's end is saved, which is the default."""
    spent, figures = [], defaultdict(list)

    def timed(method):
        def call(*arguments, **named):
            start = time.perf_counter()
            method(*arguments, **named)
            spent.append(time.perf_counter() - start)

        return call

    with ExitStack() as stack:
        for name in ("begin_step", "end_step", "note_checkpoint"):
            method = timed(getattr(ResumeCheck, name))
            stack.enter_context(mock.patch.object(ResumeCheck, name, method))
        stack.enter_context(one_thread())
        stack.enter_context(quiet())
        model, step, calibrate = training_step(5)
        batches = [(torch.randn(256, 512), torch.arange(256))] * size
        with traincore.Run(stack.enter_context(scratch()), state={"model": model}) as run:
            for epoch in run.epochs(epochs + 1):
                calibrate()
                start = time.perf_counter()
                for _ in run.train(batches):
                    run.log({"loss": step()})
                if epoch:  # the first follows no checkpoint
                    figures["a step"].append((time.perf_counter() - start) / size * 1e6)
                    figures["the check, a step"].append(sum(spent) / size * 1e6)
                    figures["one fingerprint"].append(sum(spent) / (len(spent) // 2) * 1e6)
                spent.clear()
    report(f"the check of resumes, in epochs of {size:,} steps", "µs", figures)
