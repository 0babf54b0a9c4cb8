"""Finds rotary embeddings. The angles stay as the model computes them, so every kind of scaling carries over."""

from __future__ import annotations

from edgellm.ir import Module, Node, Value
from edgellm.ir.match import Captures, last_axis_slice, matches, uncast
from edgellm.ir.rewrite import Rewriter, rewrite_module
from edgellm.ops.fusion import unshaped

_SWAP_HEADS = (0, 2, 1, 3)
_TURNS = {
    False: ("cat", ("neg", "second"), "first"),
    True: ("reshape", ("cat", ("reshape", ("neg", "second")), ("reshape", "first"))),
}
_BY_HALVES = (
    "cat",
    ("sub", ("mul", "first", "cos"), ("mul", "second", "sin")),
    ("add", ("mul", "second", "cos"), ("mul", "first", "sin")),
)


def fuse_rope(module: Module) -> int:
    return sum(rewrite_module(module, rule) for rule in (_partial, _whole, _by_halves))


def _by_halves(b: Rewriter, node: Node) -> Value | None:
    """Each half of a head is computed on its own, from angles half as wide."""
    if node.op != "cat" or node.output.rank != 4 or node.attrs["axis"] != 3:
        return None
    for found in matches(_BY_HALVES, node.output):
        cos, sin, cuts = found["cos"], found["sin"], [last_axis_slice(found[name]) for name in ("first", "second")]
        x, half = uncast(cuts[0][0]) if cuts[0] else None, node[0].dim(3)
        halves = [cut and (uncast(cut[0]), *cut[1:]) for cut in cuts] == [(x, 0, half, 1), (x, half, half, 1)]
        if x and halves and x.shape == node.output.shape and cos.type == sin.type and cos.shape[-1:] == (half,):
            return _emit(b, node, x, {"cos": _twice(b, cos), "sin": _twice(b, sin)}, False)
    return None


def _twice(b: Rewriter, angles: Value) -> Value:
    """Joined to themselves in the module that made them, so that no layer does it again."""
    made, inside = unshaped(angles), b.module
    b.module = made.node.module if made.producer else inside
    joined = b.cat([b.reshape(made, angles.shape)] * 2, -1)
    b.module = inside
    return joined


def _whole(b: Rewriter, node: Node) -> Value | None:
    rotation = _rotation(node.output) if node.op == "add" else None
    return rotation and _emit(b, node, rotation[0]["x"], *rotation)


def _partial(b: Rewriter, node: Node) -> Value | None:
    """A rotation of the start of each head, joined to the rest."""
    if node.op != "cat" or len(node.inputs) != 2 or node.attrs["axis"] != 3 or not (rotation := _rotation(node[0])):
        return None
    start, rest = last_axis_slice(rotation[0]["x"]), last_axis_slice(uncast(node[1]))
    if start is None or start[0].shape != node.output.shape:
        return None
    whole, size = start[0], start[2]
    if start != (whole, 0, size, 1) or rest != (whole, size, whole.dim(3) - size, 1):
        return None
    return _emit(b, node, whole, *rotation)


def _rotation(value: Value) -> tuple[Captures, bool] | None:
    """x, cos and sin, and whether the pairs are interleaved."""
    for interleaved, turn in _TURNS.items():
        for found in matches(("add", ("mul", "x", "cos"), ("mul", "turned", "sin")), value):
            x, cos, sin, turned = (found[name] for name in ("x", "cos", "sin", "turned"))
            if value.rank != 4 or not x.shape == turned.shape == value.shape or cos.type != sin.type:
                continue
            for halves in matches(turn, turned):
                if _is_turn(x, turned, halves, interleaved) and cos.shape[-1:] == x.shape[-1:]:
                    return found, interleaved
    return None


def _is_turn(x: Value, turned: Value, halves: Captures, interleaved: bool) -> bool:
    joined = uncast(turned.node[0]) if interleaved else turned
    half = x.dim(3) // 2
    expected = [(0, half, 2), (1, half, 2)] if interleaved else [(0, half, 1), (half, half, 1)]
    slices = [last_axis_slice(halves[name]) for name in ("first", "second")]
    return (
        joined.node.attrs["axis"] == joined.rank - 1
        and (not interleaved or joined.shape[-1] == 2)
        and [cut and (uncast(cut[0]), *cut[1:]) for cut in slices] == [(x, *bounds) for bounds in expected]
    )


def _emit(b: Rewriter, node: Node, x: Value, found: Captures, interleaved: bool) -> Value | None:
    batch, first, second, size = (1, 1, 1, *found["cos"].shape)[-4:]
    heads_first = first == 1 and second == x.shape[2]
    if not heads_first and (first, second) != (x.shape[1], 1):
        return None
    order = _SWAP_HEADS if heads_first else range(4)
    cos, sin = (b.reshape(found[name], (batch, first * second, size)) for name in ("cos", "sin"))
    rotated = b.op("rope", b.permute(x, order), cos, sin, interleaved=interleaved)
    return b.permute(b.cast(rotated, node.output.dtype), order)
