import pytest

from traincore import ConfigError, check_monitor, is_evaluation, join_name, split_name


def test_every_phase_but_three_is_an_evaluation():
    phases = ["train", "epoch", "run", "val", "train_set"]
    assert list(filter(is_evaluation, phases)) == ["val", "train_set"]


def test_a_name_may_have_slashes_of_its_own():
    assert join_name("val", "f1/cat") == "val/f1/cat"
    assert split_name("val/f1/cat") == ("val", "f1/cat")
    check_monitor("val/f1/cat", plugin="mine")


@pytest.mark.parametrize("name", ["loss", "val/", "/loss", ""])
def test_a_monitor_needs_a_phase_and_a_name(name):
    with pytest.raises(ConfigError, match=f"'watch' of plugin 'mine' is '{name}'.*'val/loss'"):
        check_monitor(name, plugin="mine", option="watch")
