"""lora_shrink.cu, and the update that gemv.cu and gemm.cu add, against the reference."""

import pytest
from harness import BATCH, BF16, F16, F32, I32, TOKENS, Case, check, plan

from edgellm.base.targets import TARGETS
from edgellm.ir.packing import Packing
from edgellm.kernels.nvrtc import compile_kernel

INT4 = Packing("int4", 32, BF16)


def adapted(c, x, widths, rank=8, entries=(2, 0, 1), packing=None, bias=False):
    shape, dtype = (sum(widths), x.dim(2)), x.dtype
    weight = c.packed(packing, dtype, *shape) if packing else c.weight(dtype, *shape)
    y = c.op("linear", x, weight, c.weight(dtype, shape[0]) if bias else None)
    adapter = c.input(I32, x.shape[0], values=entries)
    shrunk = c.op("lora_shrink", x, c.weight(dtype, 2, len(widths) * rank, shape[1]), adapter)
    return c.op("lora_expand", y, shrunk, c.weight(dtype, 2, shape[0], rank), adapter, widths=widths)


def gated(c, x, **how):
    y = adapted(c, c.op("rms_norm", x, c.weight(F32, x.dim(2)), None, eps=1e-5, dtype=x.dtype), (150, 150), **how)
    return c.mul(c.op("silu", c.slice(y, 2, 0, 150)), c.slice(y, 2, 150, 150))


@pytest.mark.parametrize(
    ("rows", "kernels", "expect"),
    [
        (5, "auto", ["lora_shrink", "gemv"]),
        (19, "auto", ["norm", "lora_shrink", "gemm"]),
        (5, "none", ["engine"]),
    ],
    ids=["gemv", "gemm", "plain"],
)
def test_each_row_is_updated_between_the_norm_and_the_gate(device, rows, kernels, expect):
    c = Case(batch=rows)
    out = gated(c, c.input(BF16, BATCH, 1, 288, scale=30), packing=INT4)
    check(device, c, out, at=[{"batch": 2}, {"batch": rows}], kernels=kernels, expect=expect)


def test_sequences_of_several_tokens_with_a_layer_norm_a_bias_and_uneven_projections(device):
    c = Case()
    x = c.input(F32, 3, 2, 136, values=lambda rng, shape: rng.standard_normal(shape) + 3)
    x = c.op("layer_norm", x, c.weight(F32, 136), c.weight(F32, 136), eps=1e-5, dtype=F32)
    check(device, c, adapted(c, x, (21, 3, 1, 10), bias=True), expect=["lora_shrink", "gemv"])


def test_a_row_too_long_for_registers_or_staging_with_a_larger_rank_and_a_residual(device):
    c = Case()
    out = c.add(c.input(F32, 2, 1, 12), adapted(c, c.input(F32, 2, 1, 7000), (12,), rank=24, entries=(0, 2)))
    check(device, c, out, expect=["lora_shrink", "gemv"])


def test_a_prompt_of_several_tiles(device):
    c = Case(tokens=140)
    out = adapted(c, c.input(F16, 1, TOKENS, 544), (24, 9), entries=2, packing=Packing("int4", 32, F16))
    check(device, c, out, at=[{"tokens": 3}, {"tokens": 133}], expect=["lora_shrink", "gemm"])


def test_where_tensorrt_has_the_gemm_one_engine_has_it_all(device):
    c = Case(tokens=70)
    check(device, c, adapted(c, c.input(F32, 1, TOKENS, 264), (24, 9)), at=[{"tokens": 70}], expect=["engine"])


@pytest.mark.parametrize(("target", "rows"), [("sm87", 1), ("sm110", 16)])
def test_the_kernels_compile(target, rows):
    c = Case()
    program = plan(c.module_of(gated(c, c.input(BF16, rows, 1, 288), rank=16, packing=INT4)), TARGETS[target])
    kernels = [node.attrs["launch"].kernel for node in program.nodes if node.op == "kernel"]
    assert [compile_kernel(kernel, TARGETS[target])[:4] for kernel in kernels[-2:]] == [b"\x7fELF"] * 2
