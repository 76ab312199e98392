import math
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traincore_visdom._curve import Curve, SmoothedCurve


def points_of(points, curve=None):
    curve = curve or Curve()
    for step, value in points:
        curve.add(step, value)
    return list(zip(*curve.points(), strict=True))


def test_two_thousand_points_are_all_kept():
    points = [(step, math.sin(step)) for step in range(2000)]
    assert points_of(points) == points


def test_a_long_curve_keeps_its_ends_its_spikes_and_its_gaps_and_stays_even():
    odd = {7: 1e9, 50_001: -40.0, 99_999: 7.0, 123_456: math.inf, 170_000: math.nan}
    kept = points_of((step, odd.get(step, math.sin(step))) for step in range(1, 200_001))
    assert 750 <= len(kept) <= 2000
    assert (kept[0][0], kept[-1][0]) == (1, 200_000)
    assert {(7, 1e9), (50_001, -40.0), (99_999, 7.0), (123_456, None), (170_000, None)} < set(kept)
    assert max(after[0] - before[0] for before, after in pairwise(kept)) < 200_000 / 150


@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    count=st.integers(2001, 9000),
    strides=st.sampled_from([(1,), (0,), (0, 1), (1, 1, 1000), (10**12,)]),
    gaps=st.sampled_from([0, 0.01, 0.9]),
)
def test_thinning_only_leaves_points_out_and_never_the_extremes(seed, count, strides, gaps):
    generator, step, points = random.Random(seed), 0, []
    for _ in range(count):
        step += generator.choice(strides)
        points.append((step, None if generator.random() < gaps else generator.gauss(0, 1)))
    kept = points_of((step, math.nan if value is None else value) for step, value in points)
    assert len(kept) <= 2000
    remaining = iter(points)
    assert all(point in remaining for point in kept)
    assert (kept[0], kept[-1]) == (points[0], points[-1])
    values = [value for _, value in points if value is not None]
    assert {min(values), max(values)} <= {value for _, value in kept}


def test_smoothing_is_a_weighted_mean_of_the_finite_values_so_far():
    smoothed = points_of(enumerate([4, 2, math.inf, 8]), SmoothedCurve(0.5))
    assert [value for _, value in smoothed] == [
        4,
        pytest.approx((4 * 0.5 + 2) / 1.5),
        None,
        pytest.approx((4 * 0.25 + 2 * 0.5 + 8) / 1.75),
    ]
