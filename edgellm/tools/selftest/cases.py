"""A graph for each kernel that the compiler chooses, with what it should give worked out in numpy.

The sizes are no multiples of a tile, so that the edges are tried too. `edgellm.ops` explains each op.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from edgellm.ir import DType, Value, symbol
from edgellm.ir.packing import FORMATS, MXFP4_GROUP, NVFP4_GROUP
from edgellm.tools.selftest.trial import Array, Trial

F32, F16, BF16, I32 = DType.F32, DType.F16, DType.BF16, DType.I32
BATCH, TOKENS = symbol("batch"), symbol("tokens")
HEADS, KV_HEADS, HEAD_SIZE, CAPACITY = 6, 2, 64, 200


def _silu(x: Array) -> Array:
    result: Array = x / (1 + np.exp(-x))
    return result


def gated_gemv(dtype: DType) -> Trial:
    t = Trial(dtype, ["gemv"], batch=(5, 8))
    x, gain, weight = t.noise(BATCH, 1, 1160), t.noise(1160, role="weight", dtype=F32), t.matrix(150, 1160)
    y = t.op("linear", t.op("rms_norm", x, gain, None, eps=1e-5, dtype=dtype), weight, None)
    out = t.mul(t.op("silu", t.slice(y, 2, 0, 75)), t.slice(y, 2, 75, 75))
    both = t.rounded(t[x] / np.sqrt(np.mean(t[x] ** 2, -1, keepdims=True) + 1e-5) * t[gain]) @ t[weight].T
    t.expected[out] = _silu(both[..., :75]) * both[..., 75:]
    return t


def normed_gemm() -> Trial:
    t = Trial(BF16, ["norm", "gemm"], batch=(41, 64))
    x, gain, weight = t.noise(BATCH, 1, 1160), t.noise(1160, role="weight", dtype=F32), t.matrix(150, 1160)
    out = t.op("linear", t.op("rms_norm", x, gain, None, eps=1e-5, dtype=BF16), weight, None)
    t.expected[out] = t.rounded(t[x] / np.sqrt(np.mean(t[x] ** 2, -1, keepdims=True) + 1e-5) * t[gain]) @ t[weight].T
    return t


def experts() -> Trial:
    t = Trial(F16, ["gemm", "route", "sort_choices", "gemm", "combine"], batch=(70, 70))
    x, router, weight = t.noise(BATCH, 72), t.matrix(6, 72), t.matrix(6, 80, 72)
    scores = t.op("softmax", t.widen(t.op("linear", x, router, None)), axis=1)
    top, index = t.node("topk", scores, k=3, axis=1, largest=True).outputs
    each = t.op("expert_linear", t.reshape(x, (BATCH, 1, 72)), weight, index)
    out = t.op("sum", t.mul(each, t.reshape(t.cast(top, F16), (BATCH, 3, 1))), axes=(1,))
    shares = np.exp(t[x] @ t[router].T)
    chosen = np.argsort(-shares)[:, :3]
    shares = np.take_along_axis(shares / shares.sum(1, keepdims=True), chosen, 1)
    t.expected[out] = np.einsum("rc,rcnk,rk->rn", shares, t[weight][chosen], t[x])[:, None]
    return t


def low_bit(kernel: str, format: str, dtype: DType) -> Trial:
    t = Trial(dtype, [kernel], batch=(5, 8) if kernel == "gemv" else (139, 150))
    x, (weight, numbers) = t.noise(BATCH, 1, 384), _packed(t, format, 43, 384)
    t.expected[t.op("linear", x, weight, None)] = t[x] @ numbers.T
    return t


def low_bit_engine(format: str) -> Trial:
    """TensorRT rounds the input too. Here the format holds it exactly, with its largest value in every block."""
    t, largest = Trial(BF16, [], tokens=(139, 150)), FORMATS[format].largest
    numbers = t.random.choice([-6, -3, -1.5, -0.5, 0, 1, 2, 4], (1, 139, 384))
    numbers[..., ::NVFP4_GROUP] = largest
    x, (weight, matrix) = t.given(numbers, BF16, (1, TOKENS, 384)), _packed(t, format, 48, 384, quantize_inputs=True)
    t.expected[t.op("linear", x, weight, None)] = t[x] @ matrix.T
    return t


def image_convolution() -> Trial:
    t = Trial(BF16, [])
    x, weight = t.noise(2, 16, 19, 21), t.noise(24, 16, 3, 3, role="weight", scale=1 / 12)
    how = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
    patches = np.lib.stride_tricks.sliding_window_view(t[x], (3, 3), (2, 3))
    t.expected[t.op("conv", x, weight, shape=(2, 24, 17, 19), **how)] = np.einsum(
        "bchwij,ncij->bnhw", patches, t[weight]
    )
    return t


def _packed(t: Trial, format: str, rows: int, inner: int, quantize_inputs: bool = False) -> tuple[Value, Array]:
    """A matrix as `edgellm.ir.packing` lays it out, and its numbers."""

    def words(octets: Array) -> Value:
        return t.given(np.ascontiguousarray(octets).view(np.int32), I32, role="weight")

    group = {"int4": 32, "nvfp4": NVFP4_GROUP, "mxfp4": MXFP4_GROUP}.get(format, 0)
    scales = zeros = None
    if format == "fp8":
        octets = (40 * t.random.standard_normal((rows, inner))).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
        numbers = octets.astype(np.float64)
    elif format == "int8":
        octets = t.random.integers(0, 256, (rows, inner), np.uint8)
        numbers = octets - 128.0
    else:
        codes = t.random.integers(0, 16, (rows, inner), np.uint8)
        octets, sizes = codes[:, ::2] | codes[:, 1::2] << 4, t.random.uniform(0.2, 2, (rows, inner // group))
        if format == "int4":
            middles = t.random.integers(0, 16, sizes.shape, np.uint8)
            scales, zeros = t.given(sizes, F16, role="weight"), words(middles)
            numbers = (codes.astype(np.float64) - middles.repeat(group, 1)) * t[scales].repeat(group, 1)
        else:
            low_bit = sizes.astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
            scales = words(low_bit)
            numbers = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * low_bit.astype(float).repeat(group, 1)
    factors = t.given(t.random.uniform(0.5, 1.5, (rows, 1)) / np.linalg.norm(numbers[0]), F32, role="weight")
    how = {"format": format, "group": group, "inner": inner, "dtype": t.dtype, "quantize_inputs": quantize_inputs}
    return t.op("dequantize", words(octets), scales, zeros, factors, **how), numbers * t[factors]


def adapted(kernel: str) -> Trial:
    """Two projections in one GEMM. Rows have either of two adapters, or none."""
    t = Trial(BF16, ["lora_shrink", kernel], batch=(5, 8) if kernel == "gemv" else (11, 16))
    x, weight, a, b = t.noise(BATCH, 1, 264), t.matrix(43, 264), t.matrix(2, 16, 264), t.matrix(2, 43, 8)
    adapter = t.given(entries := np.arange(t.sizes["batch"]) % 3, I32, (BATCH,))
    shrunk = t.op("lora_shrink", x, a, adapter)
    out = t.op("lora_expand", t.op("linear", x, weight, None), shrunk, b, adapter, widths=(30, 13))
    updates = np.concatenate([t[b][:, :30] @ t[a][:, :8], t[b][:, 30:] @ t[a][:, 8:]], 1)
    t.expected[out] = t[x] @ (t[weight] + np.stack([0 * t[weight], *updates]))[entries].transpose(0, 2, 1)
    return t


def attention(dtype: DType, decode: bool) -> Trial:
    """Prefill of one sequence, or one step of an uneven batch."""
    t = Trial(dtype, ["attention"], batch=(3, 3)) if decode else Trial(dtype, ["rope", "attention"], tokens=(37, 40))
    joined = t.noise(*((BATCH, 1) if decode else (1, TOKENS)), (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
    t.expected = _attend(t, joined, t[joined])
    return t


def attention_block(dtype: DType) -> Trial:
    """TensorRT's GEMMs around our kernels, with caches that are written in place."""
    t, width = Trial(dtype, ["rope", "attention"], tokens=(37, 40)), HEADS * HEAD_SIZE
    x, into, back = t.noise(1, TOKENS, 64), t.matrix(width + 2 * KV_HEADS * HEAD_SIZE, 64), t.matrix(64, width)
    (mixed, numbers), *caches = _attend(t, t.op("linear", x, into, None), t.rounded(t[x] @ t[into].T)).items()
    out = t.op("linear", t.reshape(mixed, (1, TOKENS, width)), back, None)
    t.expected = {out: t.rounded(numbers).reshape(1, -1, width) @ t[back].T, **dict(caches)}
    t.limit *= 3  # one for each GEMM, and one for attention
    return t


def _attend(t: Trial, joined: Value, numbers: Array) -> dict[Value, Array]:
    """The result and the two caches, from the queries, keys and values in one tensor."""
    (batch, tokens, _), (sequences, count, _) = joined.shape, numbers.shape
    pasts, spans = [150, 0, 37][:sequences], ((0, HEADS), (HEADS, KV_HEADS), (HEADS + KV_HEADS, KV_HEADS))
    past, angles = t.given(pasts, I32, (batch,)), np.tile(t.random.uniform(0, 6, (sequences, count, HEAD_SIZE // 2)), 2)
    cos, sin = (t.given(part(angles), F32, (batch, tokens, HEAD_SIZE)) for part in (np.cos, np.sin))
    old = [t.noise(batch, KV_HEADS, CAPACITY, HEAD_SIZE, role="cache") for _ in range(2)]
    q, k, v = (
        t.reshape(t.slice(joined, 2, first * HEAD_SIZE, n * HEAD_SIZE), (batch, tokens, n, HEAD_SIZE))
        for first, n in spans
    )
    q, k = (t.op("rope", x, cos, sin, interleaved=False) for x in (q, k))
    caches = [t.op("kv_update", cache, new, past) for cache, new in zip(old, (k, v), strict=True)]
    out = t.op("attention", q, *caches, past, None, scale=0.125, softcap=0.0, window=0, chunk=0)

    heads = numbers.reshape(sequences, count, -1, HEAD_SIZE)
    low, high = np.split(heads, 2, -1)
    turned = t.rounded(heads * t[cos][:, :, None] + np.concatenate([-high, low], -1) * t[sin][:, :, None])
    keys, values, results = t[old[0]], t[old[1]], []
    for n, start in enumerate(pasts):
        keys[n, :, start : start + count] = turned[n, :, HEADS:-KV_HEADS].swapaxes(0, 1)
        values[n, :, start : start + count] = heads[n, :, -KV_HEADS:].swapaxes(0, 1)
        scores = np.einsum("shd,htd->hst", turned[n, :, :HEADS], keys[n].repeat(HEADS // KV_HEADS, 0)) * 0.125
        shares = np.exp(scores) * (np.arange(CAPACITY) <= start + np.arange(count)[:, None])
        shares /= shares.sum(-1, keepdims=True)
        results.append(np.einsum("hst,htd->shd", shares, values[n].repeat(HEADS // KV_HEADS, 0)))
    return {out: np.stack(results), caches[0]: keys, caches[1]: values}


def convolution() -> Trial:
    t = Trial(BF16, ["causal_conv"], tokens=(35, 40))
    x, weight, state = t.noise(1, TOKENS, 150), t.matrix(150, 4), t.noise(1, 3, 150, role="recurrent")
    out, kept = t.node("causal_conv", x, weight, None, state, t.given([35], I32), silu=True).outputs
    history = np.concatenate([t[state], t[x]], 1)
    sums = np.sum([history[:, n : n + 35] * t[weight][:, n] for n in range(4)], 0)
    t.expected = {out: _silu(sums), kept: history[:, -3:]}
    return t


def delta_rule(kernel: str) -> Trial:
    decode, channels = kernel == "delta_step", (128,) * (kernel == "delta_scan")
    t = Trial(BF16, [kernel], batch=(3, 3)) if decode else Trial(BF16, [kernel], tokens=(45, 70))
    (batch, tokens), sizes = ((BATCH, 1), (3, 1, 4)) if decode else ((1, TOKENS), (1, 45, 4))
    q, k, v = (t.noise(batch, tokens, heads, 128) for heads in (2, 2, 4))
    decay = t.given(-0.2 * t.random.random((*sizes, *channels)), F32, (batch, tokens, 4, *channels))
    beta = t.given(t.random.random(sizes), F32, (batch, tokens, 4))
    state = t.noise(batch, 4, 128, 128, role="recurrent", scale=0.3, dtype=F32)
    count = t.given([sizes[1]] * sizes[0], I32, (batch,))
    out, kept = t.node("gated_delta_rule", q, k, v, decay, beta, state, count, l2norm=True).outputs

    queries, keys = ((x / np.sqrt(np.sum(x**2, -1, keepdims=True) + 1e-6)).repeat(2, 2) for x in (t[q], t[k]))
    memory, results = t[state], []
    for n in range(sizes[1]):
        memory *= np.exp(t[decay][:, n].reshape(sizes[0], 4, -1, 1))
        delta = t[beta][:, n, :, None] * (t[v][:, n] - np.einsum("bhkv,bhk->bhv", memory, keys[:, n]))
        memory += keys[:, n, :, :, None] * delta[:, :, None]
        results.append(np.einsum("bhkv,bhk->bhv", memory, queries[:, n]) * 128**-0.5)
    t.expected = {out: np.stack(results, 1), kept: memory}
    return t


def selective_scan() -> Trial:
    t = Trial(BF16, ["selective_scan"], tokens=(21, 40))
    x, step = t.noise(1, TOKENS, 4, 24), t.noise(1, TOKENS, 4)
    write, read = (t.noise(1, TOKENS, 2, 128) for _ in range(2))
    rate = t.given(-t.random.random((4, 1)), F32, role="weight")
    bias, skip = (t.noise(4, role="weight", dtype=F32) for _ in range(2))
    state = t.noise(1, 4, 24, 128, role="recurrent", dtype=F32)
    operands = x, step, write, read, rate, bias, skip, state, t.given([21], I32)
    out, kept = t.node("selective_scan", *operands, low=0.0, high=1.5).outputs

    sizes = np.logaddexp(0, t[step] + t[bias]).clip(0, 1.5)[..., None]
    memory, results = t[state], []
    for n in range(21):
        added = np.einsum("bhp,bhn->bhpn", sizes[:, n] * t[x][:, n], t[write][:, n].repeat(2, 1))
        memory = np.exp(sizes[:, n] * t[rate])[..., None] * memory + added
        results.append(np.einsum("bhpn,bhn->bhp", memory, t[read][:, n].repeat(2, 1)) + t[skip][:, None] * t[x][:, n])
    t.expected = {out: np.stack(results, 1), kept: memory}
    return t
