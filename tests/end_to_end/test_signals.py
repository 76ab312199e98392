import os
import signal
import threading
from dataclasses import replace

import pytest

import traincore
from support import loader_jobs, own_signals, victims
from support.processes import Child, run_child, wait_until
from support.training import BATCHES, Job, files_in, plain, timeless_csv, train

JOB = Job(plugins=["csv", "checkpoint"])


def newest(folder):
    return max(path.name for path in folder.glob("checkpoints/*"))


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU]
)
def test_the_step_finishes_and_is_saved(number, tmp_path):
    child = run_child(victims.signal_at, tmp_path, JOB, "batch", 10, number)
    assert child.code == 128 + number, child.output
    assert newest(tmp_path) == "step-00000010"
    assert timeless_csv(tmp_path)[-1][0] == "10"
    info = traincore.read_run(tmp_path)
    assert (info.status, info.attempts[0]["reason"]) == ("interrupted", number.name)
    assert train(tmp_path, JOB) == plain(JOB)


def test_ctrl_c_saves_and_raises_keyboard_interrupt(tmp_path):
    child = run_child(victims.signal_at, tmp_path, JOB, "batch", 3, signal.SIGINT)
    assert child.output.strip().endswith("KeyboardInterrupt")
    assert newest(tmp_path) == "step-00000003"
    assert traincore.read_run(tmp_path).status == "interrupted"


@pytest.mark.parametrize(
    ("number", "changes", "place", "saved"),
    [
        (signal.SIGTERM, {}, "batch", "step-00000009"),
        (signal.SIGTERM, {"persistent": True, "accumulate": 7}, "batch", "step-00000002"),
        (signal.SIGTERM, {"persistent": True}, "after training", "step-00000014-epoch-0001"),
        (signal.SIGTERM, {"generator": "own"}, "evaluation", "step-00000014-epoch-0001"),
        (signal.SIGUSR1, {"accumulate": 7}, "batch", "step-00000002"),
        (signal.SIGHUP, {"accumulate": 7}, "batch", "step-00000002"),
        (signal.SIGINT, {"accumulate": 7}, "batch", "step-00000002"),
    ],
)
def test_workers_that_die_of_the_signal_prevent_nothing(number, changes, place, saved, tmp_path):
    job = replace(JOB, workers=2, **changes)
    step = 2 if job.accumulate > 1 else 9
    child = run_child(victims.signal_at, tmp_path, job, place, step, number, True)
    assert child.code == (1 if number == signal.SIGINT else 128 + number), child.output
    assert newest(tmp_path) == saved
    assert traincore.read_run(tmp_path).status == "interrupted"
    assert train(tmp_path, job) == plain(job)


def test_with_no_boundary_in_the_grace_period_the_newest_checkpoint_stands(tmp_path):
    job = replace(JOB, options={"grace": 0.1})
    child = run_child(victims.stall_after_signals, tmp_path, job, 2 * BATCHES, [signal.SIGTERM] * 2)
    assert child.code == 143, child.output
    assert newest(tmp_path) == "step-00000007-epoch-0000"
    assert timeless_csv(tmp_path)[-1][0] == "14"
    assert traincore.read_run(tmp_path).status == "interrupted"
    assert train(tmp_path, job) == plain(job)


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    job = replace(JOB, options={"grace": 600})
    child = run_child(victims.stall_after_signals, tmp_path, job, BATCHES, [signal.SIGINT] * 2)
    assert child.output.strip().endswith("KeyboardInterrupt")
    assert not list(tmp_path.glob("checkpoints/*"))
    assert traincore.read_run(tmp_path).status == "interrupted"


def test_a_signal_after_the_last_boundary_still_ends_the_process(tmp_path):
    child = run_child(victims.signal_at, tmp_path, JOB, "after loops", 0, signal.SIGTERM)
    assert child.code == 143, child.output


def test_a_signal_before_the_loops_runs_no_step(tmp_path):
    child = run_child(victims.signal_at, tmp_path, JOB, "entered", 0, signal.SIGTERM)
    assert child.code == 143, child.output
    assert traincore.history(tmp_path) == []


@pytest.mark.parametrize(("own_code", "code"), [(0, 143), (7, 7)])
def test_the_users_handler_runs_and_is_restored(own_code, code, tmp_path):
    child = run_child(victims.with_own_handler, tmp_path, JOB, own_code)
    assert child.code == code
    assert child.output.splitlines() == ["own handler ran", "restored: True"]
    assert newest(tmp_path) == "step-00000003"


def test_an_ignored_signal_stays_ignored(tmp_path):
    assert run_child(victims.with_ignored_signal, tmp_path, JOB).result == plain(JOB)


@pytest.mark.parametrize("is_set_before", [True, False])
@pytest.mark.parametrize("use", own_signals.USES)
def test_a_program_that_uses_sigusr2_goes_on(use, is_set_before, tmp_path):
    child = run_child(own_signals.train_with, tmp_path, use, is_set_before)
    assert (child.code, child.result) == (0, 4), child.output
    assert child.output.count(own_signals.USES[use][1]) == 2  # in the run, and after it


def test_a_run_under_nohup_outlasts_its_terminal(tmp_path):
    child = run_child(own_signals.train_as_under_nohup, tmp_path)
    assert child.result == (4, signal.SIG_IGN, signal.SIG_DFL), child.output


def test_a_run_off_the_main_thread(tmp_path):
    results = []
    thread = threading.Thread(target=lambda: results.append(train(tmp_path, JOB)))
    thread.start()
    thread.join()
    assert results == [plain(JOB)]


def test_a_live_process_holds_the_folder_but_its_orphaned_workers_do_not(tmp_path):
    folder, ready, job = tmp_path / "run", tmp_path / "ready", Job(workers=2, persistent=True)
    with Child(victims.hold_folder, folder, ready, job) as holder:
        wait_until(ready.exists)
        before = files_in(folder)
        with pytest.raises(traincore.ConfigError, match=f"another live process .pid {holder.pid}"):
            train(folder, job)
        assert files_in(folder) == before
        assert traincore.read_run(folder).status == "running"
        os.kill(holder.pid, signal.SIGKILL)
        holder.wait()
        assert train(folder, job) == plain(job)


def test_the_process_exits_though_a_sink_hangs_for_ever(tmp_path):
    child = run_child(victims.with_hung_sink, tmp_path)
    assert (child.code, child.result) == (0, plain(Job()))
    assert "did not close by the deadline" in child.output


def statuses(folder):
    return [traincore.read_run(folder / name).status for name in ("outer", "inner")]


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGTERM, 143), (signal.SIGINT, 1), (signal.SIGUSR2, 128 + signal.SIGUSR2)],
)
def test_a_signal_in_an_inner_run_interrupts_both(number, code, tmp_path):
    child = run_child(loader_jobs.signal_in_an_inner_run, tmp_path, number)
    assert child.code == code, child.output
    assert statuses(tmp_path) == ["interrupted", "interrupted"]
    assert newest(tmp_path / "inner") == "step-00000001"
    assert newest(tmp_path / "outer") == "step-00000002"


def test_an_inner_run_that_starts_after_a_signal_lets_the_outer_step_finish(tmp_path):
    run_child(loader_jobs.signal_before_an_inner_run, tmp_path, 600)
    assert statuses(tmp_path) == ["interrupted", "completed"]
    assert newest(tmp_path / "outer") == "step-00000001"


@pytest.mark.parametrize(("grace", "then"), [(600, signal.SIGINT), (1, "stall")])
def test_a_second_ctrl_c_or_the_outer_grace_period_ends_an_inner_run(grace, then, tmp_path):
    child = run_child(loader_jobs.signal_before_an_inner_run, tmp_path, grace, then)
    assert child.code == (143 if then == "stall" else 1), child.output
    assert statuses(tmp_path) == ["interrupted", "interrupted"]
    assert not list(tmp_path.glob("*/checkpoints/*"))


def test_runs_that_end_out_of_order_leave_no_handler_behind(tmp_path):
    assert run_child(loader_jobs.handlers_after_overlapping_runs, tmp_path).result is True
