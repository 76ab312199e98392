import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.processes import wait_until
from traincore import ClientEndedError, ClientError, ClientProcess, ClientTimeoutError

SDK = """
import os, pathlib, subprocess, sys, threading

class Denied(PermissionError):
    pass

class Client:
    def __init__(self, needs=None):
        self.text = needs and pathlib.Path(needs).read_text()

    def echo(self, value):
        return value

    def evaluate(self, expression):
        return eval(expression)

    def fail(self, text):
        raise Denied(text)

    def start_service(self):
        return subprocess.Popen(["sleep", "600"]).pid

    def hang(self, marker=os.devnull):
        open(marker, "w").close()
        threading.Event().wait()
"""
TARGET = "some_sdk:Client"


@pytest.fixture(autouse=True)
def sdk(tmp_path, monkeypatch):
    (file := tmp_path / "some_sdk.py").write_text(SDK)
    monkeypatch.syspath_prepend(tmp_path)
    return file


@pytest.fixture
def client():
    with ClientProcess(TARGET) as client:
        yield client


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_calls_run_in_another_process_and_values_of_any_size_cross(client):
    assert client.call("evaluate", "os.getpid()") == client.pid != os.getpid()
    assert client.call("echo", data := os.urandom(5_000_000)) == data
    assert "some_sdk" not in sys.modules


def test_a_file_is_loaded_without_its_package_or_traincore(sdk):
    with ClientProcess(f"{sdk}:Client") as client:
        modules = client.call("evaluate", "list(sys.modules)")
    assert not {"traincore", "torch", "some_sdk"} & set(modules)


def test_an_error_comes_back_with_its_kind_and_without_secrets(client):
    with pytest.raises(ClientError, match=r"^Denied: https://\[hidden\]@host$") as caught:
        client.call("fail", "https://me:hunter2@host")
    assert caught.value.builtin_type is PermissionError
    with pytest.raises(ClientError, match="pickle"):
        client.call("evaluate", "threading.Lock()")
    assert client.call("echo", 1) == 1


def test_a_client_that_could_not_be_made_is_made_at_the_next_call(tmp_path):
    with ClientProcess(TARGET, tmp_path / "key") as client:
        with pytest.raises(ClientError, match="FileNotFoundError"):
            client.call("echo", 1)
        (tmp_path / "key").write_text("found")
        assert client.call("evaluate", "self.text") == "found"


def test_the_environment_and_the_log_are_the_callers_and_nothing_can_prompt(tmp_path):
    (log := tmp_path / "log").write_text("before\n")
    with ClientProcess(TARGET, environment={"WORD": "after"}, log=log) as client:
        client.call("evaluate", "print(os.environ['WORD'])")
        client.call("evaluate", "print('error', file=sys.stderr)")
        assert client.call("evaluate", "sys.stdin.read()") == ""
        with pytest.raises(ClientEndedError, match=str(log)):
            client.call("evaluate", "sys.exit()")
    assert log.read_text() == "before\nafter\nerror\n"


def test_a_hung_client_is_killed_with_its_group(client):
    service = client.call("start_service")
    with pytest.raises(ClientTimeoutError, match="no answer in 0 seconds"):
        client.call("hang", timeout=0.1)
    wait_until(lambda: not is_running(client.pid) and not is_running(service))
    with pytest.raises(ClientEndedError):
        client.call("echo", 1)


def test_a_client_that_does_not_even_read_runs_out_of_time(client):
    os.kill(client.pid, signal.SIGSTOP)
    with pytest.raises(ClientTimeoutError):
        client.call("echo", bytes(5_000_000), timeout=0.1)


def test_a_deadline_can_be_set_during_a_call(tmp_path):
    marker = tmp_path / "hanging"
    client = ClientProcess(TARGET, time_left=lambda: 0 if marker.exists() else None)
    with client, pytest.raises(ClientTimeoutError):
        client.call("hang", marker)


def test_another_thread_can_end_a_call(client, tmp_path):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.call, "hang", tmp_path / "hanging")
        wait_until((tmp_path / "hanging").exists)
        client.kill()
    assert isinstance(call.exception(), ClientEndedError)


def test_a_client_can_be_killed_while_it_starts(client):
    client.kill()
    wait_until(lambda: not is_running(client.pid))


def test_threads_get_their_own_replies(client):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: client.call("echo", n), range(200))) == list(range(200))


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_a_death_is_noticed_though_a_fork_holds_the_socket(monkeypatch, size):
    held, socketpair = [], socket.socketpair

    def shared_pair():
        ours, theirs = socketpair()
        held.append(theirs.dup())
        return ours, theirs

    monkeypatch.setattr(socket, "socketpair", shared_pair)
    with ClientProcess(TARGET) as client, held[0]:
        service = client.call("start_service")
        os.kill(client.pid, signal.SIGKILL)
        with pytest.raises(ClientEndedError):
            client.call("echo", bytes(size))
    wait_until(lambda: not is_running(service))


def test_a_schedulers_signals_are_ignored_from_the_first_moment(client):
    for _ in range(2):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            os.kill(client.pid, number)
        assert client.call("evaluate", "os.getsid(0)") == client.pid


def test_a_busy_client_ends_with_its_parent(tmp_path):
    script = (
        f"import traincore; client = traincore.ClientProcess({TARGET!r}); "
        "print(client.pid, client.call('start_service'), flush=True); client.call('hang', 'busy')"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        try:
            pids = [int(pid) for pid in parent.stdout.readline().split()]
            wait_until((tmp_path / "busy").exists)
            assert [is_running(pid) for pid in pids] == [True, True]
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_running, pids)))


def test_it_starts_in_an_unusual_python(monkeypatch, tmp_path):
    posix_spawn = os.posix_spawn

    def without_setsid(*arguments, **options):
        if options.get("setsid"):  # as in conda-forge's build
            raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
        return posix_spawn(*arguments, **options)

    monkeypatch.setattr(os, "posix_spawn", without_setsid)
    monkeypatch.setattr(sys, "path", [tmp_path, *sys.path])
    socket.setdefaulttimeout(0.001)
    try:
        client = ClientProcess(TARGET)
    finally:
        socket.setdefaulttimeout(None)
    with client:
        assert [client.call("echo", n) for n in range(20)] == list(range(20))
