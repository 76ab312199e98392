from traincore import Backoff


def test_pauses_grow_to_the_longest_and_start_again_after_a_reset():
    backoff = Backoff(1, 5)
    assert [backoff.next_pause() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.pause == backoff.next_pause() == 1


def test_the_factor_can_be_chosen():
    backoff = Backoff(1, 60, factor=4)
    assert [backoff.next_pause() for _ in range(4)] == [1, 4, 16, 60]
