"""What is public stays, and every hook is documented and really called."""

import inspect
import re
import threading

import pytest

import traincore
from support import hook_reference, public_interface
from support.ranks import results, run_ranks
from support.spies import hooks_of_a_sharded_run, spy, spying_store
from traincore._cli import list_plugins
from traincore._plugins.hookspecs import FAMILIES, FAMILY_OF_HOOK, SinkHooks
from traincore.testing import train
from traincore_console import Console

DRAWN = [word for word in re.findall(r"\w+", hook_reference.DIAGRAM) if word in FAMILY_OF_HOOK]
OF_COMMANDS = ["rewind_checkpoints", "publish_folder", "fork_checkpoint"]
TESTED_BELOW = {"set_aside_checkpoints", "save_shards", *OF_COMMANDS}


def vanished():
    return sorted(public_interface.recorded() - public_interface.current())


def test_nothing_public_has_vanished():
    assert not vanished(), "Users and plugins rely on these. Bring them back."


def test_the_guard_notices_each_kind_of_loss(monkeypatch):
    monkeypatch.setattr(traincore, "__all__", [n for n in traincore.__all__ if n != "SinkError"])
    monkeypatch.setattr(traincore.Run, "alert", lambda self, message: None)
    monkeypatch.setattr(traincore.Run, "log", lambda self, weight, values: None)
    monkeypatch.setattr(SinkHooks, "close_sink", lambda self: None)
    monkeypatch.setattr(list_plugins.command, "params", [])
    monkeypatch.delitem(Console.__dataclass_fields__, "smoothing")
    assert {
        "traincore.SinkError",
        "traincore.Run.alert(text)",
        "traincore.Run.log(values) comes at 1",
        "sink hook close_sink(outcome)",
        "command traincore list-plugins --json",
        "plugin console: smoothing",
    } <= set(vanished())


@pytest.mark.parametrize("hook", FAMILY_OF_HOOK)
def test_every_hook_is_documented(hook):
    assert inspect.getdoc(getattr(FAMILIES[FAMILY_OF_HOOK[hook]], hook))
    assert re.search(rf"\b{hook}\b", hook_reference.DIAGRAM), "Add it to the diagram."


def test_the_reference_is_up_to_date():
    is_current = hook_reference.PAGE.read_text() == hook_reference.render()
    assert is_current, "Run: make docs"


def test_every_hook_fires_in_the_order_and_on_the_thread_that_the_diagram_shows(tmp_path):
    calls = []
    train(tmp_path, ending="failed")  # leaves a checkpoint at step 8, so none is due until step 12
    train(tmp_path, [spying_store(calls), spy(calls, "sink"), spy(calls, "setup")])
    assert {hook for hook, _ in calls} == set(FAMILY_OF_HOOK) - TESTED_BELOW
    for hook, thread in calls:
        assert (thread is threading.current_thread()) == (FAMILY_OF_HOOK[hook] != "sink"), hook

    fired = list(dict.fromkeys(hook for hook, _ in calls))
    drawn = [hook for hook in DRAWN if hook not in TESTED_BELOW]
    of_sinks = [hook for hook in fired if FAMILY_OF_HOOK[hook] == "sink"]
    assert [h for h in fired if h not in of_sinks] == [h for h in drawn if h not in of_sinks]
    assert (of_sinks[0], of_sinks[-1]) == ("open_sink", "close_sink")


def test_set_aside_checkpoints_fires_on_a_restart_where_the_diagram_shows(tmp_path):
    calls = []
    train(tmp_path)
    with traincore.Run(tmp_path, plugins=[spying_store(calls)], resume="restart"):
        pass
    fired = list(dict.fromkeys(hook for hook, _ in calls))
    assert "set_aside_checkpoints" in fired
    assert fired == [hook for hook in DRAWN if hook in fired]


def test_a_rewind_and_a_fork_call_the_hooks_of_commands(tmp_path):
    calls = []
    train(folder := tmp_path / "run")
    traincore.rewind(
        folder, step := traincore.read_run(folder).attempts[0]["step"], store=spying_store(calls)
    )
    traincore.fork(folder, tmp_path / "fork", step, store=spying_store(calls))
    assert [hook for hook, _ in calls if hook in OF_COMMANDS] == OF_COMMANDS


def test_save_shards_fires_on_the_other_ranks_in_place_of_save_checkpoint(tmp_path):
    first, other = results(run_ranks(2, hooks_of_a_sharded_run, tmp_path))
    assert other - first == {"save_shards"}
    assert "save_checkpoint" in first - other
