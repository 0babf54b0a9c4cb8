"""Models by hub id, from a small hub that the test serves itself."""

import hashlib
import json
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, snapshot_download
from test_adapters import UP, adapt, assert_merges, save
from test_checkpoints import as_pickles, assert_same_tensors, compiled
from transformers import AutoModelForCausalLM

from edgellm import EdgeLLMError

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `root/NAME` as the model `org/NAME`. One that is called "gated" shows only its list."""

    def do_GET(self):
        _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        folder, action = self.server.root / name, rest[0] if rest else "revision"
        if not folder.exists():
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "revision":
            self.answer(200, json.dumps({"id": f"org/{name}", "sha": COMMIT}).encode())
        elif action == "tree":
            files = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in folder.iterdir()]
            self.answer(200, json.dumps(files).encode())
        elif name == "gated":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched.add(rest[-1])
            data = (folder / rest[-1]).read_bytes()
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    def point_at(port):
        monkeypatch.setattr(
            "edgellm.frontend.files.snapshot_download", partial(fetch, endpoint=f"http://127.0.0.1:{port}")
        )

    def go_down():
        point_at(deaf.getsockname()[1])

    fetch = partial(snapshot_download, cache_dir=tmp_path / "hub cache", token=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and never listening
        server.root, server.fetched = tmp_path, set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        point_at(server.server_port)
        shutil.copytree(checkpoint, tmp_path / "tiny")
        yield SimpleNamespace(fetched=server.fetched, go_down=go_down)
        server.shutdown()


def test_only_one_form_of_the_weights_is_fetched_and_the_cache_serves_offline(hub, checkpoint, tmp_path):
    for spare in ("pytorch_model.bin", "model.fp16.safetensors", "training_args.bin"):
        (tmp_path / "tiny" / spare).write_text("not wanted")
    original = AutoModelForCausalLM.from_pretrained(checkpoint)
    assert_same_tensors("org/tiny", original)
    assert hub.fetched == {path.name for path in checkpoint.iterdir()}
    hub.go_down()
    assert_same_tensors("org/tiny", original)


def test_an_adapter_whose_base_has_only_pickled_shards(hub, checkpoint, tmp_path):
    as_pickles(tmp_path / "tiny", shards=2)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    save(tmp_path / "lora", "org/tiny", adapt(model, UP))
    assert_merges("org/lora", model)


def test_a_gated_an_unknown_and_an_unreachable_model(hub, tmp_path):
    (tmp_path / "tiny").rename(tmp_path / "gated")
    with pytest.raises(EdgeLLMError, match=r"org/gated is gated\. Ask for access .* `hf auth login`"):
        compiled("org/gated")
    with pytest.raises(EdgeLLMError, match="'org/typo' is neither a folder nor a model"):
        compiled("org/typo")
    hub.go_down()
    with pytest.raises(
        EdgeLLMError, match=r"'org/tiny' .* could not be fetched .*refused.* Check the name and the net"
    ):
        compiled("org/tiny")
