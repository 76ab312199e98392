"""Each test fails if `datasets` changes what the core relies on."""

import datasets

from traincore._compat import streaming

ROWS = datasets.Dataset.from_dict({"x": range(4)})


def test_only_a_streaming_dataset_is_recognised():
    assert streaming.is_streaming_dataset(ROWS.to_iterable_dataset())
    assert not streaming.is_streaming_dataset(ROWS)


def test_a_loaded_position_holds_for_every_pass_until_it_is_forgotten():
    next(iter(stream := ROWS.to_iterable_dataset()))
    stream.load_state_dict(stream.state_dict())
    assert [len(list(stream)) for _ in range(2)] == [3, 3]
    streaming.forget_position(stream)
    assert len(list(stream)) == 4


def test_a_shuffle_buffer_is_found_at_any_depth():
    stream = ROWS.to_iterable_dataset()
    for first, expected in ((stream, False), (stream.shuffle(seed=0), True)):
        whole = datasets.interleave_datasets([stream, first.map(dict)]).batch(2)
        assert streaming.has_shuffle_buffer(whole) == expected
