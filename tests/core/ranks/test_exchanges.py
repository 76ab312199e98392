"""What the ranks send each other for a save, and how they all learn of a dead one."""

import logging
import os
import signal
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import traincore
from support.processes import wait_until
from support.ranks import results, run_ranks
from support.recording import Sink
from traincore._ranks.channel import RankChannel
from traincore._ranks.group import ProcessGroup
from traincore._ranks.transport import GlooTransport


def talking(rank):
    transport = GlooTransport(60)
    rounds = [
        transport.round([rank, -rank], [], []),
        transport.round([], ["same"], []),
        transport.round([], [] if rank else ["x" * 1000], []),
        transport.round([], ["y" * rank] if rank > 1 else [], [rank] if rank != 1 else []),
        transport.round([], [rank, None], []),
    ]
    transport.close()
    return [tuple(each) for each in rounds]


def test_a_round_delivers_each_ranks_messages_whoever_is_silent():
    for rank, rounds in enumerate(results(run_ranks(4, talking))):
        assert rounds == [
            ([3, 0], [], []),
            ([], [["same"]] * 4, []),
            ([], [["x" * 1000], [], [], []], []),
            ([], [[], [], ["yy"], ["yyy"]], [] if rank else [[0], [], [2], [3]]),
            ([], [[each, None] for each in range(4)], []),
        ]


def counting_exchanges(rank, folder):
    """The places of one save's exchanges, for each kind of state."""
    exchange, places, counts = ProcessGroup.exchange, [], {}
    ProcessGroup.exchange = lambda *a: (places.append(a[1]), exchange(*a))[1]
    torch.manual_seed(0)
    sharded = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(sharded.parameters())
    sharded(torch.ones(4)).sum().backward()
    optimizer.step()
    states = {
        "sharded": {"model": sharded, "optimizer": optimizer},
        "replicated": {"model": nn.Linear(64, 64)},
        "own": {"totals": {"sum": rank}},
    }
    for name, state in states.items():
        with traincore.Run(folder / name, state=state, plugins=["checkpoint"]) as run:
            next(steps := run.train(range(2)))
            places.clear()
            run.request_checkpoint(on_all_ranks=True)
            next(steps)
            counts[name] = Counter(places)
            list(steps)
    return counts


def test_ranks_that_hold_the_same_send_no_digests(tmp_path):
    for counts in results(run_ranks(2, counting_exchanges, tmp_path)):
        assert counts == {
            "sharded": {"a boundary": 3, "a checkpoint": 1},
            "replicated": {"a boundary": 3, "a checkpoint": 2},
            "own": {"a boundary": 3, "a checkpoint": 3},
        }


def differing_in_one_value(rank, folder):
    """All ranks' states are equal, but for one value that a quick look could miss."""
    changes = {
        "a zero's sign": lambda state: state["count"].neg_(),
        "beyond the sample": lambda state: state["table"][1].add_(1),
        "a gradient": lambda state: state["model"].bias.grad.add_(1),
    }
    found = {}
    for name, change in changes.items():
        for attempt in range(2):
            torch.manual_seed(0)
            model = nn.Linear(1, 1)
            state = {"count": torch.zeros(()), "table": torch.zeros(5000), "model": model}
            options = {"plugins": ["checkpoint"], "max_steps": attempt + 1}
            with traincore.Run(folder / name, state=state, **options) as run:
                for step in run.train(range(3)):
                    if step == 0:
                        model(torch.ones(1)).backward()
                        if rank == 2:
                            change(state)
                    signs, table = state["count"].signbit(), state["table"].sum()
                    found[name] = signs.item(), table.item(), model.bias.grad.item()
        assert run.step == 2
    return list(found.values())


def test_one_ranks_small_difference_is_saved_as_its_own(tmp_path):
    *others, odd = results(run_ranks(3, differing_in_one_value, tmp_path))
    assert others == [[(False, 0, 1)] * 3] * 2
    assert odd == [(True, 0, 1), (False, 1, 1), (False, 0, 2)]


def logging_a_metric_on_one_rank(rank, folder, max_steps):
    import torchmetrics

    total = torchmetrics.SumMetric()
    with traincore.Run(folder, plugins=["checkpoint"], max_steps=max_steps) as run:
        for value in run.train([1.0, 2.0, 4.0]):
            if rank and value < 4:
                total.update(value)
                run.log({"total": total})
    return run.metrics["epoch/total"]


def test_a_metric_object_of_one_rank_is_saved(tmp_path):
    assert results(run_ranks(2, logging_a_metric_on_one_rank, tmp_path, 1)) == [1, 1]
    assert results(run_ranks(2, logging_a_metric_on_one_rank, tmp_path, 9)) == [3, 3]


def outliving(rank, folder, victim):
    """No survivor leaves its step, as if in a collective, until all have heard of the death."""

    class Listener(logging.Handler):
        def emit(self, record):
            if "has died or hangs" in record.getMessage():
                (folder / f"heard-{rank}").touch()

    logging.getLogger("traincore").addHandler(Listener())
    with pytest.raises(traincore.RankError), traincore.Run(folder / "run", plugins=[]) as run:  # noqa: PT012
        for _ in run.train(range(9)):
            dist.barrier()
            if rank == victim:
                wait_until(lambda: len(list(folder.glob("ready-*"))) == 3)
                os.kill(os.getpid(), signal.SIGKILL)
            (folder / f"ready-{rank}").touch()
            wait_until(lambda: len(list(folder.glob("heard-*"))) == 3)


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_every_rank_hears_of_a_dead_one_while_it_trains(tmp_path, victim):
    children = run_ranks(4, outliving, tmp_path, victim)
    assert children.pop(victim).code == -signal.SIGKILL
    results(children)


def noticing_before_the_channel(rank, folder):
    close = RankChannel._close

    def close_late(channel, reason):
        wait_until(lambda: channel._has_left)
        close(channel, reason)

    RankChannel._close = close_late
    with pytest.raises(RuntimeError) as raised, traincore.Run(folder, plugins=[]) as run:  # noqa: PT012
        for _ in run.train(range(9)):
            dist.barrier()
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
    return raised.value.__notes__


def test_the_scripts_own_collective_gets_a_note_of_the_dead_rank(tmp_path):
    [[note]] = results(run_ranks(2, noticing_before_the_channel, tmp_path)[:1])
    assert note.startswith("traincore: the link between the ranks broke")


def dying_at_the_start(rank, folder):
    """Rank 1 dies once rank 0 has begun to write."""
    if rank:
        traincore._run.attempt.Attempt._open_outputs = lambda _: os._exit(1)
    with pytest.raises(traincore.RankError):
        traincore.Run(folder, plugins=["checkpoint", "csv", Sink()]).__enter__()
    wait_until(lambda: not [t for t in threading.enumerate() if t.name.startswith("traincore")])


def test_a_start_that_fails_late_closes_its_writers(tmp_path):
    results(run_ranks(2, dying_at_the_start, tmp_path)[:1])
    [attempt] = traincore.read_run(tmp_path).attempts
    assert attempt["outcome"] == "failed"
    assert "has died" in attempt["reason"]


class Control:
    @traincore.hookimpl
    def on_run_start(self, run):
        self.is_everywhere = run.is_on_all_ranks(self)


class RankZeroControl(Control):
    pass


def asking_where_plugins_are(rank, folder):
    plugins = [Control()] if rank else [Control(), RankZeroControl()]
    with traincore.Run(folder, plugins=plugins) as run:
        return [*(each.is_everywhere for each in plugins), run.is_on_all_ranks(Control())]


def test_a_plugin_learns_whether_every_rank_has_it(tmp_path):
    found = results(run_ranks(2, asking_where_plugins_are, tmp_path))
    assert found == [[True, False, False], [True, False]]
