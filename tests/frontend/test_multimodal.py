"""The text model of a checkpoint that also has towers. tests/support/breadth.py tries every type."""

import json

import formats
import pytest
import tiny
import torch
from breadth import save_tiny
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import edgellm
from edgellm.tools.verify import verify_model
from tests.api.test_models import assert_accurate

pytestmark = pytest.mark.usefixtures("no_builds")
TEXT = [tiny.prompt(20)]


def compile_on_cpu(model, **options):
    return edgellm.compile(model, "thor", device="cpu", max_context=64, prefill_chunk=16, **options)


@pytest.fixture
def llava(tmp_path):
    return save_tiny("llava", tmp_path, AutoModelForImageTextToText)


def test_it_is_right_has_no_tower_and_verifies(llava, tmp_path):
    model = compile_on_cpu(tmp_path)
    assert_accurate(model.start(), llava, TEXT)
    towers = {key for key in load_file(tmp_path / "model.safetensors") if "language_model" not in key}
    assert set(model.manifest.unused_tensors) == towers - {"lm_head.weight"} != set()
    assert verify_model(model, None, False, lambda _: None).passed


def test_a_loaded_one_compiles_in_another_type(llava):
    assert_accurate(compile_on_cpu(llava, dtype="bfloat16").start(), llava, TEXT, dtype="bfloat16")


def test_it_can_be_rounded(llava, tmp_path):
    model = compile_on_cpu(tmp_path, quantize="fp8", activations="float")
    assert len(model.manifest.packed) == 14
    assert verify_model(model, None, False, lambda _: None).passed


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "block-fp8"])
def test_a_quantized_one_under_its_published_names(llava, tmp_path, name):
    meant = formats.write(name, llava, tmp_path)
    published = {}
    for key, tensor in load_file(tmp_path / "model.safetensors").items():
        key = key.replace("model.language_model.", "language_model.model.").replace("lm_head", "language_model.lm_head")
        published[key.removeprefix("model.")] = tensor.clone()
    save_file(published, tmp_path / "model.safetensors")
    model = compile_on_cpu(tmp_path, activations="float")
    assert len(model.manifest.packed) == 14
    assert_accurate(model.start(), meant, TEXT)


def test_the_processors_chat_template_is_used(llava, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    template = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    model = compile_on_cpu(tmp_path)
    ids = torch.tensor([tiny.tokenizer().encode("[hi]")])
    expected = llava.generate(input_ids=ids, max_new_tokens=4, do_sample=False)[0, 4:].tolist()
    assert model.generate([{"role": "user", "content": "hi"}], 4).tokens == expected
