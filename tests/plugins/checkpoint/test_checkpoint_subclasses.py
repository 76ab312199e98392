"""Tensor subclasses of the user's own: what is stored, what is refused, and what loading runs."""

import enum
import json
import sys
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import traincore
from support.resuming import warnings_in
from traincore import CheckpointError, StateError, TensorParts
from traincore_checkpoint._decoding import Decoder


class Rounding(enum.Enum):
    NEAREST = object()


class Block(NamedTuple):
    size: int


@dataclass(frozen=True, slots=True)
class Recipe:
    rounding: Rounding
    block: Block


@dataclass
class Command:
    def __call__(self):
        raise AssertionError


class Packed(torch.Tensor):
    """It supports no operation at all, and counts the calls of its constructor."""

    __slots__ = ("codes",)
    made = 0

    def __new__(cls, codes, recipe):
        Packed.made += 1
        tensor = torch.Tensor._make_wrapper_subclass(cls, (2, len(codes)), dtype=torch.bfloat16)
        tensor.codes, tensor.recipe = codes, recipe
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Tagged(torch.Tensor):
    pass


RECIPE = Recipe(Rounding.NEAREST, Block(4))


def save(folder, state):
    with traincore.Run(folder, state=state, plugins=["checkpoint"]) as run:
        list(run.train([0]))


def test_subclasses_come_back_whole_with_no_constructor_run(tmp_path):
    (tagged := torch.arange(3.0).as_subclass(Tagged)).unit = "metres"
    save(tmp_path, {"things": {"nested": Packed(Packed(tagged, None), RECIPE)}})
    made = Packed.made
    traincore.load(tmp_path, {"things": (things := {})})
    outer = things["nested"]
    assert (type(outer), outer.shape, outer.dtype) == (Packed, (2, 2), torch.bfloat16)
    assert outer.recipe == RECIPE
    assert type(outer.recipe.block) is Block
    inner = outer.codes.codes
    assert (type(inner), inner.unit, inner.tolist()) == (Tagged, "metres", [0, 1, 2])
    assert Packed.made == made
    [manifest] = tmp_path.glob("checkpoints/*/manifest.json")
    assert "tensor-subclasses" in json.loads(manifest.read_text())["features"]


def test_the_parts_share_the_tensors_memory():
    codes, tagged = torch.zeros(3), torch.zeros(5).as_subclass(Tagged)
    found = TensorParts.of(Packed(codes, tagged)).tensors()
    assert [each.data_ptr() for each in found] == [tagged.data_ptr(), codes.data_ptr()]
    assert {type(each) for each in found} == {torch.Tensor}
    assert TensorParts.of(torch.nn.Parameter(codes)) is None


def test_the_read_back_looks_inside_a_subclass(tmp_path, caplog):
    class Forgetful:
        def __init__(self, value):
            self.packed = Packed(torch.full((3,), value), RECIPE)

        def state_dict(self):
            return {"packed": self.packed}

        def load_state_dict(self, state):
            pass

    save(tmp_path, {"thing": Forgetful(1)})
    save(tmp_path, {"thing": Forgetful(1)})
    assert not warnings_in(caplog)
    save(tmp_path, {"thing": Forgetful(2)})
    assert "state['thing']['packed'] has another value" in warnings_in(caplog)[0]


def local_class():
    return type("Local", (torch.Tensor,), {})


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (lambda: Packed(torch.zeros(1), print), r"\['x'\]\['recipe'\].* builtin_function"),
        (lambda: Packed(torch.zeros(1), Command()), "a Command, which has __call__"),
        (lambda: torch.zeros(1).as_subclass(local_class()), "Local is not at the top level"),
    ],
)
def test_what_holds_code_is_refused_at_the_start(tmp_path, tensor, message):
    run = traincore.Run(tmp_path, state={"things": {"x": tensor()}}, plugins=["checkpoint"])
    with pytest.raises(StateError, match=message), run:
        pytest.fail("The run was entered.")


@pytest.mark.parametrize("name", ["subprocess:Popen", f"{__name__}:Command", "builtins:type"])
def test_a_forged_class_name_makes_nothing(name):
    with pytest.raises(ValueError, match="loading never makes"):
        Decoder(print).decode(["object", name, [], []], print)


def test_loading_imports_nothing_and_names_the_module(tmp_path, site):
    (site / "tensors_of_mine.py").write_text("import torch\nclass Mine(torch.Tensor): ...")
    mine = torch.ones(2).as_subclass(__import__("tensors_of_mine").Mine)
    save(tmp_path, {"things": {"x": mine}})
    del sys.modules["tensors_of_mine"]
    loaded = traincore.load(tmp_path).state["things"]["x"]
    assert "tensors_of_mine" not in sys.modules
    assert TensorParts.of(loaded).data.tolist() == [1, 1]
    with pytest.raises(CheckpointError, match="Import tensors_of_mine before"):
        loaded + 1
    with pytest.raises(CheckpointError, match="Import tensors_of_mine before"):
        save(tmp_path, {"things": {}})
