"""A real S3 server on free loopback ports: the SeaweedFS that `.ci/install-seaweedfs` installs.

with S3Server(tmp_path) as server:
    server.point_clients_here(monkeypatch)
    train(plugins={"checkpoint": {"mirror": f"s3://{BUCKET}/run"}})
"""

import os
import select
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support import training
from support.processes import wait_until
from support.servers import ServerProcess, free_ports

BUCKET = "training"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "S3cret-of-the-test-server"}

_HOME = Path(__file__).parents[2] / ".tools" / "seaweedfs"
_PORTS = [f"{p}.port{g}" for p in ("master", "volume", "filer", "s3") for g in ("", ".grpc")]


def client_environment(endpoint):
    """Leaves a client no other address to ask, and no other credentials to find."""
    return KEYS | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_MAX_ATTEMPTS": "2",  # still one retry, with its jitter
        "FSSPEC_CONFIG_DIR": os.devnull,
    }


def point_clients_at(endpoint, monkeypatch):
    import fsspec

    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in client_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    for protocol in ("s3", "s3a"):
        monkeypatch.setitem(fsspec.config.conf, protocol, {})


class S3Server(ServerProcess):
    """Keeps its ports and objects over a restart. Writes wait some 15 seconds after each start."""

    def __init__(self, folder):
        if not (_HOME / "has-server").exists():
            pytest.skip("needs SeaweedFS: run .ci/install-seaweedfs")
        super().__init__(folder)
        self._ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.port = self._ports["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"

    def point_clients_here(self, monkeypatch):
        point_clients_at(self.url, monkeypatch)

    def start(self):
        # Without -ip it would use the machine's outside address.
        command = [_HOME / "bin/weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.peers=none", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=50", "-volume.minFreeSpace=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        self.files = self._client()
        self._launch(command, KEYS)

    def stop(self):
        super().stop()
        for name, port in self._ports.items():  # no option moves these
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def objects(self, prefix):
        """The paths below a prefix of the bucket."""
        root = f"{BUCKET}/{prefix}/"
        return sorted(path.removeprefix(root) for path in self.files.find(root))

    def _client(self):
        import s3fs

        with pytest.MonkeyPatch.context() as monkeypatch:
            self.point_clients_here(monkeypatch)
            files = s3fs.S3FileSystem(
                endpoint_url=self.url,
                key=KEYS["AWS_ACCESS_KEY_ID"],
                secret=KEYS["AWS_SECRET_ACCESS_KEY"],
                # A retry would draw from the global generator, beside a test's training.
                config_kwargs={"retries": {"total_max_attempts": 1}, "proxies": {}},
                use_listings_cache=False,
                skip_instance_cache=True,
            )
            files.connect()
        return files

    def _is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            self.files.makedirs(BUCKET, exist_ok=True)
            self.files.pipe_file(f"{BUCKET}/ready", bytes(4096))
            return True
        return False


class Stall:
    """A relay to the server that passes nothing more once a request holds the given bytes."""

    def __init__(self, server, at):
        self.reached = threading.Event()
        self._at, self._port = at, server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._relay)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._closed.set()
        self._thread.join()

    def _relay(self):
        peers = {}
        with self._listener, ExitStack() as stack:
            while not self._closed.is_set() and not self.reached.is_set():
                for end in select.select([self._listener, *peers], [], [], 0.05)[0]:
                    if end is self._listener:
                        near = stack.enter_context(end.accept()[0])
                        far = socket.create_connection(("127.0.0.1", self._port))
                        peers |= {near: stack.enter_context(far), far: near}
                    elif end in peers and not self._pass_on(end, peers[end]):
                        del peers[other := peers.pop(end)]
                        other.close()
            self._closed.wait()

    def _pass_on(self, source, target):
        with suppress(OSError):
            data = source.recv(1 << 16)
            if self._at in data:
                self.reached.set()
            else:
                target.sendall(data)
            return bool(data)
        return False


def train_against(endpoint, folder, job, go, pause_at):
    """For a `Child`, which has its own environment. Waits for `go`, and two steps on stalls."""

    def trap(place, run):
        if place == "batch" and run.step == pause_at:
            wait_until(go.exists)
        elif place == "batch" and run.step == pause_at + 2:
            threading.Event().wait()

    point_clients_at(endpoint, pytest.MonkeyPatch())
    training.train(folder, job, trap)
