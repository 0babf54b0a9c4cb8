"""Each plain op through TensorRT: a real build, and its numbers at the ends and the middle of a profile."""

from contextlib import closing

import numpy as np
import pytest
from emulator.device import TARGET
from emulator.driver import GPU, Driver
from harness import BATCH, BF16, BOOL, F16, F32, I32, I64, TOKENS, Case, check

from edgellm.base.artifacts import Artifacts
from edgellm.ir import ops
from edgellm.ir.sizes import apply
from edgellm.lowering.build import build_engine, lower
from edgellm.lowering.converters import CONVERTERS
from edgellm.lowering.library import find_tensorrt
from edgellm.ops import FUSED
from edgellm.runtime.gpu.device import Device

SIZES = [{"batch": 1, "tokens": 1}, {"batch": 2, "tokens": 5}, {"batch": 3, "tokens": 9}]


def run(device, case, *outputs):
    """Returns the ops that it covered."""
    program = check(device, case, *outputs, at=SIZES, kernels="none")
    networks = [node.attrs["graph"] for node in program.nodes if node.op == "engine"]
    for network in networks:
        assert build_engine(network, find_tensorrt(gpu_present=False), TARGET, on_gpu=False)
    return {node.op for network in networks for node in network.nodes}


def new(dtype, **how):
    case = Case(batch=3, tokens=9)
    return case, case.input(dtype, BATCH, TOKENS, 8, **how)


def between(low, high):
    return lambda rng, shape: rng.integers(low, high, shape)


def unary(dtype):
    c, x = new(dtype, scale=2)
    positive = c.add(c.op("abs", x), 0.25)
    domains = dict.fromkeys(("log", "sqrt", "rsqrt", "reciprocal"), positive) | {"acosh": c.add(positive, 1)}
    domains |= dict.fromkeys(("tan", "asin", "acos", "atanh"), c.input(dtype, 9, values=np.linspace(-0.9, 0.9, 9)))
    outputs = [c.op(op, domains.get(op, x)) for op in ops.UNARY]
    odd = c.input(dtype, 4, values=[np.nan, np.inf, -np.inf, 1])
    return c, *outputs, c.op("isnan", odd), c.op("isinf", odd)


def binary(dtype):
    c, x = new(dtype, values=between(1, 40))
    y = c.input(dtype, TOKENS, 1, values=[2, -3, 1])
    outputs = [c.op(op, x, y) for op in (*ops.ARITHMETIC, *ops.COMPARISONS) if dtype.is_float or op != "pow"]
    a, b = c.binary("gt", x, 20), c.binary("lt", y, 2)
    outputs += [c.op(op, a, b) for op in ops.LOGICAL]
    return c, *outputs, c.where(c.op("logical_not", b), x, 7), c.cast(a, dtype), c.cast(x, F32 if dtype is I32 else I32)


def rearranging(dtype):
    c, x = new(dtype, values=between(0, 2 if dtype is BOOL else 99))
    turned = c.permute(x, (2, 0, 1))
    return (
        c,
        turned,
        c.permute(c.reshape(turned, (2, 4 * BATCH, TOKENS)), (1, 0, 2)),
        c.expand(c.slice(x, 2, 3, 1), (2, BATCH, TOKENS, 5)),
        c.slice(x, 2, 1, 3, 2),
        c.slice(x, 1, TOKENS - 1, 1),
        c.cat([x, c.slice(x, 1, 0, 1)], 1),
    )


def reducing(dtype):
    c, x = new(dtype)
    distinct = c.input(dtype, BATCH, 16, values=lambda rng, shape: rng.permutation(np.prod(shape)).reshape(shape))
    outputs = [c.op(op, x, axes=(2,)) for op in ops.REDUCTIONS] + [c.op("sum", x, axes=(0, 1))]
    outputs += [c.op(op, x, axis=axis) for op in ("softmax", "cumsum") for axis in (1, 2)]
    for largest, source in ((True, distinct), (False, c.reshape(c.slice(distinct, 0, 0, 1), (16,)))):
        outputs += c.node("topk", source, k=3, axis=source.rank - 1, largest=largest).outputs
    return c, *outputs


def indexing(dtype):
    c, x = new(dtype)
    index = c.input(I64, BATCH, TOKENS, 3, values=[5, 0, 2, 7, 1, 6])
    picked = c.op("gather", x, index, axis=2)
    scattered = c.op("scatter", x, index, c.op("neg", picked), axis=2)
    return c, c.op("index_select", c.weight(dtype, 8, 4), index, axis=0), picked, scattered


def products(dtype):
    c, x = new(dtype)
    weight, bias = c.weight(dtype, 24, 8), c.weight(dtype, 24)
    vector = c.op("linear", c.input(dtype, 8), weight, None)
    return c, c.op("linear", x, weight, bias), c.matmul(x, c.transpose(x)), c.matmul(x, c.input(dtype, 8, 5)), vector


def convolutions(dtype):
    """Dense, grouped and depthwise."""
    c = Case(batch=3, tokens=9)
    x, shape = c.input(dtype, BATCH, 6, TOKENS, 8), (BATCH, 6, apply("floordiv", TOKENS + 1, 2), 6)
    how = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "shape": shape}
    outputs = [c.op("conv", x, c.weight(dtype, 6, 6 // groups, 3, 2), groups=groups, **how) for groups in (1, 2, 6)]
    return c, *outputs, c.iota(apply("min", apply("max", TOKENS, 2), 2 * apply("floordiv", TOKENS, BATCH)))


def counting(dtype):
    c, x = new(dtype, values=between(-9, 9))
    steps = c.add(c.iota(TOKENS), c.size(2 * BATCH * TOKENS + 1))
    return c, steps, c.op("cumsum", x, axis=1), c.reduce("sum", x), c.remainder(x, 4), c.op("abs", x)


def looping(dtype):
    c = Case(batch=3, tokens=9)
    x, h, cell = c.input(dtype, TOKENS, BATCH, 32), c.input(dtype, BATCH, 4), c.input(dtype, BATCH, 8)
    weights = c.weight(dtype, 32, 4), c.weight(dtype, 32), c.weight(dtype, 4, 8)
    return c, *c.node("rnn", x, h, cell, *weights, cell="lstm").outputs


FAMILIES = [
    (looping, F16),
    *(
        (family, dtype)
        for family in (unary, binary, reducing, indexing, products, convolutions)
        for dtype in (F32, F16, BF16)
    ),
    *((family, dtype) for family in (binary, counting) for dtype in (I32, I64)),
    *((rearranging, dtype) for dtype in (F32, BF16, I64, BOOL)),
]


@pytest.mark.parametrize(("family", "dtype"), FAMILIES, ids=lambda x: getattr(x, "__name__", None) or repr(x))
def test_converter_keeps_the_numbers(device, family, dtype):
    assert run(device, *family(dtype))


def test_a_loop_of_varying_length_runs_outside_a_graph(monkeypatch, tmp_path):
    """On the real runtime, which captures every other engine."""
    Driver().install(monkeypatch)
    with closing(Device(GPU, Artifacts([tmp_path]))) as device, device.current():
        assert device.target.dependent_launch
        assert run(device, *looping(F16))


def test_every_op_has_a_converter_or_a_plain_form_and_every_converter_a_case():
    forms = {op.name for op in FUSED.values() if op.plain_form}
    planned = {"call", "engine", "kernel", "sort_choices", "store", "store_slots"}  # only a plan's passes make them
    assert CONVERTERS.keys() | forms | planned == ops.RULES.keys()
    elsewhere = {"quantized_linear"}  # in kernels/test_packed.py
    assert {node.op for family, dtype in FAMILIES for node in family(dtype)[0].nodes} == CONVERTERS.keys() - elsewhere


def test_angles_are_right_at_the_last_position_of_a_long_context(device):
    c, x = new(F32, values=lambda rng, shape: rng.uniform(2e5, 262_144, shape))
    assert run(device, c, c.op("sin", x), c.op("cos", x))


def test_softplus_is_right_in_both_tails(device):
    c, x = new(F32, values=lambda rng, shape: rng.uniform(-16, -3, shape))
    assert run(device, c, c.op("log", c.op("softplus", x)), c.op("softplus", c.mul(x, -10)))


def test_a_float16_norm_survives_large_activations(device):
    c, x = new(F16, scale=1e4)
    assert run(device, c, *(c.op(op, x, None, None, eps=1e-6, dtype=F16) for op in ("rms_norm", "layer_norm")))


def test_layer_names_carry_the_module_path():
    c, x = new(F32)
    c.module = "model.layers.0.mlp"
    network = lower(c.module_of(c.op("silu", x)).graphs["main"], find_tensorrt(gpu_present=False), TARGET).definition
    assert all(network.get_layer(n).name.startswith("model.layers.0.mlp/silu") for n in range(network.num_layers))
