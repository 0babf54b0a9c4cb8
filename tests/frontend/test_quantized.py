"""Quantized checkpoints, and float ones that are rounded, against the float models that they mean."""

import json
import logging

import formats
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from sessions import logits_of, session_on

import edgellm
from edgellm.frontend.checkpoint.scheme import read_scheme
from edgellm.frontend.quantized.original import dequantized_model
from edgellm.frontend.quantized.rounding import packing_for, rounded
from edgellm.ir import DType
from edgellm.tools.verify import verify_model
from tests.api.test_models import assert_accurate

pytestmark = pytest.mark.usefixtures("no_builds")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 208, "num_hidden_layers": 1}
TEXT, SHAPE = [tiny.prompt(45, vocabulary=208)], {"max_context": 64, "prefill_chunk": 32}
WITH_EXPERTS = ["modelopt-nvfp4", "modelopt-awq", "block-fp8", "gptq-actorder"]


def write(name, folder, model="qwen3", **how):
    more = {"moe_intermediate_size": 128, "num_experts": 4} if "moe" in model else {}
    return formats.write(name, tiny.model(model, **SIZES, **more), folder, **how)


def compile_on_cpu(folder, **options):
    return edgellm.compile(folder, "thor", device="cpu", **SHAPE, **options)


def edit(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def verify(model):
    return verify_model(model, None, False, lambda _: None)


@pytest.mark.parametrize("where", ["reference", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "model"), [*((n, "qwen3") for n in formats.FORMATS), *((n, "qwen3-moe") for n in WITH_EXPERTS)]
)
def test_each_format_matches_the_float_model_that_it_means(tmp_path, caplog, where, name, model):
    meant = write(name, tmp_path, model)
    with caplog.at_level(logging.WARNING, "edgellm"):
        compiled = edgellm.compile(
            tmp_path, "auto" if where == "gpu" else "thor", **SHAPE, device="cuda" if where == "gpu" else "cpu"
        )
    assert not caplog.records
    assert_accurate(compiled.start(), meant, TEXT)
    assert len(compiled.manifest.packed) == (6 if "moe" in model else 7)
    assert all(
        key.endswith(("input_scale", "input_global_scale", "k_scale", "v_scale"))
        for key in compiled.manifest.unused_tensors
    )


@pytest.mark.parametrize(("name", "model"), [("modelopt-awq", "qwen3-moe"), ("gptq-actorder", "qwen3")])
def test_smoothed_and_reordered_inputs_on_the_emulator(tmp_path, name, model):
    meant = write(name, tmp_path, model)
    assert_accurate(session_on("emulated", tmp_path, **SHAPE), meant, [TEXT[0][:20]], 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-fp8", "block-fp8", "awq"])
def test_in_16_bits_the_gpu_is_as_accurate_as_pytorch(tmp_path, name, dtype):
    meant = write(name, tmp_path)
    assert_accurate(session_on("gpu", tmp_path, dtype=dtype, activations="float", **SHAPE), meant, TEXT, 20, dtype)


@pytest.mark.parametrize("name", formats.FORMATS)
def test_repacking_changes_no_weight(tmp_path, name):
    meant = write(name, tmp_path, head=True).state_dict()
    for key, tensor in dequantized_model(str(tmp_path), "float32", False).state_dict().items():
        torch.testing.assert_close(tensor, meant[key], rtol=3e-7, atol=0)


def test_siblings_are_joined_around_a_float_one_and_a_head_stays_packed(tmp_path):
    meant = write("modelopt-nvfp4", tmp_path, keep=["*k_proj"], head=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["ignore"] = []  # as published lists often miss a layer
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = compile_on_cpu(tmp_path)
    assert_accurate(model.start(), meant, TEXT)
    products = {n.module.rpartition(".")[2]: n[1].op for g in model.module.walk() for n in g.nodes if n.op == "linear"}
    assert (products["q_proj+v_proj"], products["k_proj"], products["lm_head"]) == ("dequantize", "", "dequantize")
    floats = [v for v in model.module.inputs("weight").values() if v.dtype.is_float and v.rank == 2 and v.dim(1) > 1]
    assert sorted(v.name.split(".")[-2] for v in floats if v.dim(1) >= 128) == ["embed_tokens", "k_proj"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "quark"}, "quark"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "AWQ gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt W4A8_AWQ"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "int-quantized",
                "config_groups": {"0": {"weights": {"type": "int", "num_bits": 2}}},
            },
            r"int-quantized \(int2\)",
        ),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, named):
    (tmp_path / "config.json").write_text(
        json.dumps(tiny.config("qwen3").to_dict() | {"quantization_config": settings})
    )
    with pytest.raises(edgellm.EdgeLLMError, match=named):
        compile_on_cpu(tmp_path)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale_2"), "lacks the tensor .*up_proj.weight_scale_2"),
        (lambda t: t.update({f"{UP}.weight_scale": t[f"{UP}.weight_scale"][:9]}), r"weight_scale is F8_E4M3 \[9, 8\]"),
        (lambda t: t.update({f"{UP}.weight": torch.zeros(256, 128, dtype=torch.int8)}), "I8 .* in .*up_proj.weight"),
    ],
)
def test_a_layer_whose_tensors_disagree_is_refused(tmp_path, change, message):
    write("modelopt-nvfp4", tmp_path)
    edit(tmp_path, change)
    with pytest.raises(edgellm.EdgeLLMError, match=message):
        compile_on_cpu(tmp_path)


def test_rounding_twice_is_refused(tmp_path):
    write("awq", tmp_path)
    with pytest.raises(edgellm.EdgeLLMError, match="quantized already"):
        compile_on_cpu(tmp_path, quantize="fp8")


@pytest.mark.parametrize(
    ("name", "model"),
    [("modelopt-mixed", "qwen3-moe"), *((n, "qwen3") for n in ("modelopt-mixed", "awq", "block-fp8"))],
)
def test_check_tells_the_size_from_the_config_alone(tmp_path, cli_json, name, model):
    write(name, tmp_path / "in", model)
    exported = cli_json("export", tmp_path / "in", "-o", tmp_path / "out", "--target", "orin")
    (tmp_path / "in" / "model.safetensors").unlink()
    assert cli_json("check", tmp_path / "in", "--target", "orin")["memory"]["weights"] == pytest.approx(
        exported["memory"]["weights"], rel=0.01
    )


@pytest.mark.parametrize("entry", ["experts", "experts.0.up_proj"])
def test_a_mixed_config_lists_experts_as_one_or_one_by_one(tmp_path, entry):
    layers = {f"model.language_model.layers.1.mlp.{entry}": {"quant_algo": "NVFP4"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    scheme = read_scheme(tmp_path)
    assert scheme.guess("model.layers.1.mlp.experts.gate_up_proj").format == "nvfp4"
    assert scheme.guess("model.layers.0.mlp.experts.gate_up_proj") is None
    assert scheme.guess("model.layers.1.mlp.shared_experts.up_proj.weight") is None


def test_gptqs_exclusions_count_before_there_are_weights(tmp_path):
    dynamic = {"-:.*attn.*": {}, r"-:.*\.1\.mlp\.experts\.\d+\..*": {}, "+:.*mlp.*": {"bits": 4}}
    settings = {"quant_method": "gptq", "bits": 4, "dynamic": dynamic}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    names = (
        "0.self_attn.q_proj.weight",
        "1.mlp.experts.gate_up_proj",
        "1.mlp.experts.down_proj",
        "0.mlp.experts.down_proj",
    )
    assert [bool(read_scheme(tmp_path).guess(f"model.layers.{name}")) for name in names] == [False, False, False, True]


@pytest.mark.parametrize(("format", "error"), [("int4", 0.105), ("int8", 0.008), ("fp8", 0.028), ("nvfp4", 0.1)])
def test_rounding_is_as_close_as_the_format_allows(format, error):
    weight = torch.randn(64, 200, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 1, 64)[:, None]
    weight[5] = 0
    wrong = (rounded(weight, packing_for(format, 256, DType.F16)) - weight).norm(dim=1)
    assert wrong[5] == 0
    assert (wrong / weight.norm(dim=1)).nanmean() < error


ROUNDED = [
    ("int4", "gpt2", True),
    ("nvfp4", "qwen3", True),
    ("fp8", "qwen3-moe", False),
    ("fp8", "jamba", False),
    ("int8", "qwen3", True),
    ("int4", "nemotron-h", False),
    ("int4", "kimi", False),
]


@pytest.mark.parametrize(("format", "name", "head"), ROUNDED)
def test_quantize_rounds_the_layers_and_the_head_if_asked(tmp_path, format, name, head):
    tiny.model(name).save_pretrained(tmp_path)
    model = compile_on_cpu(tmp_path, quantize=format.upper(), quantize_head=head)
    assert verify(model).passed
    assert any(node.op == "dequantize" for node in model.module.graphs["head"].nodes) == head
    assert not any(".gate." in name for name in model.manifest.packed)  # a router's choice is too easily flipped
    assert 0.01 < tiny.error(model.logits(TEXT[0]), tiny.logits(tiny.model(name), TEXT[0])) < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "none"])
@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "nvfp4"])
def test_a_rounded_model_verifies_on_the_gpu(tmp_path, format, kernels):
    tiny.model("qwen3", **SIZES).save_pretrained(tmp_path)
    options = {"quantize": format, "quantize_head": True, "kv_cache": "fp8" if format == "fp8" else None}
    assert verify(edgellm.compile(tmp_path, dtype="bfloat16", kernels=kernels, **options, max_context=128)).passed


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4"])
def test_random_low_bit_weights_are_the_same_on_each_device(tmp_path, where, format):
    tiny.config("qwen3", **SIZES).save_pretrained(tmp_path)
    options = {"quantize": format, "quantize_head": True, "head_format": format, "random_weights": True, **SHAPE}
    ours, expected = (
        logits_of(session_on(each, tmp_path, **options), [TEXT[0][:9]], 1)[0] for each in (where, "reference")
    )
    assert tiny.error(ours, expected) < 1e-4
    assert 0.5 < expected.std() < 2


def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path):
    write("modelopt-fp8", tmp_path)
    model, wide = compile_on_cpu(tmp_path, kv_cache="fp8"), compile_on_cpu(tmp_path)
    factors = model.bundle.weights(v for v in model.module.inputs("weight").values() if v.shape == (1,))
    stored = {key[-7]: x.item() for key, x in load_file(tmp_path / "model.safetensors").items() if key[-8] == "."}
    assert {name[-1]: x.item() for name, x in factors.items()} == stored
    assert not any(key[-8] == "." for key in model.manifest.unused_tensors)
    caches = [[v.type.nbytes() for v in m.module.inputs("cache").values()] for m in (model, wide)]
    assert 4 * sum(caches[0]) == sum(caches[1])
    verdict = verify(model)
    assert verdict.passed
    assert verdict.comparisons[-1].error == pytest.approx(verdict.comparisons[-1].limit / 2, rel=0.02)


@pytest.mark.parametrize(("factor", "fault"), [(float("nan"), "not finite"), (1e9, "absurd"), (0, "absurd")])
def test_verify_names_a_bad_scale(tmp_path, factor, fault):
    write("modelopt-nvfp4", tmp_path)
    edit(tmp_path, lambda tensors: tensors[f"{UP}.weight_scale_2"].mul_(factor))
    verdict = verify(compile_on_cpu(tmp_path))
    assert not verdict.passed
    assert all(part in verdict.message for part in ("checkpoint looks corrupt", UP, fault))


def test_verify_tells_a_bad_compile_from_a_bad_checkpoint(tmp_path):
    write("ct-nvfp4", tmp_path)
    model = compile_on_cpu(tmp_path)
    assert verify(model).passed
    machine, factors = (
        model.start().machine,
        model.module.inputs("weight")["model.layers.0.mlp.down_proj.weight:factors"],
    )
    stored = machine.device.download(machine.inputs[factors.name], factors.type.concrete(), factors.dtype.numpy)
    machine.inputs[factors.name] = machine.device.adopt(1.5 * stored)
    verdict = verify(model)
    assert (verdict.checkpoint_fault, verdict.first_difference) == ("", "model.layers.0")
