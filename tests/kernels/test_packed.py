"""gemv.cu and gemm.cu on low-bit matrices, and the plain form of `dequantize`, against the reference."""

import pytest
from harness import BATCH, BF16, F16, F32, I64, TOKENS, Case, check, plan

from edgellm.base.targets import TARGETS
from edgellm.ir.packing import Packing
from edgellm.kernels.nvrtc import compile_kernel

PACKINGS = {
    "nvfp4": Packing("nvfp4", 16),
    "fp8": Packing("fp8"),
    "fp8 blocks": Packing("fp8", 128, F32),
    "int4 by 128": Packing("int4", 128, F16, zeros=True),
    "int4 by 32": Packing("int4", 32, F32),
    "int4 by row": Packing("int4", zeros=False),
    "int8": Packing("int8"),
    "int8 by 32": Packing("int8", 32, F16, zeros=True),
    "mxfp4": Packing("mxfp4", 32),
}
SOME = [("nvfp4", BF16), ("nvfp4", F16), ("nvfp4", F32), ("fp8", BF16), ("fp8 blocks", F16), ("fp8 blocks", F32)]
SOME += [("int4 by 128", BF16), ("int4 by 128", F16), ("int4 by 32", BF16), ("int4 by 32", F32)]
SOME += [("int8", F16), ("int8 by 32", BF16), ("mxfp4", BF16)]
REST = [(name, dtype) for name in PACKINGS for dtype in (F16, BF16, F32) if (name, dtype) not in SOME]
FEW, MANY = [{"batch": 1}, {"batch": 5}, {"batch": 8}], [{"batch": 150}, {"batch": 9}]


def residual_gemm(name, dtype, rows, inner=1184, outputs=43):
    c = Case(batch=rows)
    x, weight = c.input(dtype, BATCH, 1, inner), c.packed(PACKINGS[name], dtype, outputs, inner)
    return c, c.add(c.input(dtype, BATCH, 1, outputs), c.op("linear", x, weight, c.weight(dtype, outputs)))


@pytest.mark.parametrize(("name", "dtype"), SOME, ids=str)
def test_few_and_many_rows(device, name, dtype):
    check(device, *residual_gemm(name, dtype, 8), at=FEW, expect=["gemv"])
    check(device, *residual_gemm(name, dtype, 150, 288), at=MANY, expect=["gemm"])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), SOME + REST, ids=str)
def test_long_and_tall_matrices(gpu, name, dtype):
    for inner, outputs in ((17408, 200), (2048, 9000)):
        check(gpu, *residual_gemm(name, dtype, 8, inner, outputs), at=FEW, expect=["gemv"])
    check(gpu, *residual_gemm(name, dtype, 150, 5120, 300), at=MANY, expect=["gemm"])


@pytest.mark.parametrize("name", ["nvfp4", "fp8 blocks", "int4 by 128", "int8", "mxfp4"])
def test_plain_layers_unpack_every_code(device, name):
    c = Case()
    check(device, c, c.packed(PACKINGS[name], F32, 20, 200), kernels="none", expect=["engine"])


def test_a_row_that_is_not_whole_runs_goes_to_tensorrt(device):
    check(device, *residual_gemm("nvfp4", F32, 8, 48), at=FEW, expect=["engine"])


@pytest.mark.parametrize(("rows", "expect"), [(8, ["gemv"]), (150, ["norm", "gemm"])])
def test_norm_and_gate(device, rows, expect):
    c = Case(batch=rows)
    x = c.op("rms_norm", c.input(BF16, BATCH, 1, 640, scale=50), c.weight(F32, 640), None, eps=1e-5, dtype=BF16)
    y = c.op("linear", x, c.packed(PACKINGS["nvfp4"], BF16, 150, 640), c.weight(BF16, 150))
    out = c.mul(c.op("silu", c.slice(y, 2, 75, 75)), c.slice(y, 2, 0, 75))
    check(device, c, out, at=[{"batch": 3}, {"batch": rows}], expect=expect)


@pytest.mark.parametrize(("rows", "expect"), [(2, ["gemv"] * 2), (70, ["sort_choices", "gemm", "gemm"])])
def test_experts(device, rows, expect):
    c, packing = Case(batch=rows), Packing("int4", 32, F16, zeros=True)
    index = c.input(I64, BATCH, 3, values=lambda rng, shape: rng.integers(0, 5, shape))  # the last is never chosen
    y = c.op("expert_linear", c.input(F16, BATCH, 1, 96), c.packed(packing, F16, 6, 128, 96), index)
    inner = c.mul(c.op("silu", c.slice(y, 2, 0, 64)), c.slice(y, 2, 64, 64))
    out = c.op("expert_linear", inner, c.packed(packing, F16, 6, 72, 64), index)
    check(device, c, out, at=[{"batch": 1}, {"batch": rows}], expect=expect)


@pytest.mark.parametrize("target", ["sm80", "sm87", "sm110", "sm120"])
def test_both_compile_for_each_target(target):
    for name, dtype, rows in (("nvfp4", BF16, 4), ("fp8", F16, 1), ("int4 by 128", BF16, 32), ("int8", BF16, 2)):
        case, out = residual_gemm(name, dtype, rows)
        kernel = plan(case.module_of(out), TARGETS[target]).nodes[0].attrs["launch"].kernel
        assert compile_kernel(kernel, TARGETS[target]).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_prefill_runs_in_the_weights_own_type_where_the_target_has_it(device, name, dtype):
    c = Case(tokens=64)
    weight = c.packed(Packing(name, PACKINGS[name].group, quantize_inputs=True), dtype, 96, 256)
    out = c.op("linear", c.input(dtype, 1, TOKENS, 256, scale=30), weight, c.weight(dtype, 96))
    assert [n.op for n in plan(c.module_of(out), TARGETS["sm87"]).nodes if n.op != "reshape"] == ["kernel"]
    low_bit = name in device.target.low_bit_formats
    at = [{"tokens": 64}, {"tokens": 5}]
    # Rounding the input to 3 bits of mantissa costs 2.7%, and to NVFP4 9.5%.
    rounding = {"fp8": 0.03, "nvfp4": 0.11}[name] * low_bit
    check(device, c, out, at=at, expect=["engine" if low_bit else "gemm"], rounding=rounding)
