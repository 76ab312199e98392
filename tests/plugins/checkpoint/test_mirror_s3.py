"""The mirror, with s3fs and a real S3 server."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch

import traincore
from support.mirror_driver import driver_processes
from support.processes import Child, wait_until
from support.s3_relay import SHORT_LIVED_KEYS, Relay
from support.s3_server import BUCKET, KEYS, S3Server, Stall, train_against
from support.training import Job, files_in, plain, timeless, timeless_csv, train
from traincore import CheckpointError, ConfigError
from traincore_checkpoint._mirror import driver

LAST = "step-00000021-epoch-0002"


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def server(running_server, monkeypatch):
    running_server.point_clients_here(monkeypatch)
    return running_server


def mirrored_job(prefix, bucket=BUCKET, **job):
    options = {"every_steps": 5, "keep_last": 1, "mirror": f"s3://{bucket}/{prefix}"}
    return Job(plugins={"csv": {}, "checkpoint": options}, **job)


def checkpoints(server, prefix):
    return [p.split("/")[1] for p in server.objects(prefix) if p.endswith("/manifest.json")]


def wait_for_a_checkpoint(server, prefix):
    # Seldom, since a listing takes the cores that the upload needs.
    wait_until(lambda: checkpoints(server, prefix) or time.sleep(0.2))


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_kills_during_an_upload_and_a_fetch_lose_nothing(tmp_path, server):
    def kill_at(request, folder, pause_at):
        with Stall(server, request) as stall:
            arguments = stall.url, tmp_path / folder, job, tmp_path / "go", pause_at
            with Child(train_against, *arguments) as child:
                wait_for_a_checkpoint(server, "killed")
                (tmp_path / "go").touch()
                wait_until(stall.reached.is_set)
                [pid] = driver_processes(child.pid)
                os.kill(child.pid, signal.SIGKILL)
                wait_until(lambda: not is_alive(pid))

    job, folder = mirrored_job("killed"), f"/{BUCKET}/killed/checkpoints"
    kill_at(f"PUT {folder}/step-00000007-epoch-0000/optimizer".encode(), "a", 6)
    assert "checkpoints/step-00000007-epoch-0000/model.safetensors" in server.objects("killed")
    assert checkpoints(server, "killed") == ["step-00000005"]
    kill_at(f"GET {folder}/step-00000005/optimizer".encode(), "b", 0)
    assert [path.name for path in tmp_path.glob("b/checkpoints/*")] == [".step-00000005.partial"]

    assert train(tmp_path / "b", job) == plain(job)
    train(tmp_path / "unbroken", Job(plugins={"csv": {}}))
    assert timeless(tmp_path / "b") == timeless(tmp_path / "unbroken")
    assert timeless_csv(tmp_path / "b") == timeless_csv(tmp_path / "unbroken")
    run = traincore.read_run(tmp_path / "b")
    assert run.id == traincore.read_run(tmp_path / "a").id
    assert [attempt["outcome"] for attempt in run.attempts] == ["killed", "completed"]
    assert run.attempts[1]["resumed_from"].endswith("step-00000005")

    objects = server.objects("killed")
    assert {p.split("/")[1] for p in objects if p.startswith("checkpoints/")} == {LAST}
    stored = [server.files.cat_file(f"{BUCKET}/killed/{path}") for path in objects]
    stored += filter(None, files_in(tmp_path / "b").values())
    assert not any(KEYS["AWS_SECRET_ACCESS_KEY"].encode() in data for data in stored)


def test_the_server_going_away_changes_no_weight_and_no_generator(tmp_path, server, caplog):
    def trap(place, run):
        if place == "batch" and run.step == 6:
            wait_for_a_checkpoint(server, "outage")
            server.stop()
        elif place == "batch" and run.step == 12:
            wait_until(lambda: "cannot upload" in caplog.text)  # so botocore has retried
        elif place == "after loops":
            server.start()

    job = mirrored_job("outage", workers=2, options={"close_timeout": 120})
    assert train(tmp_path / "a", job, trap) == plain(job)
    assert ["cannot upload" in message for message in caplog.messages] == [True, False]
    assert checkpoints(server, "outage") == [LAST]
    assert train(tmp_path / "b", job) == plain(job)
    assert timeless(tmp_path / "b") == timeless(tmp_path / "a")


def test_a_server_that_stops_answering_does_not_hold_up_the_end(
    tmp_path, server, caplog, monkeypatch
):
    monkeypatch.setenv("TRAINCORE_DISABLE", "csv")  # which could miss so short a deadline too
    job = mirrored_job("frozen", options={"close_timeout": 0.2})
    frozen = server.frozen()

    def trap(place, run):
        if place == "batch" and run.step == 6:
            wait_for_a_checkpoint(server, "frozen")
            frozen.__enter__()

    try:
        assert train(tmp_path / "a", job, trap) == plain(job)
    finally:
        frozen.__exit__(None, None, None)
    assert f"not mirrored to s3://{BUCKET}/frozen: checkpoint {LAST}," in caplog.messages[-1]


def test_a_server_that_is_down_is_not_an_empty_mirror(tmp_path, server, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(CheckpointError, match=r"cannot be reached .EndpointConnectionError"):
            train(tmp_path / "a", mirrored_job("down"))
    assert not (tmp_path / "a").exists()


def test_wrong_keys_are_not_an_empty_mirror(tmp_path, server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "Wr0ng-secret-key")
    with pytest.raises(ConfigError, match="Check the credentials") as caught:
        train(tmp_path / "a", mirrored_job("denied"))
    assert "Wr0ng" not in str(caught.value)
    assert not (tmp_path / "a").exists()


def test_a_misspelt_bucket_is_not_an_empty_mirror(tmp_path, server):
    with pytest.raises(ConfigError, match="trainnig does not exist"):
        train(tmp_path / "a", mirrored_job("run", bucket="trainnig"))
    assert server.files.ls("") == [BUCKET]


@pytest.mark.parametrize(
    ("kept", "match"), [(None, "NoCredentials"), ("AWS_ACCESS_KEY_ID", "PartialCredentials")]
)
def test_missing_credentials_are_no_outage(tmp_path, server, monkeypatch, kept, match):
    for name in KEYS.keys() - {kept}:
        monkeypatch.delenv(name)
    with pytest.raises(ConfigError, match=f"{match}.*Check the credentials"):
        train(tmp_path / "a", mirrored_job("anonymous"))


def test_renewed_credentials_are_read_from_their_file(tmp_path, server, monkeypatch, caplog):
    def write_credentials(keys):
        lines = ["[default]", *(f"{name.lower()} = {value}" for name, value in keys.items())]
        traincore.write_atomically(tmp_path / "credentials", "\n".join(lines).encode())

    def trap(place, run):
        if place == "batch" and run.step == 6:
            wait_for_a_checkpoint(server, "renewed")
            relay.expired_key = SHORT_LIVED_KEYS["AWS_ACCESS_KEY_ID"]
        elif place == "batch" and run.step == 12:
            wait_until(lambda: "cannot upload" in caplog.text)
            write_credentials(KEYS)

    write_credentials(SHORT_LIVED_KEYS)
    for name in KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with Relay(server) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        train(tmp_path / "a", mirrored_job("renewed", options={"close_timeout": 120}), trap)
    assert checkpoints(server, "renewed") == [LAST]


def test_the_end_aborts_its_own_multipart_upload(tmp_path, server, monkeypatch, caplog):
    def open_uploads():
        return [each["Key"] for each in server.files.list_multipart_uploads(BUCKET)]

    def run_with(close_timeout):
        plugins = {"checkpoint": {"mirror": f"s3://{BUCKET}/parts", "every_steps": 1}}
        return traincore.Run(tmp_path, state=state, plugins=plugins, close_timeout=close_timeout)

    state = {"model": torch.nn.Embedding(2**20, 26)}  # s3fs sends 100 MiB and more in parts
    server.files.call_s3("create_multipart_upload", Bucket=BUCKET, Key="parts/of/another")
    monkeypatch.setattr(driver, "_TIME_TO_ABORT", 60)
    with Relay(server, holds="partNumber=") as relay, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", relay.url)
        with run_with(close_timeout=0.1) as run:
            list(run.train(range(1)))
            wait_until(relay.is_holding.is_set)
            assert len(open_uploads()) == 2
    assert "Time ran out" in caplog.text
    assert open_uploads() == ["parts/of/another"]
    with run_with(close_timeout=120):
        pass
    assert checkpoints(server, "parts") == ["step-00000001-epoch-0000"]
