"""A real Visdom server on a free loopback port, from those that `.ci/install-visdom` installs.

with VisdomServer(tmp_path / "visdom") as server:
    train(plugins={"visdom": {"url": server.url}})
    assert server.curves("digits")["loss"]["train"] == [(1, 0.9), (2, 0.7)]
"""

import base64
import hashlib
import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.processes import wait_until

VERSIONS = ("0.2.4", "0.3")

_TOOLS = Path(__file__).parents[2] / ".tools"
_MAIN = "from visdom.server.run_server import main; main()"  # `-m visdom.server` would download


class VisdomServer:
    """Keeps its port and its saved environments from one start to the next."""

    def __init__(self, folder, version="0.2.4", *, login=None, base_path=""):
        self.version = version
        self._home = _TOOLS / f"visdom-{version}"
        if not (self._home / "has-server").exists():
            pytest.skip(f"needs a Visdom {version} server: run .ci/install-visdom {version}")
        self._folder, self._login, self._base_path = Path(folder), login, base_path
        self._process = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}{base_path}"
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        (self._folder / ".visdom").mkdir(parents=True, exist_ok=True)
        environment = {"HOME": str(self._folder), "USER": "tester", "OMP_NUM_THREADS": "1"}
        command = [self._home / "bin/python", "-c", _MAIN, "-bind_local", "-port", str(self.port)]
        command += ["-base_url", self._base_path or "/"]
        if self._login:
            command += ["-enable_login", "-force_new_cookie"]
            environment |= {
                "VISDOM_USE_ENV_CREDENTIALS": "1",
                "VISDOM_USERNAME": self._login[0],
                "VISDOM_PASSWORD": self._login[1],
                "VISDOM_COOKIE": os.urandom(16).hex(),  # so a restart ends every session
            }
        log = self._folder / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            wait_until(lambda: self._process.poll() is not None or self._answers())
            assert self._process.poll() is None, log.read_text()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Kill the server, which loses all that it was not told to save."""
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

    def require_page(self):
        if not (self._home / "has-page").exists():
            pytest.skip(f"needs the page's files: run .ci/install-visdom {self.version} with npm")

    def post(self, route, **body):
        with self._opener.open(f"{self.url}/{route}", json.dumps(body).encode(), 30) as reply:
            return reply.read().decode()

    def envs(self):
        return sorted(set(json.loads(self.post("env_state"))) - {"main"})

    def panes(self, env):
        """The environment's panes as the server holds them, in the order of the page."""
        if env not in self.envs():
            return []
        panes = json.loads(self.post("win_data", eid=env, win=None), parse_constant=_not_json)
        return list(panes.values())

    def pane(self, env, name):
        """The one pane with this title, which for media is followed by the step."""
        [pane] = [p for p in self.panes(env) if p["title"].partition(", step ")[0] == name]
        return pane

    def curves(self, env):
        """`{title: {trace: [(step, value), ...]}}`, with None for a gap."""
        return {
            pane["title"]: {
                trace["name"]: list(zip(trace["x"], trace["y"], strict=True))
                for trace in pane["content"]["data"]
            }
            for pane in self.panes(env)
            if pane["type"] == "plot" and pane["content"]["data"][0]["type"] == "scatter"
        }

    def png(self, env, name):
        """The bytes of the image with this full name."""
        source = self.pane(env, name)["content"]["src"]
        return base64.b64decode(source.removeprefix("data:image/png;base64,"), validate=True)

    def status(self, env):
        """The HTML of the pane that tells whether the run is running, completed or failed."""
        return self.pane(env, "run")["content"]

    def _answers(self):
        try:
            if self._login:
                digest = hashlib.sha256(self._login[1].encode()).hexdigest()
                self.post("", username=self._login[0], password=digest)
            self.envs()
        except OSError:
            return False
        return True


def _not_json(constant):
    raise AssertionError(f"a pane holds {constant}, which a browser cannot parse")
