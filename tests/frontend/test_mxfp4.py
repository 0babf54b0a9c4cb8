"""MXFP4 checkpoints as gpt-oss publishes them, against transformers' own reading of them."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file
from sessions import model_on
from transformers import AutoModelForCausalLM, GptOssConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import edgellm
from edgellm.frontend.quantized.original import dequantized_model
from tests.api.test_models import assert_accurate
from tests.frontend.test_quantized import SHAPE, TEXT, compile_on_cpu, edit, verify

pytestmark = pytest.mark.usefixtures("no_builds")
SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture
@torch.no_grad()
def meant(tmp_path):
    """Random codes and scales, in `tmp_path`. Returns the float model that transformers takes them for."""
    torch.manual_seed(0)
    sizes = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 12}
    config = GptOssConfig(**tiny.BASE, **sizes, architectures=["GptOssForCausalLM"], dtype="float32")
    model = tiny.roughen(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inner, rows = tensors[name].shape
        blocks = torch.randint(256, (experts, rows, inner // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
        blocks[0, 0, 0], scales[0, 0, 0], scales[1, 0, 0] = 0x88, 200, 107  # zeros of any scale, and a faint block
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": SETTINGS}))
    return model


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_experts_stay_packed_and_match_transformers(tmp_path, meant, where):
    model = model_on(where, tmp_path, **SHAPE)
    assert list(model.manifest.packed.values()) == ["mxfp4"] * 4
    assert not model.manifest.unused_tensors
    assert_accurate(model.start(), meant, [TEXT[0][:20]], 2)


def test_repacking_changes_no_weight(tmp_path, meant):
    read = dequantized_model(str(tmp_path), "float32", False).state_dict()
    torch.testing.assert_close(read, meant.state_dict(), rtol=0, atol=0)


def test_its_tables_can_be_rounded_and_check_tells_the_size(tmp_path, meant, cli_json):
    model = compile_on_cpu(tmp_path, quantize_embeddings=True, quantize_head=True, head_format="int8")
    assert sorted(model.manifest.rounded) == ["lm_head.weight", "model.embed_tokens.weight"]
    assert verify(model).passed
    (tmp_path / "model.safetensors").unlink()
    flags = ("--quantize-embeddings", "--quantize-head", "--head-format", "int8", "--target", "thor")
    stored = sum(value.type.nbytes() for value in model.module.inputs("weight").values())
    assert cli_json("check", tmp_path, *flags)["memory"]["weights"] == pytest.approx(stored, rel=0.05)


def test_damage_is_named(tmp_path, meant):
    edit(tmp_path, lambda tensors: tensors[f"{DOWN}_scales"][2, 5].fill_(255))  # NaN
    assert f"{DOWN} has scales or codes that are not finite" in verify(compile_on_cpu(tmp_path)).message
    edit(tmp_path, lambda tensors: tensors.pop(f"{DOWN}_scales"))
    with pytest.raises(edgellm.EdgeLLMError, match=f"lacks the tensor {DOWN}_scales"):
        compile_on_cpu(tmp_path)
