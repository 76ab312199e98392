"""What the core knows of Hugging Face's streaming datasets, which it never imports."""

from typing import Any


def is_streaming_dataset(thing: object) -> bool:
    """Whether it is a `datasets.IterableDataset`.

    Its `state_dict` is a position within one pass. Each pass starts from the beginning, so there
    is nothing to restore between passes.
    """
    return any(
        (base.__module__, base.__name__) == ("datasets.iterable_dataset", "IterableDataset")
        for base in type(thing).__mro__
    )


def forget_position(dataset: Any) -> None:
    """Undo `load_state_dict`, after which every pass of that epoch starts where it says."""
    dataset.load_state_dict({})


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether it shuffles through a buffer, whose samples its `state_dict` leaves out."""
    stages = [dataset._ex_iterable]
    for stage in stages:
        stages += getattr(stage, "ex_iterables", ())
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return any(hasattr(stage, "buffer_size") for stage in stages)
