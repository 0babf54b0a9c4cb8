"""gemv.cu and gemm.cu on float matrices, against the reference."""

from dataclasses import replace
from itertools import product

import pytest
from emulator.device import TARGET, EmulatedDevice
from harness import BATCH, BF16, F16, F32, I64, Case, check

from edgellm.base.targets import TARGETS
from edgellm.ir.packing import Packing
from edgellm.ir.sizes import ceil_div, evaluate
from edgellm.kernels.gemm import choose_layout, gemm_launch
from edgellm.kernels.matmul import Matmul, Storage

ROWS = [{"batch": 1}, {"batch": 5}, {"batch": 8}]


def linear(c, x, outputs, bias=False):
    return c.op("linear", x, c.weight(x.dtype, outputs, x.dim(-1)), c.weight(x.dtype, outputs) if bias else None)


@pytest.mark.parametrize(
    ("dtype", "inner", "outputs"),
    [(F32, 36, 211), (F16, 1024, 40), (BF16, 3304, 24), (F16, 64, 4133), (F16, 5120, 24)],
    ids=str,
)
def test_product_with_residual(device, dtype, inner, outputs):
    c = Case(batch=8)
    out = c.add(c.input(dtype, BATCH, 1, outputs), linear(c, c.input(dtype, BATCH, 1, inner), outputs, bias=True))
    check(device, c, out, at=ROWS, expect=["gemv"])


@pytest.mark.parametrize(
    ("dtype", "norm", "activation", "gated"),
    [
        (BF16, "rms_norm", "silu", True),
        (F32, "rms_norm", "gelu_tanh", True),
        (F32, "layer_norm", "gelu", False),
        (F16, "layer_norm", "relu", False),
        (F16, "rms_norm", "sigmoid", False),
    ],
    ids=str,
)
def test_product_with_norm_and_activation(device, dtype, norm, activation, gated):
    c = Case(batch=8)
    x = c.input(dtype, BATCH, 1, 2200, values=lambda rng, shape: 5e3 * rng.standard_normal(shape) + 3e3)
    x = c.op(
        norm, x, c.weight(F32, 2200), c.weight(dtype, 2200) if norm == "layer_norm" else None, eps=1e-5, dtype=dtype
    )
    y = linear(c, x, 52, bias=True)
    out = c.mul(c.slice(y, 2, 0, 26), c.op(activation, c.slice(y, 2, 26, 26))) if gated else c.op(activation, y)
    check(device, c, out, at=ROWS, expect=["gemv"])


def test_soft_capped_logits_leave_the_kernel_in_float32(device):
    c = Case()
    y = linear(c, c.input(BF16, 1, 1, 64, scale=4), 100)
    check(device, c, c.widen(c.mul(c.op("tanh", c.binary("div", y, 3)), 3)), expect=["gemv"])


def test_a_product_that_is_also_used_bare_is_not_fused_away(device):
    c = Case()
    y = linear(c, c.input(F32, 1, 64), 16)
    check(device, c, c.op("silu", y), y, expect=["gemv", "engine"])


@pytest.mark.parametrize(
    ("rows", "inner"), [(65, 512), (9, 64), (1, 30)], ids=["many rows", "short rows", "unaligned rows"]
)
def test_other_products_go_to_tensorrt(device, rows, inner):
    c = Case()
    check(device, c, linear(c, c.input(F16, rows, inner), 16), expect=["engine"])


@pytest.mark.parametrize(
    ("dtype", "inner", "outputs"), [(BF16, 1000, 211), (F16, 264, 1300), (BF16, 2048, 640), (F32, 300, 44)], ids=str
)
def test_up_to_64_rows_take_one_gemm(device, dtype, inner, outputs):
    """With the emulator's 4 SMs, these cut tiles into equal parts, leave most whole, and cut across their borders."""
    c = Case(batch=64)
    out = c.add(c.input(dtype, BATCH, 1, outputs), linear(c, c.input(dtype, BATCH, 1, inner), outputs, bias=True))
    check(device, c, out, at=[{"batch": rows} for rows in (9, 33, 48, 64)], expect=["gemm"])


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("packing", "rows", "inner"), [(None, 40, 4104), (Packing("nvfp4", 16), 130, 1056)], ids=str)
def test_the_tiles_that_need_ample_shared_memory(request, where, packing, rows, inner):
    device = request.getfixturevalue("gpu") if where == "gpu" else EmulatedDevice(TARGETS["sm87"])
    device.target, c = replace(device.target, multiprocessors=3), Case(batch=rows)
    weight = c.packed(packing, BF16, 280, inner) if packing else c.weight(BF16, 280, inner)
    y = c.op("linear", c.input(BF16, BATCH, 1, inner), weight, None)
    out = c.mul(c.op("silu", c.slice(y, 2, 0, 140)), c.slice(y, 2, 140, 140))
    check(device, c, out, at=[{"batch": rows}], expect=["gemm"])


@pytest.mark.parametrize("target", [TARGETS["sm87"], TARGETS["sm90"], TARGET], ids=lambda target: target.name)
def test_every_number_of_rows_has_blocks_and_scratch_for_its_steps(target):
    for inner, outputs, most in product((128, 768, 17408), (8, 4096, 5120, 34816), (64, 512)):
        matmul = Matmul(BF16, BF16, BATCH, most, inner, outputs, outputs, Storage("int4", 128, BF16))
        launch, layout = gemm_launch(matmul, target), choose_layout(matmul, target)
        steps = inner // 128
        for rows in range(1, most + 1, 15):
            whole = evaluate(launch.scalars[1], {"batch": rows})
            left = ceil_div(rows, layout.rows) * ceil_div(outputs, layout.height) - whole
            sharers = launch.blocks({"batch": rows})[0] - whole
            assert 1 <= left <= sharers <= min(left * max(1, steps), launch.counters)
            assert sharers == left or launch.scratch >= 2 * sharers * layout.rows * layout.height * 4


@pytest.mark.parametrize("kernels", ["auto", "none"])
@pytest.mark.parametrize(("dtype", "rows"), [(F32, 2), (BF16, 8), (F32, 70), (F16, 70)], ids=str)
def test_experts(device, dtype, rows, kernels):
    c = Case(batch=rows)
    index = c.input(I64, BATCH, 3, values=lambda rng, shape: rng.integers(0, 5, shape))  # the last is never chosen
    y = c.op("expert_linear", c.input(dtype, BATCH, 1, 72), c.weight(dtype, 6, 80, 72), index)
    inner = c.mul(c.op("silu", c.slice(y, 2, 0, 40)), c.slice(y, 2, 40, 40))
    out = c.op("expert_linear", inner, c.weight(dtype, 6, 72, 40), index)
    expect = ["gemv"] * 2 if rows <= 8 else ["sort_choices", "gemm", "gemm"]
    at = [{"batch": 1}, {"batch": rows}]
    check(device, c, out, at=at, kernels=kernels, expect=expect if kernels == "auto" else ["engine"])
