"""The checksums cover the whole state, and looking at variables changes nothing."""

import itertools
import random
from collections import deque

import numpy as np
import pytest
import torch

from traincore_check_resume._script.checksums import global_generators, state_checksums
from traincore_check_resume._script.variables import ScriptVariables
from traincore_check_resume._trace import Variable


def look_at(thing):
    """The summaries of the thing and its parts, by their paths."""
    found = {Variable.from_key(key): it for key, it in ScriptVariables().look({}).items()}
    return {v.path: it for v, it in found.items() if (v.function, v.name) == ("look_at", "thing")}


def test_looking_runs_no_code_of_the_script_and_consumes_and_draws_nothing():
    calls = []

    def spy(*_):
        calls.append(1)
        raise RuntimeError

    names = "getattribute getattr repr str iter next len eq bool getitem reduce length_hint"
    methods = {f"__{name}__": spy for name in names.split()} | {"items": spy, "getstate": spy}
    methods |= {"__class__": property(spy), "__dict__": property(spy), "state_dict": spy}
    spies = [base.__new__(type("Spy", (base,), methods)) for base in (object, list, dict)]
    spies.append(random.Random.__new__(type("Spy", (random.Random,), methods)))
    iterators = [iter([1]), (it for it in [1]), itertools.cycle([1]), map(int, "1")]
    generators = global_generators()
    assert len(look_at([spies, iterators])) > 10
    assert (calls, [*map(next, iterators)], global_generators()) == ([], [1] * 4, generators)


def test_each_kind_of_change_is_seen_and_text_is_not_shown():
    class Slotted:
        __slots__ = ("seen",)

    def counter():
        for count in itertools.count():  # noqa: UP028
            yield count

    holder, layer = Slotted(), torch.nn.Linear(1, 1)
    holder.seen = deque()
    things = {
        "holder": holder,
        "model": torch.nn.Sequential(*[torch.nn.Sequential(it) for it in [layer] * 2]),
        "order": list(range(99)),
        "rng": np.random.default_rng(0),
        "own": counter(),
        "pairs": enumerate("ab"),
        "large": np.zeros((999, 999)),
        "text": "hunter2",
    }
    before = look_at(things)
    holder.seen.append(1), things["rng"].random(), next(things["own"]), next(things["pairs"])
    layer.cache, things["order"][50], things["text"] = torch.ones(2), -1, "hunter3"
    things["large"] += 1
    after = look_at(things)
    changed = {path.split("'")[1] for path in after if after[path] != before.get(path)}
    assert changed == set(things)
    assert "hunter" not in repr(after)


@pytest.mark.parametrize(
    "make",
    [
        lambda it: it,
        lambda it: it.bfloat16().T,
        lambda it: it.to_sparse(),
        lambda it: it.numpy(),
        lambda it: [[[[[{"deep": it}]]]]] * 99,
    ],
)
def test_one_element_of_the_state_changes_its_checksum(make):
    values = torch.ones(300, 300)
    before = state_checksums({"entry": {"values": make(values)}})
    assert state_checksums({"entry": {"values": make(values.clone())}}) == before
    values[123, 231] = 2
    assert state_checksums({"entry": {"values": make(values)}}) != before
