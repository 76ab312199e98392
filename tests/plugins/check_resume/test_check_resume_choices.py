"""Where the kills go, and what is said of unbroken runs that differ on a GPU."""

from dataclasses import replace
from pathlib import Path

import pytest

from traincore_check_resume._command.comparison import TraceDifference
from traincore_check_resume._command.kills import MID_EPOCH, choose_kills
from traincore_check_resume._command.report import unbroken_starts_differ
from traincore_check_resume._command.start import Start
from traincore_check_resume._trace import Point


def steps(count, length):
    return [
        Point(kind="step", key=str(i + 1), step=i + 1, epoch=i // length, batches=i % length + 1)
        for i in range(count)
    ]


def test_no_usual_period_hides_a_lost_counter_from_every_kill():
    for length in range(4, 130):
        points = {point.key: point for point in steps(100, length)}
        kills = choose_kills([*points.values()])
        done = [points[kill.save_at].batches for kill in kills if kill.place == MID_EPOCH]
        assert all(any(batches % period for batches in done) for period in range(2, 11)), length


@pytest.mark.parametrize(("batch", "advice"), [("same", "deterministic"), ("other", "Seed every")])
def test_on_a_gpu_the_kernels_are_blamed_only_if_the_inputs_are_the_same(batch, advice):
    point = replace(steps(1, 1)[0], is_on_cpu=False, batch="same")
    reference = Start(folders=Path(), output=Path(), follows=None, kill=None, messages=[point])
    difference = TraceDifference(
        run="", step=1, what="it differs", point=replace(point, batch=batch)
    )
    assert advice in unbroken_starts_differ(difference, reference)
