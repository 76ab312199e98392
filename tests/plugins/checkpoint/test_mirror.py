"""The mirror, on fsspec's local driver. test_mirror_s3.py has a real S3 server."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest

import traincore
from support import victims
from support.mirror_driver import Watched, driver_processes
from support.processes import run_child, wait_until
from support.ranks import Parallel, parallel_training, results, run_ranks
from support.training import (
    CrashError,
    Job,
    crash_at,
    files_in,
    plain,
    timeless,
    timeless_csv,
    train,
)
from traincore import CheckpointError, ConfigError, DamagedCheckpointError
from traincore_checkpoint import Checkpoints
from traincore_checkpoint._mirror import blocks, driver, upload_thread
from traincore_checkpoint._reading import verify

LAST = "step-00000021-epoch-0002"


class Place:
    """A mirror, and the controls of its driver."""

    def __init__(self, folder):
        self.path, self.controls = folder / "mirror", folder / "controls"
        self.controls.mkdir()
        self.url = f"watched://{self.path}"

    def job(self, epochs=3, close_timeout=30, **options):
        plugins = {"csv": {}, "checkpoint": {"every_steps": 5, "mirror": self.url, **options}}
        return Job(epochs=epochs, plugins=plugins, options={"close_timeout": close_timeout})

    def set(self, control, text=""):
        traincore.write_atomically(self.controls / control, str(text).encode(), durable=False)

    def clear(self, control):
        (self.controls / control).unlink()

    def calls(self, verb):
        calls = map(json.loads, (self.controls / "calls").read_text().splitlines())
        return [(path, size) for called, path, size in calls if called == verb]

    def wait_for(self, name):
        wait_until(lambda: name in names(self.path))

    def wait_until_held(self):
        wait_until((self.controls / "held").exists)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    place = Place(tmp_path)
    fsspec.register_implementation("watched", Watched, clobber=True)
    monkeypatch.setitem(fsspec.config.conf, "watched", {"controls": str(place.controls)})
    monkeypatch.setattr(upload_thread, "FIRST_PAUSE", 0.01)
    return place


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    train(folder, Job(plugins={"csv": {}}))
    return plain(Job()), timeless(folder), timeless_csv(folder)


@pytest.fixture(scope="module")
def beginnings(tmp_path_factory):
    return tmp_path_factory.mktemp("beginnings")


@pytest.fixture
def begun(tmp_path, mirror, beginnings):
    """Leaves things as crashes do: in the folder `a` at one step, then in `b` at another."""

    def made_once(steps):
        if not (kept := beginnings / str(steps)).exists():
            if steps[1:]:
                shutil.copytree(made_once(steps[:1]), kept)
            kept.mkdir(exist_ok=True)
            job = mirror.job(mirror=f"file://{kept}/mirror")
            crash(kept / ("b" if steps[1:] else "a"), job, steps[-1])
        return kept

    return lambda *steps: shutil.copytree(made_once(steps), tmp_path, dirs_exist_ok=True)


@pytest.fixture
def finish(mirror, unbroken):
    """Trains to the end, checks that nothing shows a break, and tells where it resumed."""

    def finish(folder, **options):
        result = train(folder, mirror.job(**options))
        assert (result, timeless(folder), timeless_csv(folder)) == unbroken
        resumed_from = traincore.read_run(folder).attempts[-1]["resumed_from"]
        return resumed_from and Path(resumed_from).name

    return finish


def names(folder):
    return sorted(path.parent.name for path in folder.glob("checkpoints/step*/manifest.json"))


def crash(folder, job, step):
    with pytest.raises(CrashError):
        train(folder, job, crash_at("batch", step))


def unmirrored():
    return Job(plugins={"csv": {}, "checkpoint": {"every_steps": 5}})


def at_steps(actions):
    """A trap that calls each action once, inside its step, when earlier saves are committed."""

    def trap(place, run):
        if place == "batch" and run.step in actions:
            run.checkpoints()
            actions.pop(run.step)()

    return trap


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


# Resuming


def test_an_empty_disk_resumes_from_the_mirror(tmp_path, mirror, begun, finish, caplog):
    begun(12)
    assert finish(tmp_path / "deep" / "b") == "step-00000010"
    first, second = traincore.read_run(tmp_path / "a"), traincore.read_run(tmp_path / "deep" / "b")
    assert second.id == first.id
    assert [attempt["outcome"] for attempt in second.attempts] == ["failed", "completed"]
    assert (mirror.path / "run.json").read_bytes() == (tmp_path / "deep/b/run.json").read_bytes()
    assert names(mirror.path) == ["step-00000015", "step-00000020", LAST]
    assert not caplog.messages


def test_a_folder_that_is_behind_catches_up(tmp_path, mirror, begun, finish):
    begun(6)
    crash(tmp_path / "b", mirror.job(), 17)
    assert finish(tmp_path / "a") == "step-00000015"
    assert len(traincore.read_run(tmp_path / "a").attempts) == 3


def test_a_folder_that_is_ahead_is_used_and_uploaded(tmp_path, mirror, begun, finish):
    begun(6)
    crash(tmp_path / "a", unmirrored(), 17)
    assert finish(tmp_path / "a") == "step-00000015"
    assert not mirror.calls("download")
    assert finish(tmp_path / "b") == LAST


def test_a_folder_with_later_steps_of_an_earlier_attempt_keeps_them(tmp_path, mirror, finish):
    def cut_off():
        mirror.wait_for("step-00000005")
        mirror.set("fail")

    def die():
        raise CrashError

    with pytest.raises(CrashError):
        train(tmp_path / "a", mirror.job(close_timeout=0), at_steps({6: cut_off, 17: die}))
    mirror.clear("fail")
    crash(tmp_path / "b", mirror.job(), 12)
    assert finish(tmp_path / "a") == "step-00000015"
    assert finish(tmp_path / "c") == LAST


def test_damaged_local_checkpoints_are_replaced_and_kept(tmp_path, mirror, begun, finish):
    begun(12)
    for file in tmp_path.glob("a/checkpoints/*/model.safetensors"):
        flip_a_bit(file)
    assert finish(tmp_path / "a") == "step-00000010"
    assert (tmp_path / "a/damaged-checkpoints/step-00000010/manifest.json").exists()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("model.safetensors", Path.unlink),
        ("manifest.json", lambda file: file.write_text("{")),
    ],
)
def test_a_damaged_mirrored_checkpoint_is_passed_over_and_mended(
    tmp_path, mirror, begun, finish, caplog, file, damage
):
    begun(12)
    damage(mirror.path / "checkpoints/step-00000010" / file)
    assert finish(tmp_path / "b", keep_last=9) == "step-00000007-epoch-0000"
    [warning] = caplog.messages
    assert f"{mirror.url}/checkpoints/step-00000010/{file}" in warning
    verify(mirror.path / "checkpoints/step-00000010")


def test_a_mirror_with_only_damaged_checkpoints_never_starts_again(tmp_path, mirror, begun):
    begun(12)
    for file in mirror.path.glob("checkpoints/*/model.safetensors"):
        flip_a_bit(file)
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match=r"step-00000010/model\.safetensors"):
            train(tmp_path / "b", mirror.job())


def test_a_mirror_that_lost_its_run_file_still_resumes(tmp_path, mirror, begun, finish):
    begun(12)
    (mirror.path / "run.json").unlink()
    assert finish(tmp_path / "b") == "step-00000010"
    assert traincore.read_run(tmp_path / "b").id == traincore.read_run(tmp_path / "a").id


def test_a_fetch_may_be_cut_short_anywhere(tmp_path, mirror, begun, finish):
    begun(12)
    mirror.set("watch", tmp_path / "b")
    with pytest.raises(CrashError):
        train(tmp_path / "b", mirror.job(), crash_at("entered", 0))
    mirror.clear("watch")
    cut = [f for f in sorted(mirror.controls.glob("seen/*")) if not names(f)]
    assert len(cut) == 6  # before the history's block, and before each file of the checkpoint
    shutil.copytree(mirror.path, tmp_path / "as it was")
    for folder in cut[0], cut[1], cut[-1]:
        shutil.rmtree(mirror.path)
        shutil.copytree(tmp_path / "as it was", mirror.path)
        assert finish(folder) == "step-00000010"
        assert not list(folder.glob("checkpoints/.*"))


def test_a_fetch_that_fails_midway_is_an_error(tmp_path, mirror, begun, finish):
    begun(6, 12)
    mirror.set("fail", "download optimizer")
    with pytest.raises(CheckpointError, match="Cannot fetch the run"):
        train(tmp_path / "a", mirror.job())
    mirror.clear("fail")
    assert finish(tmp_path / "a") == "step-00000010"


def test_a_fetch_leaves_a_live_folder_alone(tmp_path, mirror, begun):
    begun(6, 12)
    before = files_in(tmp_path / "a")
    with traincore.lock_run(tmp_path / "a"), pytest.raises(ConfigError, match="being written"):
        train(tmp_path / "a", mirror.job())
    assert files_in(tmp_path / "a") == before


def test_sharded_ranks_resume_from_the_mirror_on_empty_disks(tmp_path):
    job = Parallel(sharded=True, checkpoint={"mirror": f"file://{tmp_path}/mirror"})
    results(run_ranks(2, parallel_training, tmp_path / "a", replace(job, options={"max_steps": 4})))
    resumed = results(run_ranks(2, parallel_training, tmp_path / "b", job))
    assert resumed == results(run_ranks(2, parallel_training, None, job))
    assert traincore.read_run(tmp_path / "b").id == traincore.read_run(tmp_path / "a").id
    assert [r.step for r in traincore.history(tmp_path / "b") if r.phase == "train"] == [
        *range(1, 13)
    ]


# What is not ours


def refused(folder, mirror, match):
    before = files_in(folder), files_in(mirror.path)
    with pytest.raises(ConfigError, match=match):
        train(folder, mirror.job())
    assert (files_in(folder), files_in(mirror.path)) == before


def test_another_runs_mirror_is_refused(tmp_path, mirror, begun):
    begun(6)
    crash(tmp_path / "b", unmirrored(), 12)
    refused(tmp_path / "b", mirror, f"another run .{traincore.read_run(tmp_path / 'a').id}")
    (tmp_path / "b/run.json").unlink()
    refused(tmp_path / "b", mirror, "another run")
    shutil.rmtree(tmp_path / "b/checkpoints")
    refused(tmp_path / "b", mirror, "to say whose")


def test_a_run_that_went_on_in_two_places_is_refused(tmp_path, mirror, begun):
    begun(6, 12)
    crash(tmp_path / "a", unmirrored(), 17)
    refused(tmp_path / "a", mirror, "separately .* from attempt 2")


@pytest.mark.parametrize(
    ("file", "match"),
    [
        ("checkpoints/step-00000005/weights.pt", "to say whose"),
        ("run.json", "cannot be read"),
        ("history/attempt-0001.journal", "a run's folder, not a mirror"),
    ],
)
def test_a_place_with_other_files_under_our_names_is_refused(tmp_path, mirror, file, match):
    (mirror.path / file).parent.mkdir(parents=True)
    (mirror.path / file).write_text("[]")
    refused(tmp_path / "a", mirror, match)


def test_an_attempt_stops_mirroring_once_a_later_one_has_taken_over(tmp_path, mirror, caplog):
    def take_over():
        mirror.wait_for("step-00000005")
        job = mirror.job(mirror=f"file://{mirror.path}")
        assert run_child(train, tmp_path / "b", job).code == 0
        theirs.update(files_in(mirror.path))

    theirs = {}
    assert train(tmp_path / "a", mirror.job(), at_steps({6: take_over})) == plain(Job())
    assert files_in(mirror.path) == theirs
    assert "has taken over" in caplog.messages[0]
    assert "not mirrored" in caplog.messages[1]


def test_a_mirror_that_was_down_at_the_start_is_checked_before_any_write(
    tmp_path, mirror, begun, caplog
):
    begun(6)
    crash(tmp_path / "b", unmirrored(), 6)
    before = files_in(mirror.path)
    mirror.set("fail")
    train(tmp_path / "b", mirror.job(), at_steps({8: lambda: mirror.clear("fail")}))
    assert files_in(mirror.path) == before
    assert "holds another run" in caplog.text


# Keeping


def test_the_mirror_always_has_a_whole_checkpoint_with_its_history(tmp_path, mirror):
    mirror.set("watch", mirror.path)
    waits = {6: "step-00000005", 8: "step-00000007-epoch-0000", 11: "step-00000010"}
    trap = at_steps({step: lambda n=name: mirror.wait_for(n) for step, name in waits.items()})
    train(tmp_path / "a", mirror.job(epochs=2, keep_last=1), trap)
    moments = sorted(mirror.controls.glob("seen/*"))
    moments = moments[next(i for i, moment in enumerate(moments) if names(moment)) :]
    assert len(moments) > 40
    for moment in moments:
        steps = [verify(moment / "checkpoints" / name).step for name in names(moment)]
        (moment / "history").mkdir()
        [block] = moment.glob("history-blocks/[!.]*")
        block.rename(moment / "history" / block.stem)
        assert 1 <= len(steps) <= 2
        assert max(r.step for r in traincore.history(moment) if r.phase == "train") >= max(steps)
    assert os.listdir(mirror.path / "checkpoints") == ["step-00000014-epoch-0001"]  # noqa: PTH208


def test_moving_between_machines_keeps_the_same_checkpoints(tmp_path, mirror):
    rules = {"keep_last": 1, "keep_every_steps": 8, "monitor": "val/loss", "mode": "max"}
    train(tmp_path / "unbroken", mirror.job(epochs=4, mirror=None, **rules))
    for machine, step in (("a", 12), ("b", 23)):
        crash(tmp_path / machine, mirror.job(epochs=4, **rules), step)
    train(tmp_path / "c", mirror.job(epochs=4, **rules))
    assert names(mirror.path) == names(tmp_path / "unbroken")
    best = traincore.load(tmp_path / "unbroken", which="best").step
    assert traincore.load(tmp_path / "c", which="best").step == best < 21
    assert "step-00000008" in set(names(mirror.path)) - set(names(tmp_path / "c"))


def test_what_the_user_keeps_in_the_mirror_stays(tmp_path, mirror, begun):
    begun(6)
    for name in ("mine", "step-00000001"):
        shutil.copytree(
            mirror.path / "checkpoints/step-00000005", mirror.path / "checkpoints" / name
        )
    train(tmp_path / "a", mirror.job(keep_last=1))
    assert names(mirror.path) == ["step-00000001", LAST]
    verify(mirror.path / "checkpoints/mine")


@pytest.mark.parametrize("has_links", [True, False])
def test_an_upload_outlives_local_rotation(tmp_path, mirror, monkeypatch, caplog, has_links):
    def no_link(*_):
        raise PermissionError

    def release():
        assert names(tmp_path / "a") == ["step-00000015"]
        assert len(list(tmp_path.glob("a/checkpoints/.*"))) == 1
        mirror.set("hold", "upload step-00000015")
        mirror.wait_for("step-00000005")
        verify(mirror.path / "checkpoints/step-00000005")
        mirror.clear("hold")

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    mirror.set("hold", "upload")
    trap = at_steps({6: mirror.wait_until_held, 16: release})
    train(tmp_path / "a", mirror.job(keep_last=1), trap)
    assert names(mirror.path) == [LAST]
    assert not list(tmp_path.glob("a/checkpoints/.*"))
    assert not caplog.messages


def test_a_damaged_local_checkpoint_displaces_no_mirrored_one(tmp_path, mirror, caplog):
    def hold():
        mirror.wait_for("step-00000005")
        mirror.set("hold", "read")

    def damage():
        flip_a_bit(tmp_path / "a/checkpoints/step-00000007-epoch-0000/model.safetensors")
        mirror.clear("hold")
        raise CrashError

    with pytest.raises(CrashError):
        train(tmp_path / "a", mirror.job(keep_last=1), at_steps({6: hold, 8: damage}))
    assert names(mirror.path) == ["step-00000005"]
    assert "is damaged, so it is not mirrored" in caplog.messages[0]
    assert "checkpoint step-00000007-epoch-0000." in caplog.messages[1]


def test_a_mirror_that_is_emptied_during_the_run_is_filled_again(tmp_path, mirror, finish):
    def empty():
        mirror.wait_for("step-00000005")
        shutil.rmtree(mirror.path)

    train(tmp_path / "a", mirror.job(), at_steps({6: empty}))
    assert finish(tmp_path / "b") == LAST


def test_the_history_costs_the_same_however_long_it_is(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(blocks, "SIZE", 256)
    options = {"every_steps": 50, "keep_last": 1, "mirror": mirror.url}
    with traincore.Run(tmp_path / "a", plugins={"checkpoint": options}) as run:
        for _ in run.train(range(1000)):
            run.log({"loss": 1 / run.step})
            if run.step % 50 == 2 and run.step > 50:
                mirror.wait_for(run.checkpoints()[-1].path.name)
    size = (tmp_path / "a/history/attempt-0001.journal").stat().st_size
    sent = sum(size for path, size in mirror.calls("write") if "/history-blocks/" in path)
    assert 100 * 256 < size <= sent <= size + 25 * 256
    assert not any("/history-blocks" in path for path, _ in mirror.calls("ls"))
    with traincore.Run(tmp_path / "b", plugins={"checkpoint": options}):
        assert timeless(tmp_path / "b") == timeless(tmp_path / "a")


# Outages


@pytest.mark.parametrize(("control", "error"), [("fail", CheckpointError), ("deny", ConfigError)])
def test_a_mirror_that_cannot_be_read_is_not_empty(tmp_path, mirror, begun, control, error):
    begun(6)
    for call in ("ls", "ls step-00000005", "read manifest", "read run.json"):
        mirror.set(control, call)
        with pytest.raises(error, match="mirror watched://") as caught:
            train(tmp_path / "b", mirror.job())
        assert "S1gnature" not in str(caught.value)
        assert not (tmp_path / "b").exists()


def test_a_mirror_beside_its_run_is_not_listed_as_another_run(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    with traincore.Run(runs / "a", plugins={"checkpoint": {"mirror": f"file://{runs}/b"}}) as run:
        list(run.steps(2))
    (runs / "damaged").mkdir()
    (runs / "damaged/run.json").write_text("{")
    assert list(traincore.find_runs(runs)) == ["a", "damaged"]
    shutil.rmtree(runs / "a")
    assert list(traincore.find_runs(runs)) == ["b", "damaged"]


def test_an_absent_mount_is_not_an_empty_mirror(tmp_path, mirror):
    with pytest.raises(ConfigError, match="mnt/runs does not exist"):
        train(tmp_path / "a", mirror.job(mirror=f"file://{tmp_path}/mnt/runs/a"))


@pytest.mark.parametrize(("below", "match"), [("", "is a file"), ("/a", "Not a directory")])
def test_a_file_is_not_an_empty_mirror(tmp_path, mirror, below, match):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=match):
        train(tmp_path / "a", mirror.job(mirror=f"file://{tmp_path}/file{below}"))


def test_a_folder_with_a_checkpoint_goes_on_during_an_outage(
    tmp_path, mirror, begun, finish, caplog
):
    begun(12)
    mirror.set("fail")
    # The mirror uses up this time. It must also be enough to finish metrics.csv.
    assert finish(tmp_path / "a", close_timeout=5) == "step-00000010"
    assert "cannot be reached" in caplog.messages[0]
    assert (
        f"not mirrored to {mirror.url}: checkpoint {LAST}, checkpoint step-00000020, "
        "checkpoint step-00000015, the end of the history, run.json."
    ) in caplog.messages[-1]
    mirror.clear("fail")
    assert finish(tmp_path / "a") == finish(tmp_path / "b") == LAST


def test_an_outage_is_one_warning_and_costs_no_disk(tmp_path, mirror, finish, caplog):
    def go_down():
        mirror.wait_for("step-00000005")
        mirror.set("fail", "upload optimizer")

    def come_back():
        wait_until(lambda: sum("20/optimizer" in path for path, _ in mirror.calls("upload")) > 1)
        assert names(mirror.path) == ["step-00000005"]
        assert names(tmp_path / "a") == ["step-00000020"]
        assert len(list(tmp_path.glob("a/checkpoints/*"))) <= 2
        mirror.clear("fail")

    trap = at_steps({6: go_down, 21: come_back})
    assert train(tmp_path / "a", mirror.job(keep_last=1), trap) == plain(Job())
    assert ["cannot upload" in m for m in caplog.messages] == [True, False]
    assert "works again" in caplog.messages[1]
    assert [path.name for path in mirror.path.glob("checkpoints/*")] == [LAST]
    assert finish(tmp_path / "b") == LAST


@pytest.mark.parametrize("timeout", [0, 0.2])
def test_a_hung_upload_ends_with_the_run(tmp_path, mirror, caplog, monkeypatch, timeout):
    monkeypatch.setenv("TRAINCORE_DISABLE", "csv")  # which could miss so short a deadline too
    others = driver_processes(os.getpid())
    mirror.set("hold", "upload step-00000007")
    trap = at_steps({6: lambda: mirror.wait_for("step-00000005"), 8: mirror.wait_until_held})
    train(tmp_path / "a", mirror.job(close_timeout=timeout, keep_last=1), trap)
    [warning] = caplog.messages
    assert f"checkpoint {LAST}, the end of the history, run.json." in warning
    assert "newest known checkpoint is step-00000005. Time ran out" in warning
    wait_until(lambda: driver_processes(os.getpid()) <= others)
    wait_until(lambda: not list(tmp_path.glob("a/checkpoints/.*")))


def test_a_mirror_that_never_answers_is_an_error(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(driver, "CALL_TIMEOUT", 0)
    mirror.set("hold")
    with pytest.raises(CheckpointError, match="no answer in 0 seconds"):
        train(tmp_path / "a", mirror.job())


def test_a_driver_that_dies_is_started_again(tmp_path, mirror, finish):
    def kill():
        mirror.wait_for("step-00000005")
        [pid] = driver_processes(os.getpid()) - others
        os.kill(pid, signal.SIGKILL)

    others = driver_processes(os.getpid())
    train(tmp_path / "a", mirror.job(), at_steps({6: kill}))
    assert finish(tmp_path / "b") == LAST


def test_sigterm_to_the_whole_group_is_mirrored(tmp_path, mirror, finish):
    job = mirror.job(mirror=f"file://{mirror.path}")
    child = run_child(victims.signal_at, tmp_path / "a", job, "batch", 12, signal.SIGTERM, True)
    assert child.code == 143
    assert "mirror" not in child.output
    assert finish(tmp_path / "b") == "step-00000012"


# The URL


@pytest.mark.parametrize(
    ("url", "match"),
    [
        ("", "Give one URL"),
        ("bucket/run", "Give one URL"),
        ("s3:/bucket", "Give one URL"),
        ("s3://", "Give one URL"),
        ("s3://bucket/run\n", "Give one URL"),
        ("simplecache::s3://bucket/run", "Give one URL"),
        ("file://runs/a", "absolute path"),
        ("memory://a", "would not outlive"),
        ("s4://bucket/run", "does not know"),
        ("absent://bucket/run", "needs a driver for absent://. Install absentfs"),
        ("s3://KEY:hunter2@bucket/run", "password"),
        ("s3://KEY:hunter2/hunter2@bucket/run", "password"),
        ("s3://KEY:123/hunter2@bucket/run", "password"),
        ("KEY:hunter2@bucket/run", "password"),
        ("az://container/run?sig=hunter2", "password"),
    ],
)
def test_a_bad_url_is_refused_by_validate(url, match):
    fsspec.register_implementation("absent", "absentfs.FS", clobber=True, errtxt="Install absentfs")
    with pytest.raises(ConfigError, match=match) as caught:
        Checkpoints(mirror=url).validate()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("inside", ["", "/checkpoints"])
def test_a_mirror_inside_the_folder_is_refused(tmp_path, mirror, inside):
    with pytest.raises(ConfigError, match="own folder"):
        train(tmp_path / "a", mirror.job(mirror=f"file://{tmp_path}/a{inside}"))


def test_odd_characters_in_the_url_are_just_a_path(tmp_path, mirror):
    place = tmp_path / "lr=[1] * é@x"
    train(tmp_path / "a", mirror.job(mirror=f"file://{place}/", keep_last=1))
    assert [path.name for path in (place / "checkpoints").iterdir()] == [LAST]
