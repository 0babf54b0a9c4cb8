"""A release of transformers that breaks a contract is named, and a bundle runs alike under any release."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
import transformers
from tokenizers import Tokenizer, normalizers
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

import edgellm
from edgellm.api.model import Model
from edgellm.bundle import Bundle
from edgellm.errors import CompilerError, UnsupportedError
from edgellm.frontend.hf import compat

pytestmark = pytest.mark.usefixtures("no_builds")
TESTED = r"newest tested release of transformers is {}\.{}".format(*compat.NEWEST_TESTED["transformers"])
CHAT = [{"role": "user", "content": "Où est 12?"}]


def compile_on_cpu(model):
    return edgellm.compile(model, "sm120", device="cpu", max_context=64)


@pytest.fixture
def later_release(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.999.0")


def assert_the_release_is_blamed(model, what):
    with pytest.raises(CompilerError, match=f"^transformers .* has changed .*{what}.*{TESTED}") as raised:
        compile_on_cpu(model)
    assert "Unsupported" not in str(raised.value)
    assert "Qwen3ForCausalLM" not in str(raised.value)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("masking_utils", "maybe_pad_block_sequence_ids"),
        ("integrations.moe", "ExpertsInterface"),
        ("core_model_loading", "rename_source_key"),
        ("conversion_mapping", "get_model_conversion_mapping"),
    ],
)
def test_a_name_that_has_gone_is_the_releases_fault(monkeypatch, checkpoint, module, name):
    monkeypatch.delattr(compat.internal(module), name)
    assert_the_release_is_blamed(checkpoint, name)


def test_a_module_that_has_gone_is_the_releases_fault(monkeypatch, checkpoint):
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    assert_the_release_is_blamed(checkpoint, "no module conversion_mapping")


def test_a_later_release_that_renames_the_cache_is_at_fault(monkeypatch, later_release, checkpoint):
    for kind in (transformers.Qwen3ForCausalLM, modeling_qwen3_5_moe.Qwen3_5MoeForCausalLM):
        monkeypatch.setattr(kind, "forward", lambda self, input_ids, memory=None: None)
    assert_the_release_is_blamed(checkpoint, "own test model fails")


def test_a_later_release_that_changes_a_signature_is_at_fault(monkeypatch, later_release, checkpoint):
    monkeypatch.setattr(compat.internal("conversion_mapping"), "get_model_conversion_mapping", lambda: [])
    assert_the_release_is_blamed(checkpoint, "lambda.*argument")


def test_under_a_later_release_that_works_a_refusal_stands_and_names_the_tested_one(later_release):
    model = tiny.model("qwen3", num_hidden_layers=1)
    model.model.norm.forward = lambda x: x if x.sum() > 0 else -x
    with pytest.raises(UnsupportedError, match=f"depends on data.*{TESTED}") as raised:
        compile_on_cpu(model)
    assert str(raised.value).count("newest tested") == 1


@pytest.mark.parametrize("class_name", ["Qwen2Tokenizer", "TokenizerOfALaterRelease"])
def test_a_bundles_tokenizer_works_as_it_was_saved(checkpoint, tmp_path, class_name):
    """Whether this release builds that class in another way than the one that saved it, or does not know it."""
    made = tiny.tokenizer()
    made.backend_tokenizer.normalizer = normalizers.Lowercase()
    made.save_pretrained(folder := shutil.copytree(checkpoint, tmp_path / "checkpoint"))
    compile_on_cpu(folder).save(tmp_path / "bundle")
    bundle = Bundle(tmp_path / "bundle")
    name = next(name for name in bundle.tokenizer_files if name.endswith("tokenizer_config.json"))
    settings = json.loads(bundle.tokenizer_files[name]) | {"tokenizer_class": class_name}
    bundle.tokenizer_files[name] = json.dumps(settings).encode()
    tokenizer = Model(bundle, "cpu").tokenizer
    assert (type(tokenizer).__name__ == class_name) == (class_name == "Qwen2Tokenizer")
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("où est 12?").ids
    assert tokenizer.encode("OÙ est 12?") == expected


OTHER_RELEASE = """
import json, sys, unittest.mock, transformers, edgellm
checkpoint, ours, theirs, chat = sys.argv[1:]
with unittest.mock.patch("edgellm.api.pipeline._build"):
    edgellm.compile(checkpoint, "sm120", device="cpu", max_context=64).save(theirs)
answers = [edgellm.load(each, "cpu").generate(json.loads(chat), 8).text for each in (ours, theirs)]
print(json.dumps([transformers.__version__, *answers]))
"""


def test_each_of_two_releases_runs_the_others_bundle(checkpoint, tmp_path):
    """.ci/run puts the oldest release on PYTHONPATH, ahead of the newest."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if not transformers.__file__.startswith(tuple(os.path.join(path, "transformers") for path in paths)):
        pytest.skip("no second release of transformers on PYTHONPATH")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    compile_on_cpu(checkpoint).save(ours)
    command = [sys.executable, "-c", OTHER_RELEASE, checkpoint, ours, theirs, json.dumps(CHAT)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    version, *answers = json.loads(done.stdout)
    assert version != transformers.__version__
    assert answers == [edgellm.load(each, "cpu").generate(CHAT, 8).text for each in (ours, theirs)]
    assert answers[0] == answers[1] != ""
