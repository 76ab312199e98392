"""Many small tensors take fast paths, which must store what the general ones would."""

import gc
import math
from collections import deque

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import traincore
from traincore._compat.modules import nested_parameters
from traincore._state.trees import devices_in, tensors_in
from traincore_checkpoint import _staging
from traincore_checkpoint._compat import parameters_of_module
from traincore_checkpoint._tensor_file import DTYPE_NAMES

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def saved(folder, **state):
    with traincore.Run(folder, state=state, plugins=["checkpoint"]) as run:
        list(run.train([0]))
    return traincore.load(folder).state


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.cpu().reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_that_are_copied_together_keep_every_bit(tmp_path, monkeypatch, device):
    def random(dtype, shape):
        count, limit = torch.Size(shape).numel() * dtype.itemsize, 2 if dtype is torch.bool else 256
        return torch.randint(limit, [count], dtype=torch.uint8).view(dtype).view(shape).to(device)

    torch.manual_seed(0)
    monkeypatch.setattr(_staging, "_PACKED", 1000)  # so that a group takes several calls
    shapes = [(), (1,), (3,), (9, 9)] * 3
    tensors = [random(dtype, shape) for shape in shapes for dtype in DTYPE_NAMES]
    tensors += [random(torch.float32, (9, 9)).T, torch.empty(0, 3), torch.empty(0, 3)]
    tensors += [
        random(torch.half, (2, 3, 2, 2)).to(memory_format=torch.channels_last) for _ in "ab"
    ]
    with torch.autocast(device):
        loaded = saved(tmp_path, entry={"all": tensors})["entry"]["all"]
    assert list(map(bits, loaded)) == list(map(bits, tensors))
    assert [each.stride() for each in loaded] == [each.stride() for each in tensors]


@pytest.mark.parametrize(
    "row", [tuple, list, lambda values: dict(zip("sarnx", values, strict=True))]
)
def test_a_replay_buffer_comes_back_with_its_shared_observations(tmp_path, row):
    observations, rewards = [torch.randn(4) for _ in range(101)], torch.randn(100)
    columns = observations, range(100), rewards, observations[1:], np.arange(200).reshape(100, 2)
    buffer = deque(map(row, zip(*columns, strict=False)), maxlen=500)
    loaded = saved(tmp_path, replay={"buffer": buffer})["replay"]["buffer"]
    torch.testing.assert_close(list(loaded), list(buffer), rtol=0, atol=0)
    first, second = (
        list(each.values() if isinstance(each, dict) else each) for each in list(loaded)[:2]
    )
    assert first[3].data_ptr() == second[0].data_ptr()
    assert second[2].data_ptr() - first[2].data_ptr() == 4


TIED, LONG = torch.ones(2), range(70)
TABLES = {
    "one tensor in every row": [(TIED, torch.tensor(i)) for i in LONG],
    "rows of two lengths": [(torch.tensor(i),) * (1 + i // 69) for i in LONG],
    "keys in two orders": [dict.fromkeys("ab" if i else "ba", torch.tensor(i)) for i in LONG],
    "keys that only compare equal": [{1 if i else True: torch.tensor(i)} for i in LONG],
    "names that collide": {key: torch.tensor(i) for i in LONG for key in (i, str(i))},
    "names that are refused": {k: torch.ones(1) for k in (*LONG, "", "__metadata__", "\ud800")},
    "a column of many kinds": [
        (torch.ones(i % 3, 2).T, i or 1 << 5000, [torch.ones(1, requires_grad=i == 9)])
        for i in LONG
    ],
    "several blocks": [[torch.tensor(i), None] for i in range(2100)],
}


def described(tree):
    if isinstance(tree, torch.Tensor):
        return tree.tolist(), tree.dtype, tree.shape, tree.requires_grad
    if isinstance(tree, dict):
        return [(type(key), key, described(value)) for key, value in tree.items()]
    return (type(tree), list(map(described, tree))) if isinstance(tree, list | tuple) else tree


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_that_is_not_quite_regular_comes_back_as_it_was(tmp_path, table):
    state = {"nested": {"table": table}, "top": table if isinstance(table, dict) else {}}
    assert described(dict(saved(tmp_path, **state))) == described(state)


def test_a_value_that_cannot_be_stored_is_named_by_its_row_and_column(tmp_path):
    rows = [{"state": torch.ones(1, device="meta" if i == 50 else "cpu")} for i in LONG]
    with pytest.raises(traincore.StateError, match=r"\['rows'\]\[50\]\['state'\] cannot be"):
        saved(tmp_path, replay={"rows": rows})


def test_a_nan_is_found_among_many_small_parameters(tmp_path, caplog):
    model = nn.ParameterList(torch.full([2], math.nan if i == 50 else 0.0) for i in LONG)
    saved(tmp_path, model=model)
    assert "the parameters hold NaN" in caplog.text


def test_a_model_of_small_tensors_still_opens_with_safetensors_alone(tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(50)))
    model[1].weight = model[0].weight
    saved(tmp_path, model=model)
    (file,) = tmp_path.glob("checkpoints/*/model.safetensors")
    torch.testing.assert_close(
        safetensors.torch.load_file(file), model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("odd_one", [None, (nn.Parameter(torch.ones(1)),), ([torch.ones(1)],), {}])
def test_the_tensors_of_a_long_table_are_found_in_order(odd_one):
    rows = [(torch.ones(1), 0, torch.ones(1, device="meta")) for _ in range(100)]
    expected = [tensor for first, _, last in rows for tensor in (first, last)]
    expected += tensors_in(odd_one)
    rows += [odd_one] if odd_one is not None else []
    assert list(map(id, tensors_in(rows))) == list(map(id, expected))
    assert devices_in(rows) == [str(tensor.device) for tensor in expected]


@pytest.mark.parametrize("walk", [parameters_of_module, nested_parameters])
def test_the_quick_walk_finds_the_parameters_that_torch_does(walk):
    shared = nn.Linear(1, 1, bias=False)
    model = nn.Sequential(shared, nn.Sequential(shared, nn.LayerNorm(1)), None)
    shared.parent = model
    assert sorted(map(id, walk(model))) == sorted(map(id, model.parameters()))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_save_pauses_the_garbage_collector_and_leaves_it_as_it_was(tmp_path, is_enabled):
    class Entry(dict):
        def state_dict(self):
            during.append(gc.isenabled())
            return {}

        load_state_dict = dict.update

    during = []
    (gc.enable if is_enabled else gc.disable)()
    try:
        saved(tmp_path, entry=Entry())
        assert (during[-1], gc.isenabled()) == (False, is_enabled)
    finally:
        gc.enable()
