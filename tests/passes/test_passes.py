"""Each rewrite fires, keeps the numbers, and leaves a near miss alone."""

import math

import numpy as np
import pytest
import tiny
from harness import F32, I32, TOKENS, Case, evaluate

from edgellm.api.pipeline import analyse
from edgellm.base.options import Options
from edgellm.base.targets import TARGETS
from edgellm.frontend.source import Source
from edgellm.passes import run_passes
from edgellm.passes.activations import fuse_activations
from edgellm.passes.attention import fuse_attention
from edgellm.passes.delta_rule import fuse_head_repeat
from edgellm.passes.fold import fold_constants
from edgellm.passes.group import group_layers
from edgellm.passes.norms import fuse_norms
from edgellm.passes.partition import partition
from edgellm.passes.rope import fuse_rope
from edgellm.passes.siblings import fuse_siblings
from edgellm.passes.simplify import simplify

SIZES = {"tokens": 5}
FITS = pytest.mark.parametrize("fits", [True, False], ids=["match", "near miss"])


def rewritten(step, case, *outputs):
    """The graph after the pass, which must compute what it did before."""
    module, arrays = case.module_of(*outputs), case.arrays(SIZES)
    expected = evaluate(module.graphs["main"], arrays, SIZES)
    run_passes(module, [step])
    for out, wanted in zip(evaluate(module.graphs["main"], arrays, SIZES), expected, strict=True):
        assert tiny.error(out, wanted) < 1e-6
    return module.graphs["main"]


def ops(graph):
    return [node.op for node in graph.nodes]


@FITS
def test_rms_norm(fits):
    c = Case(tokens=8)
    x = c.input(F32, TOKENS, 6)
    normed = c.mul(x, c.op("rsqrt", c.add(c.reduce("mean", c.mul(x, x), 1 if fits else 0), 1e-2)))
    assert (ops(rewritten(fuse_norms, c, c.mul(c.weight(F32, 6), normed))) == ["rms_norm"]) == fits


@FITS
def test_gelu(fits):
    c = Case()
    x = c.input(F32, 20)
    out = c.mul(c.mul(x, 0.5), c.add(c.op("erf", c.binary("div", x, math.sqrt(2) if fits else 1.41)), 1.0))
    assert (ops(rewritten(fuse_activations, c, out)) == ["gelu"]) == fits


@FITS
def test_softplus(fits):
    c = Case()
    x = c.input(F32, 20)
    out = c.where(c.binary("gt", x, 20.0 if fits else 1.0), x, c.op("log", c.add(c.op("exp", x), 1.0)))
    assert (ops(rewritten(fuse_activations, c, out)) == ["softplus"]) == fits


@FITS
def test_neighbouring_slices_are_rejoined(fits):
    c = Case()
    x = c.input(F32, 3, 20)
    out = c.cat([c.slice(x, 1, 2, 4), c.slice(x, 1, 6 if fits else 7, 5)], 1)
    assert (ops(rewritten(simplify, c, out)) == ["slice"]) == fits


@FITS
def test_a_chain_of_reductions_over_alternating_axes_is_cut_into_engines(fits):
    c = Case()
    x = c.op("exp", c.input(F32, 2, 4, 4))
    for turn in range(10):
        x = c.binary("div", x, c.reduce("sum", x, 1 + turn % 2 * fits))
    assert ops(rewritten(partition, c, x)) == ["engine"] * (3 if fits else 1)


@FITS
def test_rope(fits):
    c = Case(tokens=8)
    x, cos, sin = c.input(F32, 1, 3, TOKENS, 8), c.input(F32, 1, 1, TOKENS, 8), c.input(F32, 1, 1, TOKENS, 8)
    first, second = (c.slice(x, 3, start, 4) for start in ((0, 4) if fits else (4, 0)))
    out = c.add(c.mul(x, cos), c.mul(c.cat([c.op("neg", second), first], 3), sin))
    assert ("rope" in ops(rewritten(fuse_rope, c, out))) == fits


@FITS
def test_rope_by_halves(fits):
    c = Case(tokens=8)
    x, cos, sin = c.input(F32, 1, 3, TOKENS, 8), c.input(F32, 1, 1, TOKENS, 4), c.input(F32, 1, 1, TOKENS, 4)
    a, b = (c.slice(x, 3, start, 4) for start in ((0, 4) if fits else (4, 0)))
    out = c.cat([c.sub(c.mul(a, cos), c.mul(b, sin)), c.add(c.mul(b, cos), c.mul(a, sin))], 3)
    assert ("rope" in ops(rewritten(fuse_rope, c, out))) == fits


@FITS
def test_attention_written_out_with_repeated_heads(fits):
    c = Case(tokens=8)
    q, past = c.input(F32, 1, 4, TOKENS, 8), c.input(I32, 1, values=[6])
    k, v = (c.repeat_interleave(c.input(F32, 1, 2, 16, 8), 1, 2) for _ in range(2))
    visible = c.op("causal_mask", past, tokens=TOKENS, capacity=16, window=4, chunk=0)
    mask = c.where(visible, c.constant(0, F32), -1e30 if fits else -3.0)
    scores = c.add(c.mul(c.matmul(q, c.transpose(k)), 0.3), mask)
    graph = rewritten(fuse_attention, c, c.matmul(c.op("softmax", scores, axis=3), v))
    assert [(n.attrs["window"], n[1].dim(1)) for n in graph.nodes if n.op == "attention"] == [(4, 2)] * fits


@FITS
def test_head_repeat_before_the_delta_rule(fits):
    c = Case(tokens=8)
    q, k = (c.input(F32, 1, TOKENS, 2, 4) for _ in range(2))
    q, k = (c.repeat_interleave(x, 2, 3) if fits else c.cat([x] * 3, 2) for x in (q, k))
    gates = [c.input(F32, 1, TOKENS, 6, values=[value]) for value in (-0.1, 0.5)]
    rest = c.input(F32, 1, TOKENS, 6, 4), *gates, c.input(F32, 1, 6, 4, 4), c.input(I32, 1, values=[5])
    graph = rewritten(fuse_head_repeat, c, *c.node("gated_delta_rule", q, k, *rest, l2norm=True).outputs)
    assert graph.nodes[-1][0].dim(2) == (2 if fits else 6)


@FITS
def test_sibling_projections(fits):
    c = Case(tokens=8)
    x, outputs = c.input(F32, TOKENS, 8), []
    for path, bias in (("attention.q", True), ("attention.k" if fits else "mlp.up", False)):
        c.module = path
        outputs.append(c.op("linear", x, c.weight(F32, 4, 8), c.weight(F32, 4) if bias else None))
    assert ops(rewritten(fuse_siblings, c, *outputs)).count("linear") == (1 if fits else 2)


@FITS
def test_layers_share_a_group_only_if_their_shapes_agree(fits):
    c = Case(tokens=8)
    x = c.input(F32, TOKENS, 8)
    for layer, inner in enumerate((4, 4 if fits else 6, 4)):
        c.module = f"layers.{layer}.mlp"
        x = c.op("linear", c.op("linear", x, c.weight(F32, inner, 8), None), c.weight(F32, 8, inner), None)

    def group(module):
        module.graphs["body"] = module.graphs["main"]
        return group_layers(module)

    assert len({node.attrs["graph"] for node in rewritten(group, c, x).nodes}) == (1 if fits else 2)


def test_folding_takes_work_on_weights_but_never_makes_them_larger():
    c = Case()
    gain, x = c.add(c.weight(F32, 512), 1.0), c.input(F32, 512, 512)
    module = c.module_of(c.mul(c.mul(x, gain), c.expand(c.weight(F32, 512), x.shape)))
    assert fold_constants(module) == 1
    assert ops(module.graphs["main"]) == ["mul", "expand", "mul"]


def planned(name, **options):
    source = Source(tiny.model(name), Options(max_context=512, prefill_chunk=32, **options))
    return analyse(source, TARGETS["sm110"], lambda _: None).plan


def decode_steps(plan, layer):
    nodes = (node for node in plan.programs["decode"].nodes if node.module.startswith(f"model.layers.{layer}"))
    return [str(node.attrs.get("launch", node.op)) for node in nodes if node.op != "reshape"]


def test_a_dense_layer_decodes_in_six_kernels():
    assert decode_steps(planned("qwen3"), 1) == ["gemv", "attention", "gemv", "gemv", "gemv"]


def test_a_gated_deltanet_layer_decodes_in_six_kernels_and_keeps_its_own_key_heads():
    plan = planned("qwen3.5", dtype="bfloat16")
    assert decode_steps(plan, 1) == ["gemv", "causal_conv", "delta_step", "gemv", "gemv", "gemv"]
    (rule,) = (node for group in plan.groups for node in group.nodes if node.op == "gated_delta_rule")
    assert (rule[0].dim(2), rule[5].dtype) == (2, F32)


def test_each_group_has_its_own_state_and_sliding_layers_a_ring():
    plan = planned("gemma4")
    assert [len(calls) for calls in plan.groups.values()] == [2, 2]
    assert [plan.states[f"{n}.keys"].shape for n in (0, 1)] == [(1, 2, 12 + 31, 16), (1, 1, 512, 32)]


def test_layers_that_share_kv_own_no_state():
    assert sorted(planned("gemma4-shared").states) == ["0.keys", "0.values", "1.keys", "1.values"]


def test_without_kernels_a_program_holds_only_engines():
    plan = planned("qwen3.5-moe", kernels="none")
    assert not plan.launches
    assert np.isin([node.op for node in plan.programs["decode"].nodes], ["engine", "store", "reshape"]).all()
