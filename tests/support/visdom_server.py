"""A real Visdom server on a free loopback port, from those that `.ci/install-visdom` installs.

with VisdomServer(tmp_path / "visdom") as server:
    train(plugins={"visdom": {"url": server.url}})
    assert server.curves("digits")["loss"]["train"] == [(1, 0.9), (2, 0.7)]
"""

import base64
import hashlib
import json
import os
import urllib.request
from pathlib import Path

import pytest

from support.servers import ServerProcess, free_ports

VERSIONS = ("0.2.4", "0.3")

_TOOLS = Path(__file__).parents[2] / ".tools"
_MAIN = "from visdom.server.run_server import main; main()"  # `-m visdom.server` would download


class VisdomServer(ServerProcess):
    """Keeps its port and its saved environments from one start to the next."""

    def __init__(self, folder, version="0.2.4", *, login=None, base_path=""):
        self.version = version
        self._home = _TOOLS / f"visdom-{version}"
        if not (self._home / "has-server").exists():
            pytest.skip(f"needs a Visdom {version} server: run .ci/install-visdom {version}")
        super().__init__(folder)
        self._login, self._base_path = login, base_path
        [self.port] = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}{base_path}"
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )

    def start(self):
        (self._folder / ".visdom").mkdir(parents=True, exist_ok=True)
        environment = {"USER": "tester", "OMP_NUM_THREADS": "1"}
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
        self._launch(command, environment)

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

    def _is_ready(self):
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
