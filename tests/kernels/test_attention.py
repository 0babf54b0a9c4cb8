"""attention.cu and rope.cu, and the plain forms of the same ops, against the reference."""

import itertools
from dataclasses import replace

import pytest
from harness import BATCH, BF16, F16, F32, I32, TOKENS, Case, check, plan

from edgellm.base.targets import TARGETS
from edgellm.kernels.nvrtc import compile_kernel

# Query heads, KV heads, head size.
REPORTED = {
    "code predictor of Qwen3-TTS": (16, 8, 128),
    "decoder of Qwen2.5-VL 7B": (28, 4, 128),
    "decoder of Qwen2.5-VL 3B": (16, 2, 128),
    "vision tower of Qwen2.5-VL": (16, 16, 80),
    "sliding layer of Gemma 4": (32, 16, 256),
    "full layer of Gemma 4": (32, 4, 512),
}
SIZES, RATIOS = (16, 24, 64, 80, 96, 128, 256, 512), (1, 2, 7, 8, 20)


def attention(
    dtype, heads, groups, size, decode, value_size=None, capacity=200, pasts=(150, 0, 37), sinks=False, **how
):
    """Prefill of one sequence, or one step of an uneven batch."""
    c = Case(batch=3) if decode else Case(tokens=40)
    batch, tokens = (BATCH, 1) if decode else (1, TOKENS)
    keys, values = (c.input(dtype, batch, groups, capacity, n) for n in (size, value_size or size))
    operands = c.input(dtype, batch, tokens, heads, size, scale=2), keys, values, c.input(I32, batch, values=pasts)
    attrs = {"scale": size**-0.5, "softcap": 0.0, "window": 0, "chunk": 0} | how
    return c, c.op("attention", *operands, c.input(F32, heads, scale=3) if sinks else None, **attrs)


def at(decode):
    return [{"batch": 1}, {"batch": 3}] if decode else [{"tokens": 1}, {"tokens": 37}]


BOTH = pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])


@BOTH
@pytest.mark.parametrize(
    ("dtype", "ratio", "size"), [(F16, 7, 80), (BF16, 20, 24), (F32, 2, 96), (BF16, 1, 512), (F32, 1, 512)]
)
def test_attention(device, dtype, ratio, size, decode):
    check(device, *attention(dtype, 2 * ratio, 2, size, decode), at=at(decode), expect=["attention"])


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("size", SIZES)
def test_attention_over_head_sizes_and_ratios(gpu, size, decode):
    for ratio, dtype in zip(RATIOS, itertools.cycle([F16, BF16, F32])):
        check(gpu, *attention(dtype, 2 * ratio, 2, size, decode), at=at(decode), expect=["attention"])


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("shape", REPORTED)
def test_attention_at_the_shapes_that_other_runtimes_lack(gpu, shape, decode):
    for dtype in (F16, BF16):
        case = attention(dtype, *REPORTED[shape], decode, capacity=2100, pasts=(2047, 511, 512))
        check(gpu, *case, at=at(decode), expect=["attention"])


@pytest.mark.parametrize("target", ["sm87", "sm90", "sm110", "sm120"])
@BOTH
def test_attention_compiles_for_each_target_within_its_shared_memory(target, decode):
    for dtype, shape in [
        *zip(itertools.cycle([F16, BF16]), REPORTED.values()),
        (F32, (32, 2, 512)),
        (F16, (14, 2, 16)),
    ]:
        case, out = attention(dtype, *shape, decode)
        kernel = plan(case.module_of(out), TARGETS[target]).nodes[0].attrs["launch"].kernel
        assert kernel.shared + 16 <= TARGETS[target].shared_memory
        assert compile_kernel(kernel, TARGETS[target]).startswith(b"\x7fELF")


@BOTH
@pytest.mark.parametrize("kernels", ["auto", "none"])
@pytest.mark.parametrize(
    "how",
    [
        {"window": 70, "capacity": 109, "pasts": (1000, 3, 108)},
        {"chunk": 48, "capacity": 87, "pasts": (230, 47, 48)},
        {"softcap": 2.0},
        {"sinks": True},
        {"value_size": 48},
        {"causal": False, "pasts": (150, 1, 200)},
    ],
    ids=lambda how: next(iter(how)),
)
def test_attention_variants(device, how, kernels, decode):
    check(device, *attention(F32, 4, 2, 32, decode, **how), at=at(decode), kernels=kernels)


def test_one_sequence_reads_a_cross_attention_cache_in_three_stages(device):
    c, out = attention(F16, 20, 20, 64, True, capacity=1500, pasts=(1499,), causal=False)
    c.ranges["batch"] = c.ranges["batch"]._replace(opt=1, max=1)
    (node,) = check(device, c, out, at=[{"batch": 1}]).nodes
    assert dict(node.attrs["launch"].kernel.defines)["STAGES"] == 3


@BOTH
@pytest.mark.parametrize(("dtype", "kernels"), [(F32, "auto"), (F16, "auto"), (BF16, "auto"), (F32, "none")], ids=str)
def test_an_fp8_cache_is_written_to_the_bit_and_read(device, dtype, kernels, decode):
    c = Case(batch=3) if decode else Case(tokens=40)
    batch, tokens = (BATCH, 1) if decode else (1, TOKENS)
    past, caches, wide = c.input(I32, batch, values=(150, 0, 37)), [], []
    for unit in (2**-7, 2**-9):  # the second saturates
        factor = c.input(F32, 1, role="weight", values=unit)
        cache = c.input(I32, batch, 2, 200, 12, role="cache", values=lambda r, s: r.integers(0, 2**32, s) & 0xFEFEFEFE)
        new = c.input(dtype, batch, tokens, 2, 48, values=lambda r, s: r.standard_normal(s) ** 5 + 1e-6)
        caches.append(c.op("kv_update", cache, c.op("quantize_fp8", new, factor), past))
        wide.append(c.op("dequantize", caches[-1], None, None, factor, format="fp8", inner=48, group=0, dtype=dtype))
    q = c.input(dtype, batch, tokens, 6, 48)
    out = c.op("attention", q, *wide, past, None, scale=0.2, softcap=0.0, window=0, chunk=0)
    expect = ["rope", "attention"] if kernels == "auto" else None
    check(device, c, out, *caches, at=at(decode), kernels=kernels, expect=expect)


@BOTH
def test_a_head_size_with_no_kernel_runs_in_plain_layers(device, decode):
    check(device, *attention(F16, 4, 2, 20, decode), at=at(decode), expect=["engine"])


@BOTH
@pytest.mark.parametrize("kernels", ["auto", "none"])
@pytest.mark.parametrize(("dtype", "rotary", "interleaved"), [(F32, 80, False), (BF16, 32, False), (F16, 48, True)])
def test_norm_rotation_and_cache_write_from_one_projection(device, dtype, rotary, interleaved, kernels, decode):
    c = Case(batch=3) if decode else Case(tokens=40)
    batch, tokens = (BATCH, 1) if decode else (1, TOKENS)
    joined, past = c.input(dtype, batch, tokens, 10 * 80), c.input(I32, batch, values=(60, 0, 200))
    angles = [c.input(F32, batch, tokens, rotary, scale=0.7) for _ in range(2)]

    def heads(first, count, rotate):
        x = c.reshape(c.slice(joined, 2, first * 80, count * 80), (batch, tokens, count, 80))
        x = c.op("rms_norm", x, c.weight(dtype, 80) if rotate else None, None, eps=1e-3, dtype=dtype)
        return c.op("rope", x, *angles, interleaved=interleaved) if rotate else x

    q, new = heads(0, 6, True), (heads(6, 2, True), heads(8, 2, False))
    caches = [c.op("kv_update", c.input(dtype, batch, 2, 64, 80, role="cache"), x, past) for x in new]
    out = c.op("attention", q, *caches, past, None, scale=0.05, softcap=0.0, window=20, chunk=0)
    check(
        device,
        c,
        out,
        *caches,
        at=at(decode),
        kernels=kernels,
        expect=["rope", "attention"][decode:] if kernels == "auto" else None,
    )


@BOTH
@pytest.mark.parametrize(("dtype", "ratio", "size"), [(BF16, 6, 256), (F32, 1, 24), (F16, 9, 64)], ids=str)
def test_a_layer_with_a_cache_write_and_an_output_gate(device, dtype, ratio, size, decode):
    """The new key falls in a block's first tile, in a later one, and alone in its block."""
    c = Case(batch=3) if decode else Case(tokens=40)
    batch, tokens = (BATCH, 1) if decode else (1, TOKENS)
    past, paired = c.input(I32, batch, values=(64, 0, 2240)), c.input(dtype, batch, tokens, 2 * ratio, 2 * size)
    caches = [
        c.op(
            "kv_update",
            c.input(dtype, batch, 2, 2300, size, role="cache"),
            c.input(dtype, batch, tokens, 2, size),
            past,
        )
        for _ in "kv"
    ]
    q, gate = (c.slice(paired, 3, first, size) for first in (0, size))
    mixed = c.op("attention", q, *caches, past, None, scale=size**-0.5, softcap=0.0, window=0, chunk=0)
    flat = (batch, tokens, 2 * ratio * size)
    out = c.mul(c.reshape(mixed, flat), c.op("sigmoid", c.reshape(gate, flat)))
    check(device, c, out, *caches, at=at(decode), expect=["rope", "attention"][decode and ratio <= 8 :])


@pytest.mark.parametrize("pasts", [(399, 129, 127), (112, 230, 15)])
def test_many_large_partial_results_are_joined_in_groups(device, pasts):
    """Whole groups, a last group of one, and too few for groups."""
    device.target = replace(device.target, multiprocessors=90)
    case = attention(F16, 8, 1, 512, decode=True, capacity=400, pasts=pasts, sinks=True)
    program = check(device, *case, at=[{"batch": 3}], expect=["attention"])
    assert program.nodes[0].attrs["launch"].blocks({"batch": 3})[1] == 25


@pytest.mark.parametrize("past", [100, 230, 447, 3000])
def test_one_sequence_in_a_long_cache_keeps_two_tiles_in_flight(device, past):
    """The new key falls in a block's first, second or a later tile."""
    device.target, c = replace(device.target, multiprocessors=4), Case()
    q, start = c.input(BF16, 1, 1, 4, 64), c.input(I32, 1, values=past)
    old = [c.input(BF16, 1, 2, 3100, 64, role="cache") for _ in "kv"]
    caches = [c.op("kv_update", cache, c.input(BF16, 1, 1, 2, 64, scale=4), start) for cache in old]
    out = c.op("attention", q, *caches, start, None, scale=0.125, softcap=0.0, window=0, chunk=0)
    program = check(device, c, out, *caches, expect=["attention"])
    assert ("STAGES", 3) in program.nodes[0].attrs["launch"].kernel.defines


@pytest.mark.parametrize(("dtype", "size", "how"), [(BF16, 128, {"sinks": True}), (F32, 24, {"window": 700})], ids=str)
def test_a_short_prefill_splits_a_long_cache_over_blocks(device, dtype, size, how):
    """The last block starts among the new tokens, so the first of them see none of its keys."""
    device.target = replace(device.target, multiprocessors=20)
    case = attention(dtype, 8, 2, size, decode=False, capacity=1100, pasts=(1010,), **how)
    program = check(device, *case, at=[{"tokens": 1}, {"tokens": 37}], expect=["attention"])
    assert [program.nodes[0].attrs["launch"].blocks({"tokens": n})[1] for n in (1, 37, 512)] == [7, 6, 1]
