"""With the real MLflow client, and a SQLite store."""

import math
import os
import random
import socket
from pathlib import Path

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # before MLflow is imported

import traincore
from mlflow import MlflowClient
from traincore.testing import PluginContract, curve, make_info, make_record, train

from traincore_mlflow import Mlflow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # where MLflow puts artifacts
        yield MlflowClient(f"sqlite:///{folder}/mlflow.db")


@pytest.fixture
def options(client):
    return {"tracking_uri": client.tracking_uri}


def only_run(client, run_id):
    experiment = client.get_experiment_by_name("traincore").experiment_id
    [run] = client.search_runs([experiment], f"tags.`traincore.run_id` = '{run_id}'")
    return run


def points(client, run_id, key="train/loss"):
    history = client.get_metric_history(only_run(client, run_id).info.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


class TestContract(PluginContract):
    plugin = "mlflow"
    bad_options = ({"experiment": " "},)

    @pytest.fixture(autouse=True)
    def _store(self, client, options):
        self.client, self.options = client, options

    def read_back(self, folder):
        return points(self.client, traincore.read_run(folder).id)


def test_resumes_share_one_run_with_each_point_once(client, options, tmp_path):
    def log_odd(run):
        run.log({"nan": math.nan, "inf": -math.inf})

    plugins = {"mlflow": options | {"tags": {"team": "vision"}}}
    for ending, status in [
        ("failed", "FAILED"),
        ("interrupted", "KILLED"),
        ("completed", "FINISHED"),
    ]:
        hparams = {"optimizer": {"lr": 0.1}, "ending": ending}
        trained = train(tmp_path, plugins, ending=ending, hparams=hparams, each_step=log_odd)
        run = only_run(client, trained.run.id)
        assert (run.info.run_name, run.info.status) == (tmp_path.name, status)
    for name in ("train/loss", "val/accuracy", "epoch/loss"):
        assert points(client, trained.run.id, name) == curve(trained.records, name)
    for name in ("train/nan", "train/inf"):
        assert [step for step, _ in points(client, trained.run.id, name)] == list(range(1, 16))
    assert run.data.params == {"optimizer.lr": "0.1", "ending": "failed"}
    assert (run.data.tags["changed.ending"], run.data.tags["team"]) == ("completed", "vision")


def test_a_deleted_run_is_made_again_with_the_whole_history(client, options, tmp_path):
    first = train(tmp_path, {"mlflow": options}, epochs=2)
    client.delete_run(only_run(client, first.run.id).info.run_id)
    trained = train(tmp_path, {"mlflow": options})
    assert points(client, trained.run.id) == curve(trained.records, "train/loss")


def test_a_large_batch_may_be_repeated_and_odd_names_stay_apart(client, options, tmp_path):
    sink, image = Mlflow(**options), traincore.Image([[0.0, 1.0]])
    records = [make_record({"loss": step}, step=step) for step in range(1, 1201)]
    records += [make_record({"a?": 1, "a!": 2, "picture": image}, step=1201)]
    sink.open_sink(make_info(tmp_path, run_id="batches"))
    sink.write_records(records)
    sink.write_records(records)
    assert points(client, "batches") == curve(records, "train/loss")
    run = only_run(client, "batches")
    assert sorted(run.data.metrics.values()) == [1, 2, 1200]
    stored = client.download_artifacts(run.info.run_id, "train/picture/step-00001201.png")
    assert Path(stored).read_bytes() == image.png()


def test_an_outage_leaves_the_users_generator_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", raising=False)
    with socket.socket() as closed:  # a port that is ours and refuses every connection
        closed.bind(("127.0.0.1", 0))
        sink = Mlflow(tracking_uri=f"http://127.0.0.1:{closed.getsockname()[1]}")
        sink.validate()
        before = random.getstate()
        with pytest.raises(Exception, match="Max retries"):
            sink.open_sink(make_info(tmp_path))
    assert random.getstate() == before
