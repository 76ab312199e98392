from math import inf, isnan, nan

import pytest
from hypothesis import given
from hypothesis import strategies as st

from traincore import BestValue, ConfigError, best_first


@pytest.mark.parametrize(
    ("best", "values", "improved"),
    [
        (BestValue("min"), [nan, 3, 3, nan, 4, 2], [1, 5]),
        (BestValue("max"), [nan, 3, 3, nan, 4, 2], [1, 4]),
        (BestValue("min"), [inf, inf, 1, -inf, -inf], [0, 2, 3]),
        (BestValue("min", min_delta=1), [5, 4.5, 4, 3.5, 3], [0, 3]),
        (BestValue("max", min_delta=1), [5, 5.5, 6, 6.5, 7], [0, 3]),
        (BestValue("min", value=2), [3, 2, 1], [2]),
        (BestValue("max"), [2**60 + 1, 2**60 + 1, 2**60 + 2], [0, 2]),
    ],
)
def test_which_values_improve(best, values, improved):
    assert [i for i, value in enumerate(values) if best.update(value)] == improved
    assert best.value == values[improved[-1]]


def test_asking_changes_nothing():
    best = BestValue()
    assert best.is_beaten_by(1.0)
    assert isnan(best.value)


def test_ranking_keeps_the_order_of_equals_and_drops_nan():
    values = {"d": 2, "c": nan, "b": 1, "a": 2}
    assert best_first(values, "min") == ["b", "d", "a"]
    assert best_first(values, "max") == ["d", "a", "b"]


@given(st.lists(st.sampled_from([nan, -inf, inf, 0.0, 1.0, 2.0])), st.sampled_from(["min", "max"]))
def test_the_running_best_and_the_ranking_agree(values, mode):
    best = BestValue(mode)
    improved = [i for i, value in enumerate(values) if best.update(value)]
    assert best_first(dict(enumerate(values)), mode)[:1] == improved[-1:]


@pytest.mark.parametrize("use", [BestValue, lambda mode: best_first({}, mode)])
def test_an_unknown_mode_is_refused(use):
    with pytest.raises(ConfigError, match="'lowest'"):
        use("lowest")
