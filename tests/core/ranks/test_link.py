"""The link between the ranks on machines with accelerators. The devices are stand-ins."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

import traincore
from support.fake_cuda import OnDevice, SlowCopy
from support.processes import wait_until
from support.ranks import results, run_ranks
from traincore._values import numbers


def log_on_device(run, value):
    numbers.CudaCopy = SlowCopy
    run.log({"x": torch.tensor(value).as_subclass(OnDevice)})


def failing_behind_a_hung_device(rank, folder):
    with pytest.raises(Exception, match="my own fault") as raised:  # noqa: PT012, SIM117
        with traincore.Run(folder, plugins=["checkpoint"]) as run:
            for _ in run.train(range(10**6)):
                if rank:
                    log_on_device(run, 1.0)
                    if run.step == 3:
                        raise KeyError("my own fault")
    return raised.type


def test_a_failure_is_reported_while_a_device_hangs(tmp_path):
    found = results(run_ranks(2, failing_behind_a_hung_device, tmp_path))
    assert found == [traincore.RankError, KeyError]


def saving_behind_a_slow_device(rank, folder):
    """Rank 1's values arrive only after an alert has got through, while it waits to save."""

    def free_the_device():
        wait_until(lambda: run._attempt._ranks._channel._send_before > first_exchanges)
        run.alert("still linked")
        wait_until((folder / "alerted").exists)
        SlowCopy.device_is_free.set()

    class Sink:
        @traincore.hookimpl
        def handle_event(self, event):
            if isinstance(event, traincore.Alert):
                (folder / "alerted").touch()

    with traincore.Run(folder, plugins=[Sink(), {"checkpoint": {"every_steps": 2}}]) as run:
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
