from math import inf, nan

import pytest

from traincore import ConfigError, MovingAverage


def smooth(values, smoothing=0.5):
    return list(map(MovingAverage(smoothing).add, values))


def test_it_is_the_weighted_mean_from_the_first_value_on():
    assert smooth([4, 1, 8]) == pytest.approx([4, (2 + 1) / 1.5, (1 + 0.5 + 8) / 1.75])
    assert smooth([4, 1, 8], 0) == [4, 1, 8]


@pytest.mark.parametrize("odd", [nan, inf, -inf])
def test_a_value_that_is_not_finite_is_shown_and_left_out(odd):
    first, *rest = smooth([4, 1, 8])
    assert smooth([odd, 4, odd, 1, 8]) == pytest.approx([odd, first, odd, *rest], nan_ok=True)
    average = MovingAverage(0.5)
    for value in (1, odd):
        average.add(value)
    assert repr(average.value) == repr(odd)


@pytest.mark.parametrize("smoothing", [-0.1, 1, nan])
def test_a_smoothing_out_of_range_is_refused(smoothing):
    with pytest.raises(ConfigError, match="below 1"):
        MovingAverage(smoothing)
