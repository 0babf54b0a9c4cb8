"""GPTQ: its arithmetic against the paper's, the text that it is given, and each kind of model."""

import itertools
import logging

import pytest
import tiny
import tiny_encoder_decoder
import torch
from sessions import decode

import edgellm
from edgellm.base.options import Options
from edgellm.frontend.calibration import gptq, samples, walk
from edgellm.frontend.calibration.float_model import FloatModel
from edgellm.frontend.quantized.rounding import Grid, nearest_code, packing_for, rounded, value_of
from edgellm.frontend.source import Source
from edgellm.ir import DType
from edgellm.ops.dequantize import dense
from edgellm.tools.verify.cost import TEXT as WORDS
from tests.frontend.test_quantized import SHAPE, TEXT, compile_on_cpu, verify

pytestmark = pytest.mark.usefixtures("no_builds")
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
RINGS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


def as_in_the_paper(weight, hessian, steps, zeros, format):
    """Algorithm 1 of Frantar et al., for columns that are in the order of rounding."""
    weight, factor = weight.double(), torch.linalg.cholesky(hessian.double().inverse(), upper=True)
    for k in range(weight.shape[1]):
        near = (
            value_of(nearest_code(weight[:, k] / steps[:, k], zeros[:, k], format), zeros[:, k], format) * steps[:, k]
        )
        weight[:, k:] -= ((weight[:, k] - near) / factor[k, k])[:, None] * factor[k, k:]
    return weight.float()


@pytest.mark.parametrize("format", ["int4", "nvfp4", "int8", "fp8"])
def test_each_matrix_is_rounded_as_the_paper_says(format):
    torch.manual_seed(0)
    weights, packing = torch.randn(2, 24, 200), packing_for(format, 200, DType.F16)
    inputs = torch.randn(2, 4000, 20) @ torch.randn(2, 20, 200) + torch.randn(2, 4000, 200) * torch.rand(200)
    inputs[..., 7], weights[:, 3] = 0, 0
    hessians = inputs.mT @ inputs
    curvature = gptq.Curvature.of(hessians, torch.tensor([4000, 4000]))
    results = dense(list(gptq.compensated(weights, curvature, packing).values()), packing, 200)
    for weight, hessian, x, result, importance in zip(
        weights, hessians, inputs, results, curvature.importance, strict=True
    ):
        order = importance.argsort(descending=True)
        hessian.diagonal().copy_(importance * (1 + gptq.DAMPING + gptq.SCARCITY * 200 / 4000))
        grid = (each[:, order] for each in Grid.searched(weight, packing, importance).by_column(200))
        expected = as_in_the_paper(weight[:, order], hessian[order][:, order], *grid, format)
        assert (result[:, order] - expected).abs().lt(1e-4).all(1).float().mean() > 0.9  # a tie changes a row's rest
        assert (x @ (result - weight).T).norm() < 0.5 * (x @ (rounded(weight, packing) - weight).T).norm()


def test_an_expert_that_no_token_chose_is_rounded_to_the_nearest():
    weights, packing = torch.randn(1, 8, 64), packing_for("int8", 64, DType.F16)
    parts = gptq.compensated(weights, gptq.Curvature.of(torch.zeros(1, 64, 64), torch.zeros(1)), packing)
    torch.testing.assert_close(dense(list(parts.values()), packing, 64), rounded(weights, packing))


def test_the_text_is_drawn_from_the_model_itself():
    made = tiny.model("qwen3.5", vocab_size=256, **HYBRID)
    made.lm_head.weight.data *= 4
    texts = samples.sampled(FloatModel(Source(made, Options(max_context=32))), tiny.tokenizer(), 32, lambda _: None)
    assert [tiny.tokenizer().decode(text).startswith("<user>") for text in texts] == [False, True] * 16
    with torch.no_grad():
        predicted = made(texts.long(), use_cache=False).logits[:, 6:-1].log_softmax(-1)
    surprise, entropy = (
        -predicted.gather(2, texts[:, 7:, None].long()).mean(),
        -(predicted.exp() * predicted).sum(-1).mean(),
    )
    assert surprise.item() == pytest.approx(entropy.item(), abs=0.2)
    assert entropy < 3  # and a text from a wrong state would surprise by over 10


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("qwen3.5-moe", HYBRID, {"quantize": "int4", "quantize_head": True, "head_format": "int4", "max_batch": 2}),
        ("gpt2", {"n_layer": 1}, {"quantize": "nvfp4", "quantize_embeddings": True, "draft": "ngram"}),
    ],
)
def test_it_is_closer_than_the_nearest_and_is_the_same_program(tmp_path, monkeypatch, name, changes, options):
    monkeypatch.setattr(walk, "ELEMENTS", 2**13)  # so that the head and the experts come in blocks
    (made := tiny.model(name, **changes)).save_pretrained(tmp_path)
    nearest, model = compile_on_cpu(tmp_path, **options), compile_on_cpu(tmp_path, calibration="self", **options)
    assert model.manifest.digests["ir.json"] == nearest.manifest.digests["ir.json"]
    assert model.manifest.calibrated.keys() == model.manifest.rounded.keys() - set(model.manifest.tables)
    assert not [path for path in model.bundle.path.iterdir() if path.name.startswith("tmp")]
    texts = [tiny.prompt(64, seed) for seed in range(4)]
    errors = [sum(tiny.error(each.logits(ids), tiny.logits(made, ids)) for ids in texts) for each in (model, nearest)]
    assert errors[0] < 0.95 * errors[1]
    assert verify(model).passed
    assert len(decode(model.start(), TEXT, 4)[0]) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-shared", "nemotron-h", "kimi"])
def test_calibrating_on_the_gpu(tmp_path, name):
    (made := tiny.model(name)).save_pretrained(tmp_path)
    models = [edgellm.compile(tmp_path, quantize="int4", calibration=how, **SHAPE) for how in ("self", None)]
    texts = [tiny.prompt(64, seed) for seed in range(4)]
    errors = [sum(tiny.error(each.logits(ids), tiny.logits(made, ids)) for ids in texts) for each in models]
    assert errors[0] < errors[1]
    assert verify(models[0]).passed


def test_no_tensor_is_left_on_the_default_device(tmp_path):
    """As on a GPU, where the default is the host: here the work is on the host, and the default is "meta"."""
    model = FloatModel(Source(tiny.model("qwen3-moe", num_hidden_layers=1), Options(max_context=8)))
    gemms = [node for node in model.body.nodes if node.op in ("linear", "expert_linear")]
    formats = zip(gemms, itertools.cycle(["nvfp4", "int4"]))
    packings = {node[1].name: packing_for(format, node[1].dim(-1), DType.F32) for node, format in formats}
    with torch.device("meta"):
        made = walk.Walk(model, samples.sampled(model, None, 4, print), packings, tmp_path, print)
        assert made.through(model.body, gemms, {}, keep=True)[0].isfinite().all()
    assert made.files.keys() == packings.keys()


def test_a_file_as_it_is_saved_calibrates_as_its_text_does(tmp_path, caplog):
    tiny.model("gemma4", vocab_size=256, **RINGS).half().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "self").write_text(words := WORDS[:600] + "\n", "utf-8-sig", newline="\r\n")
    with caplog.at_level(logging.WARNING, "edgellm"):
        models = [compile_on_cpu(tmp_path, quantize="int4", calibration=c) for c in (tmp_path / "self", [words[:-1]])]
    assert "gives 576 tokens, and this model could use 1024" in caplog.text
    assert len({(model.bundle.path / "weights.safetensors").read_bytes() for model in models}) == 1
    assert models[0].manifest.calibration == "text"


def test_only_excerpts_of_a_long_text_are_tokenized_and_they_span_it():
    tokenizer, given = tiny.tokenizer(), []

    class Counting:
        bos_token_id, encode = None, tokenizer.encode

        def __call__(self, pieces, **how):
            given.extend(pieces)
            return tokenizer(pieces, **how)

    rows = samples.excerpts([letter * 10**6 for letter in "abcd"], Counting(), 4, 64)
    assert [tokenizer.decode(row[-1:]) for row in rows] == list("abcd")
    assert sum(map(len, given)) < 3000


def test_what_cannot_be_calibrated_is_refused_by_name(tmp_path):
    (made := tiny.model("qwen3", vocab_size=256, num_hidden_layers=1)).save_pretrained(tmp_path)

    def refused(message, source=tmp_path, calibration="self"):
        with pytest.raises(edgellm.EdgeLLMError, match=message):
            compile_on_cpu(source, quantize="int4", calibration=calibration)

    refused("no tokenizer for the calibration text", calibration=[WORDS])
    tiny.tokenizer().save_pretrained(tmp_path)
    refused("has 5 tokens, and needs at least 64", calibration=["Hello"])
    refused("Cannot read Self: No such file", calibration="Self")
    refused("has an encoder", tiny_encoder_decoder.original("t5"))
    made.model.layers[0].input_layernorm.weight.data[0] = torch.inf
    refused("the logits were not finite", made)
