"""A stand-in for the hosted W&B service, on loopback, for the real client to talk to.

with WandbStandin() as server:
    point_wandb_at(server, tmp_path / "home", monkeypatch)
    ...
    server.run.curve("train/loss")
"""

import gzip
import json
import os
import re
import socket
from urllib.parse import quote, unquote

from support.servers import Standin
from support.wandb_reader import WandbRun

API_KEY = "0123456789abcdef" * 2 + "standin0"

# A port that is ours and refuses every connection.
_nowhere = socket.socket()
_nowhere.bind(("127.0.0.1", 0))
NOWHERE = f"http://127.0.0.1:{_nowhere.getsockname()[1]}"


def wandb_environment(home, server=None):
    """Variables that keep the client off the network and out of the home folder.

    Offline, or online against `server`. Remove any other `WANDB_*` variable first.
    """
    home.mkdir(parents=True, exist_ok=True)
    environment = {
        "HOME": str(home),
        "NETRC": str(home / ".netrc"),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "XDG_CONFIG_HOME": str(home / ".config"),
        "XDG_DATA_HOME": str(home / ".local/share"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "WANDB_MODE": "online" if server else "offline",
        "WANDB_BASE_URL": server.url if server else NOWHERE,
        "WANDB_ERROR_REPORTING": "false",
        # The system monitor knows a cloud's metadata address.
        "WANDB__DISABLE_STATS": "true",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": NOWHERE,
        "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1",  # the client counts in whole seconds
    }
    for kind in ("GRAPHQL", "FILE_STREAM", "FILE_TRANSFER"):
        environment[f"WANDB__{kind}_RETRY_WAIT_MIN_SECONDS"] = "1"
        environment[f"WANDB__{kind}_RETRY_WAIT_MAX_SECONDS"] = "1"
        environment[f"WANDB__{kind}_RETRY_MAX"] = "10000"
    return environment | ({"WANDB_API_KEY": API_KEY} if server else {})


def point_wandb_at(server, home, monkeypatch):
    """Set this process's environment for `server`, or for offline if that is None."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in wandb_environment(home, server).items():
        monkeypatch.setenv(name, value)


class WandbStandin(Standin):
    def __init__(self):
        super().__init__()
        self.runs = {}  # what arrived, by id
        self.uploads = {}  # the bytes of every file, by name
        self.bodies = []
        self._configs = {}
        self._artifacts = []

    @property
    def run(self):
        """The only run."""
        (run,) = self.runs.values()
        return run

    def _answer(self, method, path, headers, body):
        if headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.bodies.append(body)
        if method == "PUT":
            self.uploads[unquote(path.removeprefix("/upload/"))] = body
        elif path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            return 200, {"data": self._graphql(operation, request.get("variables") or {})}
        elif path.endswith("/file_stream"):
            self._stream(self.runs[path.split("/")[-2]], json.loads(body))
        return 200, {}

    def _stream(self, run, request):
        files = request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            start, rows = history["offset"], [json.loads(line) for line in history["content"]]
            run.rows[start : start + len(rows)] = rows
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.preempted |= bool(request.get("preempting"))
        if request.get("complete"):
            run.exit_code = request.get("exitcode", 0)

    def _upload_url(self, name):
        return f"{self.url}/upload/{quote(name)}"

    def _graphql(self, operation, variables):
        match operation:
            case "Viewer" | "GetDefaultEntity":
                return {"viewer": {"id": "u", "username": "me", "entity": "me"}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "Run":
                return {"project": {"run": {"name": variables["name"], "state": "running"}}}
            case "RunSampledHistory":
                keys = json.loads(variables["specs"][0])["keys"]
                rows = [r for r in self.runs[variables["name"]].rows if r.keys() >= set(keys)]
                samples = [{key: row[key] for key in keys} for row in rows]
                return {"project": {"run": {"sampledHistory": [samples]}}}
            case "UpsertBucket":
                return self._upsert(variables)
            case "RunResumeStatus":
                bucket = self._resume(variables["name"])
                return {"model": {"id": "p", "name": "p", "bucket": bucket}}
            case "CreateRunFiles":
                files = [{"name": f, "uploadUrl": self._upload_url(f)} for f in variables["files"]]
                return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
            case "CreateArtifact":
                self._artifacts.append(variables["input"])
                artifact = {"id": str(len(self._artifacts) - 1), "state": "PENDING"}
                return {"createArtifact": {"artifact": artifact | {"artifactSequence": {}}}}
            case "CreateArtifactManifest":
                file = {"id": "f", "uploadUrl": self._upload_url("manifest"), "uploadHeaders": []}
                return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}
            case "CreateArtifactFiles":
                edges = [self._artifact_file(file) for file in variables["input"]["artifactFiles"]]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "CommitArtifact":
                self._commit(variables["artifactID"])
                return {"commitArtifact": {"artifact": {"id": variables["artifactID"]}}}
        return {}

    def _upsert(self, variables):
        run_id = variables.get("name") or variables["id"]
        run = self.runs.setdefault(run_id, WandbRun(id=run_id))
        names = {"project": "project", "entity": "entity", "name": "displayName"}
        names |= {"group": "groupName", "tags": "tags", "notes": "notes"}
        for ours, theirs in names.items():
            setattr(run, ours, variables.get(theirs) or getattr(run, ours))
        if config := variables.get("config"):
            self._configs[run_id] = config
            run.config = {k: v["value"] for k, v in json.loads(config).items() if k != "_wandb"}
        project = {"id": "p", "name": run.project, "entity": {"id": "e", "name": "me"}}
        bucket = {"id": run_id, "name": run_id, "displayName": run.name, "project": project}
        return {"upsertBucket": {"inserted": True, "bucket": bucket}}

    def _resume(self, run_id):
        if (run := self.runs.get(run_id)) is None:
            return None
        run.exit_code, run.preempted = None, False
        return {
            "id": run_id,
            "name": run_id,
            "historyLineCount": len(run.rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsTail": "[]",
            "summaryMetrics": json.dumps(run.summary),
            "config": self._configs.get(run_id, "{}"),
            "wandbConfig": '{"t": 1}',
        }

    def _artifact_file(self, file):
        url = self._upload_url(f"artifact/{file['artifactID']}/{file['name']}")
        artifact = {"id": file["artifactID"]}
        return {"node": {"uploadUrl": url, "uploadHeaders": [], "artifact": artifact}}

    def _commit(self, number):
        artifact, prefix = self._artifacts[int(number)], f"artifact/{number}/"
        self.runs[artifact["runName"]].artifacts.append(
            {
                "name": artifact["artifactCollectionName"],
                "type": artifact["artifactTypeName"],
                "aliases": [alias["alias"] for alias in artifact.get("aliases") or ()],
                "metadata": json.loads(artifact.get("metadata") or "{}"),
                "files": {
                    name.removeprefix(prefix): data
                    for name, data in self.uploads.items()
                    if name.startswith(prefix)
                },
            }
        )
