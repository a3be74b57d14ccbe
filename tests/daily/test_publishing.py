"""The model card, and pushing with the real client to a mock of the hub on loopback."""

import base64
import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata

import pytest
from huggingface_hub import ModelCard, constants

from mpt import UsageError
from mpt.checkpoint.manifest import Manifest, write_manifest
from mpt.reporting.logs import append_row
from tests.daily.commands import contents, mpt
from tests.tiny import read_rows


class MockHub(BaseHTTPRequestHandler):
    """Serves the one repository team/model, whose state is on the server object."""

    def do_GET(self):
        hub = self.server
        if self.path == "/api/whoami-v2":
            self.reply({"name": "me"}, 200 if self.headers["Authorization"] == "Bearer hf_mock" else 401)
        elif hub.private is None:
            self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        else:
            files = [{"rfilename": name} for name in hub.files]
            self.reply({"id": "team/model", "private": hub.private, "siblings": files})

    def do_PUT(self):
        data = self.body()
        self.server.blobs[hashlib.sha256(data).hexdigest()] = data
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.path == "/api/repos/create":
            exists = hub.private is not None
            hub.private = hub.private if exists else json.loads(body)["visibility"] == "private"
            self.reply({"url": f"{hub.url}/team/model"}, 409 if exists else 200)
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            self.reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})
        elif self.path.endswith("/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{hub.url}/blob"}}}
            self.reply({"objects": [each | actions for each in json.loads(body)["objects"]]})
        elif "/commit/" in self.path:
            for entry in map(json.loads, body.splitlines()):
                self.commit(entry["key"], entry["value"])
            self.reply({"commitUrl": f"{hub.url}/team/model/commit/1", "commitOid": "1"})
        else:
            self.reply({}, 200 if self.path == "/api/validate-yaml" else 404)

    def commit(self, kind, value):
        files = self.server.files
        if kind == "file":
            files[value["path"]] = base64.b64decode(value["content"])
        elif kind == "lfsFile":
            files[value["path"]] = self.server.blobs[value["oid"]]
        elif kind == "deletedFile":
            del files[value["path"]]

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def reply(self, fields, status=200, headers=None):
        data = json.dumps(fields).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """No test here can reach another hub, or read the user's token."""
    server = HTTPServer(("127.0.0.1", 0), MockHub)
    server.url, server.private, server.files, server.blobs = f"http://127.0.0.1:{server.server_port}", None, {}, {}
    connect = socket.create_connection

    def connect_to_mock(address, *arguments, **options):
        assert tuple(address) == server.server_address
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect_to_mock)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    # That uploader opens its connections outside Python.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "hf_mock")
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def test_the_version():
    assert mpt("--version") == f"mpt {metadata.version('mpt-toolkit')}\n"


def test_a_card_has_the_results_and_nothing_private(run, tmp_path, monkeypatch):
    card = ModelCard((run / "hf/README.md").read_text())
    assert card.data.base_model is None
    assert f"| `eval/reward` | {read_rows(run / 'eval.jsonl')[-1]['eval/reward']:.4g} |" in card.text
    assert "| Job | GRPO |" in card.text

    snapshot = tmp_path / "cache/models--team--base/snapshots/1"
    shutil.copytree(run / "hf", snapshot)
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs/main").write_text("1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    manifest = Manifest(shutil.copytree(run / "checkpoints/checkpoint_2", tmp_path / "checkpoints/checkpoint_2"))
    names = (
        "eval/math/reward/correct",
        "eval/source/hidden/reward",
        "eval/math/source//hidden/share",
        "eval/metric/hidden",
    )
    append_row(tmp_path / "metrics.jsonl", {"step": 2, **dict.fromkeys(names, 1)})
    sources = {"hidden": "hidden/rows.jsonl", "public": ["team/rows:main:train", "hidden/*.csv"]}
    manifest.state["settings"] |= {"model.path": "team/base", "data.train": sources, "algorithm.loss": "hidden.py:loss"}
    write_manifest(manifest.folder, manifest.step, manifest.state, manifest.files)
    mpt("export", f"source={manifest.folder}", f"output={tmp_path / 'out'}")
    card = ModelCard((tmp_path / "out/README.md").read_text())
    assert (card.data.base_model, card.data.datasets) == ("team/base", ["team/rows"])
    assert "hidden" not in card.content
    assert names[0] in card.text


def test_a_push_is_private_and_holds_only_the_export(run, lora_run, hub, tmp_path):
    output = tmp_path / "out"
    mpt("export", f"source={lora_run}", f"output={output}", "hub.repo=team/model")
    assert hub.private is True
    assert {"README.md", "adapter/adapter_model.safetensors"} <= hub.files.keys()
    assert not [name for name, data in hub.files.items() if str(tmp_path.parent).encode() in data]

    hub.files |= {"LICENSE": b"theirs", "model-00001-of-00002.safetensors": b"stale"}
    (output / "README.md").write_text("Mine")
    (output / "notes.txt").write_text("Not for the hub")
    mpt("export", f"source={run}", f"output={output}", "hub.repo=team/model")
    own = {
        str(name): data for name, data in contents(output).items() if name.name not in ("notes.txt", ".mpt_files.json")
    }
    assert hub.files == own | {"LICENSE": b"theirs"}
    assert hub.files["README.md"] == b"Mine"


def test_a_public_repository_or_a_bad_token_is_refused_before_the_export(run, hub, tmp_path, monkeypatch):
    words = "export", f"source={run}", f"output={tmp_path / 'out'}", "hub.repo=team/model"
    hub.private = False
    with pytest.raises(UsageError, match="exists and is public"):
        mpt(*words)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="hf auth login"):
        patch.setenv("HF_TOKEN", "hf_wrong")
        mpt(*words, "hub.private=false")
    assert not (tmp_path / "out").exists()
    mpt(*words, "hub.private=false")
    assert "model.safetensors" in hub.files
