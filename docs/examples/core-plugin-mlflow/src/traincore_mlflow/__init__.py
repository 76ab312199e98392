"""Sends a run to MLflow, as one MLflow run across resumes.

MLflow cannot delete a point. So when a resume repeats steps, the sink skips each point that MLflow
already holds, and an exact resume leaves one unbroken curve.
"""

import os
import re
import sys
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import traincore
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from traincore import hookimpl, option

_ID_TAG, _TAKEN_TAG = "traincore.run_id", "traincore.last_record"
_STATUS = {"failed": "FAILED", "interrupted": "KILLED"}
# MLflow's limits, with room for a tag beside the metrics.
_METRICS_PER_CALL, _PARAMS_PER_CALL, _PARAM_LENGTH = 900, 100, 6000

Point = tuple[str, int, str]


@dataclass(kw_only=True)
class Mlflow(traincore.Dashboard):
    """Logs metrics, hparams, images, text and audio to MLflow."""

    tracking_uri: str | None = option(
        None, help="The server or database. By default, as MLflow is set.", secret=True
    )
    experiment: str = option("traincore", help="The experiment, which is made if it is missing.")
    tags: Mapping[str, str] = option({}, help="Tags for the run.")

    def validate(self) -> None:
        if not self.experiment.strip():
            raise traincore.ConfigError("Option 'experiment' of plugin 'mlflow' needs a name.")
        # Otherwise MLflow's retries draw from Python's global generator, which is the user's.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")

    @hookimpl
    def open_sink(self, info: traincore.SinkInfo) -> int:
        self._client = MlflowClient(self.tracking_uri)
        run = self._find_or_create_run(info)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._describe(run, info.hparams)
        # The tag is lower if this MLflow run is new: on another server, or after a deletion.
        taken = min(int(run.data.tags.get(_TAKEN_TAG, 0)), info.delivered)
        from_step = next((record.step for record in info.history(taken - 1)), 0) if taken else 0
        self._held = {
            _point(metric)
            for key in run.data.metrics
            for metric in self._client.get_metric_history(self._id, key)
            if metric.step >= from_step
        }
        return taken

    @hookimpl
    def write_records(self, records: Sequence[traincore.Record]) -> None:
        """Safe to repeat: MLflow ignores a point that it has with the same time."""
        metrics = []
        for record in records:
            for name, value in self.select(record).items():
                if isinstance(value, traincore.Media):
                    self._upload(_key(name), record.step, value)
                    continue
                metric = Metric(_key(name), float(value), int(record.time * 1000), record.step)
                if _point(metric) not in self._held:
                    metrics.append(metric)
        while len(metrics) > _METRICS_PER_CALL:
            self._client.log_batch(self._id, metrics[:_METRICS_PER_CALL], synchronous=True)
            del metrics[:_METRICS_PER_CALL]
        taken = RunTag(_TAKEN_TAG, str(records[-1].number))
        self._client.log_batch(self._id, metrics, tags=[taken], synchronous=True)

    @hookimpl
    def close_sink(self, outcome: traincore.Outcome) -> None:
        self._client.set_terminated(self._id, _STATUS.get(outcome, "FINISHED"))

    def _find_or_create_run(self, info: traincore.SinkInfo) -> Run:
        client = self._client
        found = client.get_experiment_by_name(self.experiment)
        experiment = found.experiment_id if found else client.create_experiment(self.experiment)
        for run in client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{info.run_id}'"):
            return run
        return client.create_run(experiment, tags={_ID_TAG: info.run_id}, run_name=info.name)

    def _describe(self, run: Run, hparams: Mapping[str, object]) -> None:
        tags = {_key(name): traincore.redact(text) for name, text in self.tags.items()}
        new = []
        for name, value in traincore.flatten_hparams(hparams).items():
            key, text = _key(name), str(value)[:_PARAM_LENGTH]
            if key not in run.data.params:
                new.append(Param(key, text))
            elif text != run.data.params[key] or f"changed.{key}" in run.data.tags:
                tags[f"changed.{key}"] = text  # MLflow refuses to change a param
        for start in range(0, len(new), _PARAMS_PER_CALL):
            params = new[start : start + _PARAMS_PER_CALL]
            self._client.log_batch(self._id, params=params, synchronous=True)
        for key, text in tags.items():
            self._client.set_tag(self._id, key, text, synchronous=True)

    def _upload(self, key: str, step: int, media: traincore.Media) -> None:
        match media:
            case traincore.Image():
                suffix, data = "png", media.png()
            case traincore.Audio():
                suffix, data = "wav", media.wav()
            case traincore.Text():
                suffix, data = "txt", media.text.encode()
            case _:
                return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"step-{step:08}.{suffix}")
            path.write_bytes(data)
            self._client.log_artifact(self._id, str(path), key)


@cache
def _key(name: str) -> str:
    """The name, if MLflow takes it. Else a near one, with a checksum to keep it apart."""
    parts = [re.sub(r"[^\w.\- ]", "_", part) for part in name.split("/")]
    key = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    key = key.encode()[:200].decode(errors="ignore")
    return key if key == name else f"{key}-{zlib.crc32(name.encode()):08x}"


def _point(metric: Metric) -> Point:
    """MLflow's databases keep an infinity as the largest float. As text, NaN equals NaN."""
    value = max(min(metric.value, sys.float_info.max), -sys.float_info.max)
    return metric.key, metric.step, repr(value)
