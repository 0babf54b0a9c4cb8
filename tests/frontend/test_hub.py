"""Models by hub id, from a small hub that the test serves itself."""

import hashlib
import json
import shutil
import socket
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import formats
import pytest
import tiny
from breadth import save_tiny
from huggingface_hub import constants, hf_hub_url, snapshot_download
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.options import Options
from edgellm.frontend.source import Source
from edgellm.tools.verify import verify_model
from tests.api.test_models import assert_accurate
from tests.frontend.test_adapters import UP, adapt, assert_merges, save
from tests.frontend.test_checkpoints import as_pickles, assert_same_tensors, compiled, edit_config, edit_weights

COMMIT, OLD = "a" * 40, "b" * 40
REVISIONS = {"main": COMMIT, COMMIT: COMMIT, "refs%2Fpr%2F1": OLD, OLD: OLD}


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `root/NAME` as the model `org/NAME`. One that is called "gated" shows only its list."""

    def do_GET(self):
        _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        folder, action = self.server.root / name, rest[0] if rest else "revision"
        commit = REVISIONS.get(rest[1] if rest else "main")
        folder = folder.with_suffix(".old") if commit == OLD else folder
        if not commit:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif not folder.exists():
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "revision":
            self.answer(200, json.dumps({"id": f"org/{name}", "sha": commit}).encode())
        elif action == "tree":
            files = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in folder.iterdir()]
            self.answer(200, json.dumps(files).encode())
        elif name == "gated":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif not (folder / rest[-1]).exists():
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            if "Range" not in self.headers:  # like some mirrors, it answers a range with the whole file
                self.server.fetched.add(rest[-1])
            data = (folder / rest[-1]).read_bytes()
            self.answer(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):  # a client that wants only the header hangs up
            self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    def point_at(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr("edgellm.frontend.checkpoint.files.snapshot_download", partial(fetch, endpoint=endpoint))
        monkeypatch.setattr("edgellm.frontend.checkpoint.remote.hf_hub_url", partial(hf_hub_url, endpoint=endpoint))

    def go_down():
        point_at(deaf.getsockname()[1])

    fetch = partial(snapshot_download, cache_dir=tmp_path / "hub cache", token=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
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


def test_a_revision_is_compiled_recorded_and_verified(hub, checkpoint, tmp_path, no_builds):
    tiny.model("gpt2", n_layer=1).save_pretrained(tmp_path / "tiny.old")
    model = compiled("org/tiny", revision="refs/pr/1")
    made = model.manifest
    assert (made.source, made.revision, made.architecture) == ("org/tiny", OLD, "GPT2LMHeadModel")
    assert verify_model(model, None, False, print).passed
    assert Source("org/tiny", Options()).origin == ("org/tiny", COMMIT)
    with pytest.raises(EdgeLLMError, match="org/tiny has no revision 'v9'"):
        compiled("org/tiny", revision="v9")
    with pytest.raises(EdgeLLMError, match="revision is for a model that is named by its hub id"):
        compiled(str(checkpoint), revision="main")


def test_the_text_model_of_a_multimodal_checkpoint(hub, tmp_path, no_builds):
    original = save_tiny("idefics3", tmp_path / "pictures", AutoModelForImageTextToText)
    model = edgellm.compile("org/pictures", "thor", device="cpu", max_context=32)
    assert_accurate(model.start(), original, [tiny.prompt(20)])


def test_an_adapter_whose_base_has_only_pickled_shards(hub, checkpoint, tmp_path):
    as_pickles(tmp_path / "tiny", shards=2)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    save(tmp_path / "lora", "org/tiny", adapt(model, UP))
    assert_merges("org/lora", model)


@pytest.fixture
def untraced(monkeypatch):
    monkeypatch.setattr("edgellm.api.pipeline.analyse", lambda *_: pytest.fail("it went on to trace"))


@pytest.mark.usefixtures("untraced")
def test_a_missing_tensor_is_refused_before_the_trace_and_the_download(hub, tmp_path):
    edit_weights(tmp_path / "tiny", lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(EdgeLLMError, match=r"org/tiny lacks the tensor model\.norm\.weight"):
        compiled("org/tiny")
    assert "model.safetensors" not in hub.fetched


@pytest.mark.usefixtures("untraced")
def test_so_is_a_misshapen_tensor_in_shards(hub, tmp_path):
    tiny.model("qwen3-moe").save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    edit_config(tmp_path / "shards", moe_intermediate_size=8)
    with pytest.raises(EdgeLLMError, match=r"experts\.gate_up_proj in org/shards has shape"):
        compiled("org/shards")
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


def test_pickles_are_checked_after_their_download_and_then_at_once(hub, tmp_path):
    edit_weights(tmp_path / "tiny", lambda tensors: tensors.pop("model.norm.weight"))
    as_pickles(tmp_path / "tiny", shards=2)
    Source("org/tiny", Options()).open_weights(fetch=False)
    assert not any(name.endswith(".bin") for name in hub.fetched)
    for fetch in (True, False):
        with pytest.raises(EdgeLLMError, match="org/tiny lacks the tensor"):
            Source("org/tiny", Options()).open_weights(fetch=fetch)


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "gptq-actorder", "ct-w4a16-asymmetric"])
def test_sound_low_bit_weights_pass_before_and_after_their_download(hub, tmp_path, name):
    formats.write(name, tiny.model("qwen3", num_hidden_layers=1), tmp_path / "low")
    source = Source("org/low", Options())
    assert not source.open_weights(fetch=False)
    assert "model.safetensors" not in hub.fetched
    assert source.open_weights(fetch=True)
    assert source.checkpoint.layers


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
