"""Tiny stock models against eager PyTorch: on the reference, on the emulator, and on the GPU."""

import contextlib
import functools
import os
from dataclasses import replace
from unittest import mock

import pytest
import tiny
import torch
from emulator.device import TARGET
from sessions import decode, emulated, logits_of, session_on

import edgellm
from edgellm.base.targets import TARGETS
from edgellm.frontend.hf import skeleton
from edgellm.ir import DType, TensorType, Value
from edgellm.kernels.nvrtc import SOURCES, compile_kernel
from edgellm.kernels.sampling import sampling_kernels
from edgellm.ops.lookup import lookup_launch
from edgellm.passes.plan import Plan
from edgellm.tools.bench.timing import READ

# Past the window and several turns of its ring, across prefill chunks; and one prompt of a single token.
TEXTS, STEPWISE = [tiny.prompt(length, length) for length in (77, 7, 38)], 6
SHAPE = {"max_batch": 3, "max_context": 128, "prefill_chunk": 32}
WIDE = {"hidden_size": 288, "intermediate_size": 320, "head_dim": 80, "global_head_dim": 80}
WIDE_SHAPE = {"max_batch": 10, "max_context": 128, "prefill_chunk": 80}
EVERY_MODEL = pytest.mark.parametrize("name", tiny.CONFIGS)
KERNELS = pytest.mark.parametrize("kernels", ["auto", "none"])


@functools.cache
def original(name):
    return tiny.model(name)


@functools.cache
def compiled(name):
    """Real kernels and engines are built for a model of each kind of layer, and for all in a slow run."""
    built = name in ("qwen2", "gemma4-shared", "qwen3.5-moe") or os.environ.get("EDGELLM_TEST_SLOW")
    with contextlib.nullcontext() if built else mock.patch("edgellm.api.pipeline._build"):
        return edgellm.compile(original(name), "sm110", device="cpu", **SHAPE)


@functools.cache
def wide(name, quantize=None):
    """Wide enough that short prompts and batches run on our GEMM kernel."""
    with mock.patch("edgellm.api.pipeline._build"):
        return edgellm.compile(tiny.model(name, **WIDE), "sm110", device="cpu", quantize=quantize, **WIDE_SHAPE)


def rounded(model, dtype):
    """The model as `from_pretrained` would load it in that type."""
    copy = skeleton.from_config(model.config, getattr(torch, dtype))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        skeleton.assign(copy, name, torch.nn.Parameter(parameter.to(copy.get_parameter(name).dtype)))
    return copy


def assert_accurate(session, model, texts=TEXTS, stepwise=STEPWISE, dtype="float32"):
    results = logits_of(session, texts, stepwise)
    exact = [tiny.logits(model, text) for text in texts]
    theirs = exact if dtype == "float32" else [tiny.logits(rounded(model, dtype), text) for text in texts]
    for ours, expected, their in zip(results, exact, theirs, strict=True):
        for rows in (slice(None), slice(-stepwise, None)):
            limit = 1e-4 if dtype == "float32" else 2 * tiny.error(their[rows], expected[rows])
            assert tiny.error(ours[rows], expected[rows]) <= limit


def assert_greedy(generations, model, prompts):
    for generation, prompt in zip(generations, prompts, strict=True):
        logits = tiny.logits(model, prompt + generation)
        assert generation == logits[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in tiny.CONFIGS])
class TestWithoutGpu:
    def test_the_reference_matches_pytorch(self, name):
        assert_accurate(compiled(name).start(), original(name))
        assert_greedy([g.tokens for g in compiled(name).generate_batch(TEXTS, 5)], original(name), TEXTS)

    @KERNELS
    def test_the_runtime_matches_pytorch(self, name, kernels):
        session = emulated(compiled(name), kernels, replace(TARGET, multiprocessors=2)).start()
        assert_accurate(session, original(name), TEXTS[:2], 2)
        assert_greedy(decode(session, TEXTS[1:2], 3), original(name), TEXTS[1:2])


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["gemma4", "qwen3-moe"])
def test_short_prompts_and_large_batches_run_on_our_gemm_and_match_pytorch(name, where):
    """The first text takes a whole chunk in TensorRT, and then a short one. Nine rows are too many for the GEMV."""
    model, texts = tiny.model(name, **WIDE), [tiny.prompt(length, length) for length in (90, *range(3, 11))]
    session = (edgellm.compile(model, **WIDE_SHAPE) if where == "gpu" else emulated(wide(name))).start()
    for program in ("prefill_short", "decode_batch"):
        steps = [node for node in session.machine.programs[program].nodes if node.op == "engine"]
        assert len(steps) == 1  # the embedding's
    assert_accurate(session, model, texts, 1)


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_decay_by_channel_decodes_with_no_engine_as_accurately_as_pytorch_in_16_bits(no_builds, where):
    model = tiny.model("kimi", layer_types=["linear_attention"] * 2)
    session = session_on(where, model, dtype="bfloat16", max_context=64, prefill_chunk=32)
    assert sum(node.op == "engine" for node in session.machine.programs["decode"].nodes) == 1  # the embedding's
    assert_accurate(session, model, TEXTS[2:], 6, "bfloat16")


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_mamba_hybrid_decodes_with_no_engine_as_accurately_as_pytorch_in_16_bits(no_builds, where):
    session = session_on(where, original("nemotron-h"), dtype="bfloat16", max_context=64, prefill_chunk=32)
    assert sum(node.op == "engine" for node in session.machine.programs["decode"].nodes) == 1  # the embedding's
    assert_accurate(session, original("nemotron-h"), TEXTS[2:], 12, "bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_reference_is_as_accurate_as_pytorch_in_16_bits(dtype):
    model = edgellm.compile(original("qwen3"), "sm87", dtype=dtype, device="cpu", **SHAPE)
    assert_accurate(model.start(), original("qwen3"), dtype=dtype)


@pytest.mark.gpu
@KERNELS
@EVERY_MODEL
def test_the_gpu_matches_pytorch_alone_and_in_an_uneven_batch(name, kernels):
    model = edgellm.compile(original(name), kernels=kernels, **SHAPE)
    for texts in (TEXTS, TEXTS[:1]):
        assert_accurate(model.start(), original(name), texts)
        assert_greedy([g.tokens for g in model.generate_batch(texts, 20)], original(name), texts)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "kernels"),
    [
        ("qwen2", "float16", "auto"),
        ("gpt2", "bfloat16", "auto"),
        ("qwen3", "float16", "none"),
        ("gemma4", "bfloat16", "auto"),
        ("qwen3.5", "bfloat16", "auto"),
        ("qwen3.5", "float16", "none"),
    ],
)
def test_the_gpu_is_as_accurate_as_pytorch_in_16_bits(name, dtype, kernels):
    model = edgellm.compile(original(name), dtype=dtype, kernels=kernels, max_context=128)
    assert_accurate(model.start(), original(name), TEXTS[:1], 30, dtype)


@pytest.mark.gpu
@KERNELS
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_recurrent_state_holds_over_512_steps_and_agrees_with_chunked_prefill(name, kernels):
    model, text = edgellm.compile(original(name), kernels=kernels, max_context=640), tiny.prompt(520)
    assert_accurate(model.start(), original(name), [text], 512)
    assert tiny.error(model.logits(text), logits_of(model.start(), [text], 512)[0]) <= 1e-4


@pytest.mark.xdist_group("qwen3.5-moe")
@pytest.mark.parametrize("target", ["sm87", "sm90", "sm110", "sm120"])
def test_every_kind_of_kernel_compiles_for_each_target_within_its_shared_memory(no_builds, target):
    chosen, packed = (
        TARGETS[target],
        edgellm.compile(tiny.model("qwen3"), "thor", device="cpu", quantize="nvfp4", activations="float", lora_rank=8),
    )
    floats = Plan(compiled("qwen3.5-moe").module, chosen, "auto", 128).kernels(["lm_head.weight"])
    others = [*Plan(packed.module, chosen, "auto", 128).kernels([]), *sampling_kernels(256, True), READ]
    others += Plan(compiled("qwen3").module, chosen, "none", 128).kernels([])
    others += Plan(wide("qwen3-moe", "int4").module, chosen, "auto", 128).kernels([])
    others += Plan(compiled("mamba2").module, chosen, "auto", 128).kernels([])
    others += Plan(compiled("kimi").module, chosen, "auto", 128).kernels([])
    others += [lookup_launch(*(Value(TensorType(DType.I32, shape)) for shape in [(9, 8), (3,)])).kernel]
    kernels = {kernel.name: kernel for kernel in [*others, *floats]}
    assert kernels.keys() == {path.stem for path in SOURCES.glob("*.cu")}
    for kernel in kernels.values():
        assert kernel.shared <= chosen.shared_memory
        assert compile_kernel(kernel, chosen).startswith(b"\x7fELF")
