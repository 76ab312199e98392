"""A resume undoes repeated code from the checkpoint, and never holds the state twice."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import traincore
from support.processes import Child
from support.resuming import resumed_and_unbroken

WIDTH = 320  # a weight is then large enough to be left in the checkpoint

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Halved(nn.Linear):
    """Saves its weight doubled, and halves the saved tensor in place as it loads."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.weight.detach() * 2

    def _load_from_state_dict(self, state, prefix, *arguments):
        state[f"{prefix}weight"].div_(2)
        super()._load_from_state_dict(state, prefix, *arguments)


class Adopting(nn.Linear):
    """Keeps the saved tensor itself, as `load_state_dict(assign=True)` does."""

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.weight.data = state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, *arguments)


def state_with(layer):
    torch.manual_seed(0)
    model = layer(WIDTH, WIDTH)
    extras = {"alias": model.weight.detach(), "copy": model.weight.detach().clone()}
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "extras": extras}


def update(model, optimizer):
    model(torch.randn(2, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("layer", [nn.Linear, Adopting])
def test_what_repeated_code_does_to_large_tensors_is_undone(tmp_path, layer):
    def script(run, model, optimizer, extras):
        for _ in run.epochs(2):
            model.weight.data.mul_(0.5)
            for state in optimizer.state.values():
                state["exp_avg"].zero_()
            extras["copy"].copy_(extras["alias"])
            for _ in run.train(range(3)):
                update(model, optimizer)

    def make_state():
        state = state_with(layer)
        if layer is not nn.Linear:  # it does not keep the memory that it was built with
            state["extras"]["alias"] = state["extras"]["alias"].clone()
        return state

    (_, resumed), (_, unbroken) = resumed_and_unbroken(tmp_path, script, 4, make_state)
    assert torch.equal(resumed["model"].weight, unbroken["model"].weight)
    assert torch.equal(resumed["extras"]["copy"], unbroken["extras"]["copy"])


def test_a_load_that_writes_to_the_saved_tensors_is_named(tmp_path, caplog):
    for stop_at in (2, None):
        with traincore.Run(tmp_path, state=state_with(Halved), max_steps=stop_at) as run:
            list(run.train(range(4)))
    assert "state['model']['weight'] has another value" in caplog.text


def test_a_change_before_the_first_loop_stands_even_if_only_a_bit_differs(tmp_path):
    def start(stop_at, change):
        table = torch.zeros(WIDTH, WIDTH)
        with traincore.Run(tmp_path, state={"table": table}, max_steps=stop_at) as run:
            change(table)
            for _ in run.epochs(1):
                table += 1 if run.repeating else 0
                list(run.train(range(4)))
        return table

    start(2, change=id)
    table = start(None, change=lambda table: table[-1, -1].fill_(-0.0))
    assert not table.any()
    assert table.signbit().nonzero().tolist() == [[WIDTH - 1, WIDTH - 1]]


def test_memory_that_the_script_shares_after_the_restore_stays_shared(tmp_path):
    def start(stop_at, share):
        tables = {"a": torch.ones(WIDTH, WIDTH), "b": torch.ones(WIDTH, WIDTH)}
        with traincore.Run(tmp_path, state={"tables": tables}, max_steps=stop_at) as run:
            if share:
                tables["b"] = tables["a"].detach()
            for _ in run.epochs(1):
                list(run.train(range(4)))
        return tables["a"].data_ptr() == tables["b"].data_ptr()

    assert (start(2, share=False), start(None, share=True)) == (False, True)


def test_a_wrapper_of_the_store_may_change_what_was_loaded_in_place(tmp_path):
    class Doubling:
        @traincore.hookimpl(wrapper=True)
        def load_checkpoint(self):
            snapshot = yield
            snapshot.state["table"].mul_(2)
            return snapshot

    def start(stop_at):
        table, plugins = torch.ones(WIDTH, WIDTH), ["checkpoint", Doubling()]
        with traincore.Run(
            tmp_path, state={"table": table}, plugins=plugins, max_steps=stop_at
        ) as run:
            for _ in run.epochs(1):
                list(run.train(range(4)))
        return table.unique().tolist()

    assert (start(2), start(None)) == ([1], [2])


@on_linux
@pytest.mark.parametrize("trains", [True, False])
def test_the_state_files_are_unmapped_at_the_position_or_at_the_end(tmp_path, trains):
    def is_mapped():
        gc.collect()
        pattern = re.escape(str(tmp_path)) + r".*/(model|optimizer)\.safetensors"
        return bool(re.search(pattern, Path("/proc/self/maps").read_text()))

    state = state_with(nn.Linear)
    with traincore.Run(tmp_path, state=state, max_steps=2) as run:
        for _ in run.train(range(4)):
            update(state["model"], state["optimizer"])
    with traincore.Run(tmp_path, state=state) as run:
        assert is_mapped()
        for _ in run.epochs(1) if trains else ():
            assert [is_mapped() for _ in run.train(range(4))] == [False, False]
    assert not is_mapped()


def kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_in_states(folder, stop_at, loop):
    """The peak memory up to a start's first step, in multiples of the state's size."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, peaks = kibibytes("VmRSS"), []
    model = nn.Linear(4096, 4096, bias=False)  # one tensor, which must be read in parts
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    state, plugins = {"model": model, "optimizer": optimizer}, {"checkpoint": {"background": False}}
    with traincore.Run(folder, state=state, plugins=plugins, max_steps=stop_at) as run:
        for _ in run.epochs(1) if loop == "run.epochs" else range(1):
            for batch in run.train(torch.ones(9, 1, 4096)):
                peaks.append(kibibytes("VmHWM"))
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    return (peaks[0] - before) * 1024 / (3 * model.weight.nbytes)


@on_linux
def test_a_resume_in_mid_epoch_never_holds_one_more_of_the_states_tensors(tmp_path):
    peaks = []
    for stop_at, loop in ((1, "run.epochs"), (2, "run.epochs"), (3, "its own")):
        with Child(peak_in_states, tmp_path, stop_at, loop) as child:
            peaks.append(child.wait().result)
    assert all(1 <= peak < 4 / 3 for peak in peaks[1:]), peaks
