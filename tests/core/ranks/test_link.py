"""The link between the ranks on machines with accelerators. The devices are stand-ins."""

import math
import os
import threading

import pytest
import torch
import torch.distributed as dist

import traincore
from support import fake_cuda
from support.fake_cuda import OnDevice, SlowCopy
from support.processes import wait_until
from support.ranks import results, run_ranks
from support.recording import Sink
from traincore._sinks import dispatcher
from traincore._values import numbers


def log_on_device(run, value):
    numbers.CudaCopy = SlowCopy
    run.log({"x": torch.tensor(value).as_subclass(OnDevice)})


def failing_behind_a_hung_device(rank, folder, value, logging_ranks):
    fake_cuda.install(pytest.MonkeyPatch(), 0, 1)
    dispatcher._WAIT_FOR_DEVICE_AFTER_FAILURE = 0.1
    with pytest.raises(Exception, match="my own fault") as raised:  # noqa: PT012, SIM117
        with traincore.Run(folder, plugins=["checkpoint"]) as run:
            for _ in run.train(range(10**6)):
                if rank in logging_ranks:
                    log_on_device(run, value)
                if rank and run.step == 3:
                    raise KeyError("my own fault")
    return raised.type


@pytest.mark.parametrize(
    ("value", "logging_ranks"),
    [(1.0, [1]), (1.0, [0, 1]), (math.nan, [1])],
    ids=["one hangs", "both hang", "one has failed"],
)
def test_a_failure_is_reported_whatever_the_devices_do(tmp_path, value, logging_ranks):
    found = results(run_ranks(2, failing_behind_a_hung_device, tmp_path, value, logging_ranks))
    assert found == [traincore.RankError, KeyError]
    assert "my own fault" in traincore.read_run(tmp_path).attempts[-1]["reason"]


def test_an_alert_overtakes_records_whose_device_hangs(tmp_path, monkeypatch):
    def alerts():
        return [each.text for each in sink.events if isinstance(each, traincore.Alert)]

    fake_cuda.install(monkeypatch, 0, 1)
    monkeypatch.setattr(numbers, "CudaCopy", SlowCopy)
    monkeypatch.setattr(SlowCopy, "device_is_free", threading.Event())
    with traincore.Run(tmp_path, plugins=[sink := Sink()]) as run:
        for step in run.train(range(3)):
            log_on_device(run, float(step))
            if step == 2:
                run.alert("stalled")
                try:
                    wait_until(alerts)
                finally:
                    SlowCopy.device_is_free.set()
    assert alerts() == ["stalled"]
    assert [each.values["x"] for each in sink.records[:3]] == [0, 1, 2]


def saving_behind_a_slow_device(rank, folder):
    """Rank 1's values arrive only after an alert has got through, while it waits to save."""

    def free_the_device():
        wait_until(lambda: run._attempt._ranks._channel._send_before > first_exchanges)
        run.alert("still linked")
        wait_until((folder / "alerted").exists)
        SlowCopy.device_is_free.set()

    class Toucher:
        @traincore.hookimpl
        def handle_event(self, event):
            if isinstance(event, traincore.Alert):
                (folder / "alerted").touch()

    with traincore.Run(folder, plugins=[Toucher(), {"checkpoint": {"every_steps": 2}}]) as run:
        for _ in run.train(range(2)):
            if run.step == 2 and rank:
                first_exchanges = run._attempt._ranks._channel._send_before
                threading.Thread(target=free_the_device).start()
                log_on_device(run, 3.0)
            else:
                run.log({"x": 1.0})


def test_records_that_arrive_late_are_merged_before_the_save(tmp_path):
    results(run_ranks(2, saving_behind_a_slow_device, tmp_path))
    records = [each for each in traincore.history(tmp_path) if each.phase == "train"]
    assert [each.values["x"] for each in records] == [1, 2]


def linking(rank, folder):
    dist.group.WORLD.bound_device_id = device = torch.device("xpu", rank)
    with traincore.Run(folder, plugins=[]) as run:
        list(run.train([0]))
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with pytest.raises(traincore.RankError, match=r"missing0.* name one in GLOO_SOCKET_IFNAME"):
        traincore.Run(folder, plugins=[]).__enter__()
    return dist.group.WORLD.bound_device_id == device


def test_the_group_takes_no_device_and_names_the_interface(tmp_path):
    assert results(run_ranks(2, linking, tmp_path)) == [True, True]
