"""norm.cu, route.cu, sort_choices.cu and combine.cu, which run between our GEMMs, against the reference."""

import numpy as np
import pytest
from harness import BATCH, BF16, F16, F32, I64, Case, check, upload

from edgellm.ir import DType, TensorType, Value
from edgellm.kernels.experts import route_launch
from edgellm.kernels.loader import pack


def project(c, x, outputs):
    return c.op("linear", x, c.weight(x.dtype, outputs, x.dim(-1)), None)


def norm(c, x, kind="rms_norm", dtype=None):
    shift = c.weight(x.dtype, x.dim(-1)) if kind == "layer_norm" else None
    return c.op(kind, x, c.weight(F32, x.dim(-1)), shift, eps=1e-5, dtype=dtype or x.dtype)


@pytest.mark.parametrize(
    ("dtype", "kind", "width"), [(F16, "layer_norm", 264), (BF16, "rms_norm", 2200), (F32, "rms_norm", 300)], ids=str
)
def test_a_norm_before_a_gemm(device, dtype, kind, width):
    c = Case(batch=20)
    x = c.input(dtype, BATCH, 1, width, values=lambda rng, shape: 5e3 * rng.standard_normal(shape) + 3e3)
    check(device, c, project(c, norm(c, x, kind), 24), at=[{"batch": 3}, {"batch": 20}], expect=["norm", "gemm"])


@pytest.mark.parametrize("scaled", [False, True])
def test_a_post_norm_takes_in_the_residual_and_a_layers_factor(device, scaled):
    c = Case(batch=8)
    x = c.input(BF16, BATCH, 1, 72)
    out = c.add(x, norm(c, project(c, x, 72)))
    out = c.mul(out, c.weight(BF16, 1)) if scaled else out
    check(device, c, out, at=[{"batch": 1}, {"batch": 8}], expect=["gemv", "norm"])


@pytest.mark.parametrize(("rows", "kernel"), [(3, "gemv"), (20, "gemm")])
def test_groups_that_are_normalised_apart_share_one_gain_and_a_relu_is_squared(device, rows, kernel):
    c = Case(batch=rows)
    parts = c.reshape(c.input(F32, BATCH, 1, 288, scale=9), (BATCH, 1, 4, 72))
    normed = c.reshape(c.op("rms_norm", parts, None, None, eps=1e-5, dtype=F32), (BATCH, 1, 288))
    rectified = c.op("relu", project(c, c.mul(c.weight(BF16, 288), c.cast(normed, BF16)), 40))
    check(device, c, c.mul(rectified, rectified), at=[{"batch": rows}], expect=["norm", kernel])


def test_a_gated_norm_reads_its_gate_in_place(device):
    c = Case(batch=12)
    both, by_head = project(c, c.input(F16, 1, BATCH, 272), 3 * 40 + 16), (3 * BATCH, 40)
    gate = c.widen(c.reshape(c.slice(both, 2, 16, 120), by_head))
    normed = norm(c, c.reshape(c.input(F16, 1, BATCH, 3, 40), by_head), dtype=F32)
    out = c.reshape(c.cast(c.mul(normed, c.op("silu", gate)), F16), (1, BATCH, 120))
    check(device, c, out, at=[{"batch": 5}, {"batch": 12}], expect=["gemm", "norm"])


def test_a_norm_stays_with_tensorrt_beside_its_work(device):
    c = Case(batch=70)
    check(device, c, project(c, norm(c, c.input(F32, BATCH, 1, 64)), 8), at=[{"batch": 70}], expect=["engine"])
    c = Case()
    check(device, c, c.op("exp", norm(c, project(c, c.input(F32, 1, 64), 8))), expect=["gemv", "engine"])


def mixture(rows, squash, normalise, experts=37):
    c = Case(batch=rows)
    x = c.input(F32, BATCH, 72)
    normed = norm(c, x)
    logits = project(c, normed, experts)
    scores = c.op(squash, logits, **{"axis": 1} if squash == "softmax" else {}) if squash else logits
    weights, index = c.node("topk", scores, k=3, axis=1, largest=True).outputs
    weights = c.binary("div", weights, c.reduce("sum", weights)) if normalise else weights
    y = c.op("expert_linear", c.reshape(normed, (BATCH, 1, 72)), c.weight(F32, experts, 72, 72), index)
    total = c.op("sum", c.mul(y, c.reshape(weights, (BATCH, 3, 1))), axes=(1,))
    return c, c.add(x, c.reshape(total, x.shape))


@pytest.mark.parametrize(("squash", "normalise"), [("softmax", True), ("softmax", False), ("sigmoid", True), (None, 0)])
def test_a_mixture_of_experts_decodes_with_no_engine(device, squash, normalise):
    expect = ["gemv", "route", "gemv", "combine"]
    check(device, *mixture(3, squash, normalise), at=[{"batch": 1}, {"batch": 3}], expect=expect)


def test_a_mixture_of_experts_prefills_with_no_engine(device):
    """Each of the 4 experts gets more rows than a tile has."""
    expect = ["norm", "gemm", "route", "sort_choices", "gemm", "combine"]
    check(device, *mixture(100, "softmax", True, 4), at=[{"batch": 1}, {"batch": 100}], expect=expect)


def test_all_rows_may_choose_one_expert(device):
    c = Case(batch=150)
    index = c.input(I64, BATCH, 1, values=[2])
    out = c.op("expert_linear", c.input(BF16, BATCH, 1, 64), c.weight(BF16, 3, 40, 64), index)
    check(device, c, out, at=[{"batch": 129}, {"batch": 64}], expect=["sort_choices", "gemm"])


def test_logits_that_tie_or_are_not_finite_still_choose_distinct_experts(device):
    logits = np.array([[1, 1, 1, 1, 1], [np.nan] * 5, [0, np.inf, -np.inf, np.nan, 0]], np.float32)
    launch = route_launch(Value(TensorType(F32, (3, 5))), "softmax", Value(TensorType(F32, (3, 3))))
    values, index = device.allocate(36), device.allocate(72)
    device.load_kernel(launch.kernel)
    device.launch(launch.kernel, launch.blocks({}), pack([upload(device, logits), values, index]))
    chosen = device.download(index, (3, 3), DType.I64.numpy).tolist()
    assert chosen[:2] == [[0, 1, 2]] * 2
    assert len(set(chosen[2]) & set(range(5))) == 3
