"""The causal convolution, the gated delta rule and the selective scan, as kernels and as plain layers."""

import math

import pytest
from harness import BATCH, BF16, F16, F32, I32, TOKENS, Case, check, steps

KERNELS = pytest.mark.parametrize("kernels", ["auto", "none"])


@KERNELS
@pytest.mark.parametrize(("dtype", "width", "count"), [(F32, 4, 2), (BF16, 4, 35), (F16, 3, 17)], ids=str)
def test_convolution_keeps_the_last_real_tokens(device, dtype, width, count, kernels):
    c = Case(tokens=40)
    x = c.slice(c.input(dtype, 2, TOKENS, 200), 2, 30, 150)
    state, counts = c.input(dtype, 2, width - 1, 150, role="recurrent"), c.input(I32, 2, values=(count, 1))
    node = c.node("causal_conv", x, c.weight(dtype, 150, width), c.weight(dtype, 150), state, counts, silu=width == 4)
    at = [{"tokens": count}, {"tokens": 40}]
    check(device, c, *node.outputs, at=at, kernels=kernels, expect=["causal_conv"] if kernels == "auto" else None)


def test_an_input_that_is_cut_from_ahead_of_an_open_axis_is_found_at_any_size(device):
    c = Case(tokens=9)
    x = c.reshape(c.slice(c.input(F32, 2, TOKENS, 8), 0, 1, 1), (1, TOKENS, 8))
    rest = c.weight(F32, 8, 4), None, c.input(F32, 1, 3, 8, role="recurrent"), c.input(I32, 1, values=2)
    check(device, c, *c.node("causal_conv", x, *rest, silu=True).outputs, at=[{"tokens": 2}, {"tokens": 9}])


@pytest.mark.parametrize(("dtype", "history"), [(I32, False), (BF16, True)], ids=str)
def test_recent_tokens_are_the_last_real_ones(device, dtype, history):
    c = Case()
    x, state = c.input(dtype, 2, 4, 3, scale=99), c.input(dtype, 8 if history else 2, 5, 3, role="recurrent", scale=99)
    check(device, c, *c.node("recent_tokens", x, state, c.input(I32, 2, values=(3, 1)), history=history).outputs)


def delta_rule(c, dtype, batch, tokens, sizes, count, alike=0.0, history=False, by_channel=False):
    """With `alike`, the keys are nearly parallel, the worst case for inverting a chunk."""

    def keys(rng, shape):
        return rng.standard_normal(shape) + alike

    q, k = (c.input(dtype, batch, tokens, 2, sizes[0], values=keys) for _ in range(2))
    gates = c.input(dtype, batch, tokens, 8, scale=2)
    time = c.op("softplus", c.add(c.widen(c.slice(gates, 2, 0, 4)), c.weight(F32, 4)))
    rate = c.input(F32, 4, role="weight", values=(-0.001, -0.05, -1, -16))
    if by_channel:
        time = c.add(c.widen(c.input(dtype, batch, tokens, 4 * sizes[0], scale=2)), c.weight(F32, 4 * sizes[0]))
        time, rate = c.op("softplus", c.reshape(time, (batch, tokens, 4, sizes[0]))), c.reshape(rate, (4, 1))
    decay = c.mul(rate, time)
    beta = c.widen(c.op("sigmoid", c.slice(gates, 2, 4, 4)))
    state = c.input(F32, batch * tokens if history else batch, 4, *sizes, role="recurrent", scale=0.3)
    operands = q, k, c.input(dtype, batch, tokens, 4, sizes[1]), decay, beta, state, c.input(I32, batch, values=count)
    return c.node("gated_delta_rule", *operands, l2norm=True, history=history).outputs


SHAPES = pytest.mark.parametrize(("dtype", "sizes"), [(F32, (24, 44)), (BF16, (128, 128)), (F16, (16, 32))], ids=str)


@KERNELS
@SHAPES
def test_delta_step_with_gates_and_gated_norm(device, dtype, sizes, kernels):
    c = Case(batch=3)
    out, state = delta_rule(c, dtype, BATCH, 1, sizes, 1)
    normed = c.op(
        "rms_norm", c.reshape(out, (4 * BATCH, sizes[1])), c.weight(dtype, sizes[1]), None, eps=1e-6, dtype=F32
    )
    z = c.reshape(c.input(dtype, BATCH, 1, 4 * sizes[1]), normed.shape)
    gated = c.cast(c.mul(normed, c.op("silu", c.widen(z))), dtype)
    at = [{"batch": 1}, {"batch": 3}]
    check(device, c, gated, state, at=at, kernels=kernels, expect=["delta_step"] if kernels == "auto" else None)


@KERNELS
@SHAPES
def test_delta_chunks_match_the_recurrence_and_skip_padding(device, dtype, sizes, kernels):
    c = Case(tokens=70)
    outputs = delta_rule(c, dtype, 1, TOKENS, sizes, 45)
    at = [{"tokens": 45}, {"tokens": 70}]
    check(device, c, *outputs, at=at, kernels=kernels, expect=["delta_chunk"] if kernels == "auto" else None)


@KERNELS
def test_delta_chunks_are_stable_when_the_keys_are_alike(device, kernels):
    c = Case(tokens=128)
    check(device, c, *delta_rule(c, F32, 1, TOKENS, (32, 32), 128, alike=5.0), at=[{"tokens": 128}], kernels=kernels)


@KERNELS
def test_each_sequence_of_a_round_starts_from_its_own_entry_of_the_history(device, kernels):
    c, kept = Case(), (3, 1)
    operands = c.input(F32, 2, 4, 150), c.weight(F32, 150, 4), None, c.input(F32, 8, 3, 150, role="recurrent")
    node = c.node("causal_conv", *operands, c.input(I32, 2, values=kept), silu=True, history=True)
    outputs = *node.outputs, *delta_rule(c, F32, 2, 4, (24, 44), kept, history=True)
    check(device, c, *outputs, kernels=kernels, expect=["causal_conv", "delta_step"] if kernels == "auto" else None)


@KERNELS
@SHAPES
def test_a_decay_by_channel_matches_the_recurrence_and_skips_padding(device, dtype, sizes, kernels):
    c = Case(tokens=37)
    outputs = delta_rule(c, dtype, 1, TOKENS, sizes, 21, by_channel=True)
    at = [{"tokens": 21}, {"tokens": 37}]
    check(device, c, *outputs, at=at, kernels=kernels, expect=["delta_scan"] if kernels == "auto" else None)


@KERNELS
@pytest.mark.parametrize(("dtype", "sizes", "tokens"), [(BF16, (128, 128), 1), (F32, (24, 44), 4)], ids=str)
def test_a_step_or_a_round_with_a_decay_by_channel_and_a_sigmoid_gate(device, dtype, sizes, tokens, kernels):
    c = Case()
    out, state = delta_rule(c, dtype, 2, tokens, sizes, (min(tokens, 3), 1), history=tokens > 1, by_channel=True)
    normed = c.op("rms_norm", out, c.weight(dtype, sizes[1]), None, eps=1e-6, dtype=F32)
    gated = c.cast(c.mul(normed, c.op("sigmoid", c.widen(c.input(dtype, *out.shape)))), dtype)
    check(device, c, gated, state, kernels=kernels, expect=["delta_step"] if kernels == "auto" else None)


def selective_scan(c, dtype, batch, tokens, sizes, count, history=False):
    """Its inputs are slices of one projection. Heads of one channel have a rate for each value, as in Mamba 1."""
    heads, size, groups, width = sizes
    parts, start, operands = [(heads, size), (heads,), (groups, width), (groups, width)], 0, []
    projected = c.input(dtype, batch, tokens, sum(map(math.prod, parts)))
    for part in parts:
        operands.append(c.reshape(c.slice(projected, 2, start, math.prod(part)), (batch, tokens, *part)))
        start += math.prod(part)
    rate = c.input(
        F32, heads, width if size == 1 else 1, role="weight", values=lambda rng, s: -(8 ** rng.uniform(-3, 1, s))
    )
    state = c.input(F32, batch * tokens if history else batch, heads, size, width, role="recurrent", scale=0.3)
    operands += rate, c.weight(F32, heads), c.weight(F32, heads), state, c.input(I32, batch, values=count)
    return c.node("selective_scan", *operands, low=0.2, high=1.5, history=history).outputs


SCANS = pytest.mark.parametrize(
    ("dtype", "sizes"), [(F32, (6, 14, 2, 44)), (BF16, (2, 16, 1, 128)), (F32, (70, 1, 1, 12))], ids=str
)


@KERNELS
@SCANS
def test_a_scan_matches_the_recurrence_and_skips_padding(device, dtype, sizes, kernels):
    c = Case(tokens=40)
    outputs = selective_scan(c, dtype, 2, TOKENS, sizes, (21, 1))
    at = [{"tokens": 21}, {"tokens": 40}]
    check(device, c, *outputs, at=at, kernels=kernels, expect=["selective_scan"] if kernels == "auto" else None)


@SCANS
def test_a_scan_step_takes_in_its_gate(device, dtype, sizes):
    c = Case(batch=3)
    z = c.input(dtype, BATCH, 1, sizes[0] * sizes[1])
    out, state = selective_scan(c, dtype, BATCH, 1, sizes, 1)
    gated = c.mul(c.widen(c.reshape(out, z.shape)), c.op("silu", c.widen(z)))
    check(device, c, gated, state, at=[{"batch": 1}, {"batch": 3}], expect=["selective_scan"])


@KERNELS
@pytest.mark.parametrize("sizes", [(6, 14, 2, 44), (70, 1, 1, 12)], ids=str)
def test_a_scan_keeps_its_state_after_each_token_of_a_round(device, sizes, kernels):
    c = Case()
    check(device, c, *selective_scan(c, F32, 2, 4, sizes, (3, 1), history=True), kernels=kernels)


def test_a_state_that_the_kernel_does_not_take_goes_to_tensorrt(device):
    c = Case()
    program = check(device, c, *selective_scan(c, F32, 1, 3, (2, 4, 1, 6), 3))
    assert "selective_scan" not in steps(program)
