"""How the mirror reads the refusals of drivers besides s3fs, and passes fsspec's options on."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pytest

from support.mirror_driver import Watched
from support.refusing_driver import WAYS, Refusing
from support.training import Job, train
from traincore import CheckpointError, ConfigError
from traincore_checkpoint import Checkpoints
from traincore_checkpoint._mirror.address import parse_address
from traincore_checkpoint._mirror.driver import AccessDeniedError, Driver


@pytest.fixture(autouse=True)
def drivers(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("FSSPEC_CONFIG_DIR", str(tmp_path))
    for driver in (Refusing, Watched):
        fsspec.register_implementation(driver.protocol, driver, clobber=True)


@pytest.fixture(scope="module")
def port():
    class AnswersWithItsPath(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:]))

    with HTTPServer(("127.0.0.1", 0), AnswersWithItsPath) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize(
    ("way", "status", "error"),
    [
        *((way, status, ConfigError) for way, status in zip(WAYS, [401, 403] * 2, strict=True)),
        ("_with_requests", 503, CheckpointError),
    ],
)
def test_a_refusal_is_told_from_an_outage(way, status, error, port, tmp_path):
    job = Job(plugins={"checkpoint": {"mirror": f"refusing://{port}/{status}/{way}"}})
    with pytest.raises(error, match=rf"Error: .*\b{status}\b"):
        train(tmp_path / "run", job)


def test_fsspecs_files_are_read_again_after_a_refusal(tmp_path, monkeypatch):
    def configure(name):
        (controls := tmp_path / name).mkdir()
        (tmp_path / "conf.json").write_text(json.dumps({"watched": {"controls": str(controls)}}))
        return controls

    (configure("expired") / "deny").touch()
    monkeypatch.setattr(fsspec.config, "conf", {})
    fsspec.config.set_conf_files(tmp_path, fsspec.config.conf)  # as its import does
    driver = Driver(parse_address(f"watched://{tmp_path}"))
    try:
        with pytest.raises(AccessDeniedError):
            driver.names()
        configure("renewed")
        assert "renewed" in driver.names()
    finally:
        driver.close()


def in_the_script():
    """As if."""


@pytest.mark.parametrize("value", [threading.Lock(), lambda: None, {"refresh": in_the_script}])
def test_an_option_that_cannot_reach_the_driver_is_named(value, monkeypatch):
    monkeypatch.setattr(in_the_script, "__module__", "__main__")
    monkeypatch.setattr("__main__.in_the_script", in_the_script, raising=False)
    monkeypatch.setitem(fsspec.config.conf, "watched", {"key": "hunter2", "session": value})
    with pytest.raises(ConfigError, match="'session' for watched:// cannot be pickled") as caught:
        Checkpoints(mirror="watched:///mnt/a").validate()
    assert "hunter2" not in str(caught.value)


def test_a_driver_that_cannot_be_imported_is_refused():
    class Local(Watched):
        pass

    fsspec.register_implementation("inside", Local, clobber=True)
    with pytest.raises(ConfigError, match="inside:// is defined in the script, or in a function"):
        Checkpoints(mirror="inside:///mnt/a").validate()
