"""A run with no other rank takes part in each exchange alone."""

from traincore._ranks.base import SingleProcess


def test_each_exchange_gives_the_process_its_own_value():
    ranks = SingleProcess()
    assert (ranks.rank, ranks.size) == (0, 1)
    assert ranks.exchange("a test", "own") == ["own"]
    assert ranks.broadcast("a test", lambda: "made") == "made"
