"""The two kinds of server that tests start on loopback: a real program, or a stand-in."""

import json
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.processes import wait_until
from traincore._sinks import dispatcher, worker


def hurry_sinks(monkeypatch):
    """For tests that wait for a server to show something: deliver sooner than once a second."""
    monkeypatch.setattr(dispatcher, "TICK", 0.05)
    monkeypatch.setattr(worker, "_FLUSH_INTERVAL", 0.05)


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class ServerProcess:
    """A program that keeps its files in a folder. A subclass has `start` and `_is_ready`."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Kill it, so that it loses all that it has not saved."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def frozen(self):
        """Meanwhile, connections are accepted and never answered."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _launch(self, command, environment):
        self._folder.mkdir(parents=True, exist_ok=True)
        log = self._folder / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=environment | {"HOME": str(self._folder), "TMPDIR": str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            wait_until(lambda: self._process.poll() is not None or self._is_ready())
            assert self._process.poll() is None, log.read_text()
        except BaseException:
            self.stop()
            raise


class Standin:
    """An HTTP server in this process. Set `outage` to a status, to "hang", or back to None.

    A subclass has `_answer(method, path, headers, body)`, which is called for one request at a
    time. It returns a status, text or a dict for JSON, and any further headers as pairs.
    """

    def __init__(self):
        self.outage = None
        self.requests = []  # the time at which each came
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.receive = self._receive
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def _receive(self, *request):
        self.requests.append(time.monotonic())
        if outage := self.outage:
            while self.outage == "hang" and not self._closing.wait(0.02):
                pass
            return 500 if outage == "hang" else outage, "outage"
        with self._lock:
            return self._answer(*request)


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # the client gave up, or was killed
            super().handle()

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply, *headers = self.server.receive(self.command, self.path, self.headers, body)
        is_json = isinstance(reply, dict)
        data = (json.dumps(reply) if is_json else reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if is_json else "text/plain")
        for header in (("Content-Length", len(data)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = _serve  # noqa: N815

    def log_message(self, *_):
        pass
