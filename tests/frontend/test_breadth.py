"""A sample of tests/support/breadth.py: one model for each kind of thing that a model can do."""

import pytest
import safetensors.torch
import torch
import transformers
from breadth import judge
from shrink import tiny_config

import edgellm

KINDS = {
    "gpt_oss": "attention sinks, and experts with biases",
    "deepseek_v3": "values of another size than the keys",
    "deepseek_v32": "sparse attention with an indexer",
    "llama4_text": "chunked attention, and RoPE in complex numbers",
    "lfm2": "convolution state",
    "zamba": "several selective scans in a layer, cut from one tensor",
    "gemma4_unified": "a mask with blocks for images",
    "bloom": "attention written out, with ALiBi",
    "gpt_neo": "a window in a table of the model's own",
    "trocr": "positions counted from the cache's length",
}


@pytest.mark.parametrize("model_type", KINDS)
def test_it_compiles_and_agrees_with_pytorch(model_type):
    result = judge(model_type, "emulator")
    assert result == ("correct", ""), KINDS[model_type]


@pytest.mark.skipif("ergo" not in transformers.CONFIG_MAPPING, reason="no model has such a RoPE yet")
def test_rope_in_float64_keeps_the_digits_of_a_large_angle(no_builds):
    config = tiny_config("ergo")
    config.update({"num_hidden_layers": 1, "layer_types": config.layer_types[:1], "max_position_embeddings": 50_000})
    model = transformers.AutoModelForCausalLM.from_config(config)
    compiled = edgellm.compile(model, "sm110", device="cpu", max_context=50_000)
    weights = safetensors.torch.load_file(compiled.bundle.path / "weights.safetensors")
    tables = [table[-1] for table in weights.values() if len(table) == 50_000]
    expected = model.model.rotary_emb(tables[0], torch.tensor([[49_999]]), config.layer_types[0])
    assert all(any(torch.equal(row, each[0, 0]) for row in tables) for each in expected)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["nemotron_h", "granitemoehybrid", "falcon_h1", "jamba", "mamba2"])
def test_a_mamba_model_agrees_with_pytorch_on_the_gpu(model_type):
    result = judge(model_type, "gpu")
    assert result.verdict == "correct", result.detail


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model_type",
    ["kimi_linear", "qwen4_text", "qwen4_moe_text", "deepseek_v4", "inkling2_text", "zaya", "ergo", "llama4_text"],
)
def test_a_model_with_other_state_agrees_with_pytorch_on_the_gpu(model_type):
    if model_type not in ("kimi_linear", "zaya", "llama4_text"):
        pytest.importorskip("transformers", "5.27")  # 5.17 lacks these types, or has an earlier form that is refused
    assert judge(model_type, "gpu") == ("correct", "")


@pytest.mark.parametrize(
    ("model_type", "cause"), [("recurrent_gemma", "outside the cache's own methods"), ("dbrx", "depends on data")]
)
def test_it_is_refused_with_a_reason(model_type, cause):
    result = judge(model_type)
    assert result.verdict == "refused"
    assert cause in result.detail
