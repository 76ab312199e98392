"""Reads a run's TensorBoard files back, with each of TensorBoard's three readers."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata as hparams_metadata

PATIENCE = 60


def accumulator(run_folder):
    """An `EventAccumulator` that keeps every point."""
    keep_all = dict.fromkeys(["scalars", "images", "audio", "histograms", "tensors"], 0)
    return EventAccumulator(str(Path(run_folder, "tensorboard")), keep_all).Reload()


def scalars_of(events):
    points = {tag: events.Scalars(tag) for tag in events.Reload().Tags()["scalars"]}
    return {tag: [(p.step, p.value) for p in curve] for tag, curve in points.items() if curve}


def read_scalars(run_folder):
    """`{"train/loss": [(step, value), ...]}`. TensorBoard keeps values as float32."""
    return scalars_of(accumulator(run_folder))


def read_media_steps(run_folder):
    """`{"val/inputs": [step, ...]}` for every image, histogram, clip, text, table and caption."""
    events = accumulator(run_folder)
    readers = {
        "images": events.Images,
        "histograms": events.Histograms,
        "audio": events.Audio,
        "tensors": events.Tensors,
    }
    return {
        tag: steps
        for kind, read in readers.items()
        for tag in events.Tags()[kind]
        if not tag.startswith("_hparams_") and (steps := [point.step for point in read(tag)])
    }


def read_hparams(run_folder):
    content = accumulator(run_folder).PluginTagToContent("hparams")
    [start] = map(hparams_metadata.parse_session_start_info_plugin_data, content.values())
    return {name: getattr(v, v.WhichOneof("kind")) for name, v in start.hparams.items()}


def eventually(read, expected):
    """A server loads in the background, so ask until it agrees or time is up."""
    deadline = time.monotonic() + PATIENCE
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected, f"{found} != {expected}"


class Server:
    def __init__(self, url, logdir):
        self.url, self.logdir = url, logdir

    def fetch(self, route, body=None, **query):
        url = f"{self.url}data/plugin/{route}?{urlencode(query)}"
        with build_opener(ProxyHandler({})).open(url, body, PATIENCE) as response:
            return response.read()

    def get(self, route, body=None, **query):
        return json.loads(self.fetch(route, body, **query))

    def name_of(self, run_folder):
        return str(Path(run_folder, "tensorboard").relative_to(self.logdir))

    def series(self, route, run_folder, tag):
        """Empty until the server has found the tag."""
        try:
            return self.get(route, run=self.name_of(run_folder), tag=tag)
        except HTTPError as error:
            if error.code not in (400, 404):
                raise
            return []

    def scalars(self, run_folder):
        """Like `read_scalars`."""
        tags = self.get("scalars/tags").get(self.name_of(run_folder), {})
        rows = {tag: self.series("scalars/scalars", run_folder, tag) for tag in tags}
        return {tag: [(s, float(v)) for _, s, v in curve] for tag, curve in rows.items() if curve}

    def hparams(self):
        """The HParams tab's rows, by trial."""
        query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 100}
        reply = self.get("hparams/session_groups", request=json.dumps(query))
        return {group["name"]: group for group in reply["sessionGroups"]}


@contextmanager
def serve(logdir, *, fast=True):
    """A real `tensorboard` on loopback: with its default Rust loader, or with its Python one."""
    command = [
        *(sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}"),
        f"--load_fast={str(fast).lower()}",
        *("--host=127.0.0.1", "--port=0", "--reload_interval=1"),
        "--samples_per_plugin=scalars=1000000,images=1000,audio=1000,text=1000",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                env=os.environ | {"TMPDIR": scratch},
                start_new_session=True,  # the Rust loader is a child, to be ended with it
            )
        try:
            yield Server(_wait_for_url(process, log), Path(logdir))
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_for_url(process, log):
    deadline = time.monotonic() + PATIENCE
    while not (found := re.search(r"at (http://127\.0\.0\.1:\d+/)", log.read_text())):
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)
    return found[1]
