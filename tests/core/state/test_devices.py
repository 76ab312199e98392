"""Saved state follows a rank to a device with another index. CUDA is a stand-in here."""

from contextlib import suppress

import pytest
import torch

import traincore
from support import fake_cuda
from support.resuming import warnings_in
from traincore._state import devices
from traincore._types.checkpoints import Snapshot


def draw(folder, generator, die_at=None):
    """Draws in the steps, and at the top of each epoch, which a resume repeats."""
    drawn = {"sum": torch.zeros(())}
    run = traincore.Run(folder, state={"drawn": drawn}, plugins={"checkpoint": {"every_steps": 4}})
    with suppress(InterruptedError), run:
        for _ in run.epochs(3):
            scale = torch.rand((), generator=generator)
            for _ in run.train(range(3)):
                if run.step == die_at:
                    run.checkpoints()
                    raise InterruptedError
                drawn["sum"] += scale * torch.rand((), generator=generator)
    return drawn["sum"].item(), run.outcome.resume_check


@pytest.mark.parametrize(("before", "now"), [((3, 4), (0, 1)), ((0, 1), (2, 4)), ((1, 2), (0, 2))])
def test_the_generator_follows_the_rank_to_another_index(
    tmp_path, monkeypatch, caplog, before, now
):
    expected, _ = draw(tmp_path / "unbroken", fake_cuda.install(monkeypatch, *before))
    draw(tmp_path / "resumed", fake_cuda.install(monkeypatch, *before), die_at=6)
    found = draw(tmp_path / "resumed", fake_cuda.install(monkeypatch, *now))
    assert found == (expected, "verified")
    assert not warnings_in(caplog)


def test_generators_that_were_saved_by_index_alone_are_restored(tmp_path, monkeypatch):
    expected, _ = draw(tmp_path / "unbroken", fake_cuda.install(monkeypatch, 1, 2))
    with monkeypatch.context() as first_release:
        first_release.setattr(devices, "own_devices", lambda state: {})
        draw(tmp_path / "resumed", fake_cuda.install(monkeypatch, 1, 2), die_at=6)
    assert draw(tmp_path / "resumed", fake_cuda.install(monkeypatch, 1, 2))[0] == expected


def test_a_saved_device_is_mapped_on_a_resume_and_on_a_load(tmp_path, monkeypatch):
    fake_cuda.install(monkeypatch, 3, 4)
    saved = {"devices": [torch.device("cuda:3"), torch.device("cuda:2"), "cuda:3"]}
    with traincore.Run(tmp_path, state={"own": saved}, plugins=["checkpoint"]) as run:
        list(run.train([0]))
    fake_cuda.install(monkeypatch, 1, 4)
    traincore.load(tmp_path, {"own": (loaded := {})})
    with traincore.Run(tmp_path, state={"own": (resumed := {})}, plugins=["checkpoint"]):
        pass
    expected = {"devices": [torch.device("cuda:1"), torch.device("cuda:2"), "cuda:3"]}
    assert loaded == resumed == expected


class OnIndex(torch.nn.Parameter):
    @property
    def device(self):
        return torch.device("cuda", int(self.item()))


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        # The current device, and those of the model's parameters.
        ((0, [0]), (3, [3]), [3, 1, 2]),
        ((0, [1]), (0, [2]), [0, 2, 2]),
        ((0, [0, 1]), (0, [1, 0]), [1, 0, 2]),
        ((0, [0, 1]), (2, [2, 2, 3]), [2, 3, 2]),
        ((0, [1]), (0, []), [0, 1, 2]),  # the model moves to its device after it is restored
        ((1, [1]), (3, []), [0, 3, 2]),
    ],
)
def test_where_loose_tensors_go(monkeypatch, before, now, expected):
    def state_on(current, indices):
        fake_cuda.install(monkeypatch, current, 4)
        return {"model": torch.nn.ParameterList(OnIndex(torch.tensor(i * 1.0)) for i in indices)}

    def kept_with(indices):
        names = ["cpu", *(f"cuda:{index}" for index in indices)]
        attribute = {"value": "cuda:0", "devices": names}
        return {"devices": {"a": names}, "plugin_devices": {"b": names}, "attributes": [attribute]}

    own = {"own_devices": devices.own_devices(state_on(*before))}
    fields = {"step": 1, "epoch": 0, "ends_epoch": False, "metrics": {}, "hparams": {}, "state": {}}
    snapshot = Snapshot(run_id="", internal={"kept": kept_with([0, 1, 2]) | own}, **fields)
    moved = devices.on_own_devices(snapshot, state_on(*now))
    assert moved.internal["kept"] == kept_with(expected) | own
