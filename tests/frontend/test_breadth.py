"""A sample of tests/support/breadth.py: one model for each kind of thing that a model can do."""

import pytest
from breadth import judge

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
    assert result.verdict == "correct", (KINDS[model_type], result.detail)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["nemotron_h", "granitemoehybrid", "falcon_h1", "jamba", "mamba2"])
def test_a_mamba_model_agrees_with_pytorch_on_the_gpu(model_type):
    result = judge(model_type, "gpu")
    assert result.verdict == "correct", result.detail


@pytest.mark.parametrize(
    ("model_type", "cause"), [("kimi_linear", "recurrent layer other than"), ("dbrx", "depends on data")]
)
def test_it_is_refused_with_a_reason(model_type, cause):
    result = judge(model_type)
    assert result.verdict == "refused"
    assert cause in result.detail
