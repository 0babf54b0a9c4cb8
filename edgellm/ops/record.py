"""The record that describes a fused op. The type checker, the passes, the CPU reference and the tracer all read it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgellm.errors import CompilerError
from edgellm.ir import Node, TensorType, Value
from edgellm.ir.ops import RULES, rule
from edgellm.ops.fusion import Fusion, Scope

Matcher = Callable[[Node, Scope], list[Fusion]]


class State(NamedTuple):
    """The state that an op updates in place, by position among its operands and results."""

    operand: int
    result: int
    # Only for a recurrent op: the operand that counts the real tokens. The op must then take the attribute `history`.
    count_operand: int | None = None


class TorchOp(NamedTuple):
    """`torch.ops.edgellm.<name>`, which a tracing hook calls. It translates to the IR op with the same arguments."""

    schema: str  # without the name: operands, then attributes as keywords
    fake: Callable[..., Any]  # gives empty tensors shaped as the results


@dataclass(frozen=True)
class FusedOp:
    """The first three functions take the node's operands by position and its attributes by keyword."""

    name: str
    type_rule: Callable[..., TensorType | Sequence[TensorType]]
    reference: Callable[..., Any]  # in torch: the op's meaning
    # In plain ops, with a `Rewriter` first, for where no kernel takes the op. None if it has a TensorRT converter.
    plain_form: Callable[..., Value | Sequence[Value]] | None
    # Is offered every node, since a fusion may end after the op. It returns the kernels that end there, if any.
    match_kernel: Matcher | None = None
    state: State | None = None
    torch_op: TorchOp | None = None  # None if only passes and ATen translations make the op
    summary: Callable[[Node], str] | None = None  # for `inspect`, if the op gives a layer its character
    match_between: Matcher | None = None  # as `match_kernel`, for small work, and only between our own GEMMs


FUSED: dict[str, FusedOp] = {}


def define(op: FusedOp) -> None:
    if op.name in RULES:
        raise CompilerError(f"The op {op.name} is defined twice.")
    FUSED[op.name] = op
    rule(op.name, updates={op.state.result: op.state.operand} if op.state else None)(op.type_rule)


def recurrent_state(node: Node) -> State | None:
    """Where a recurrent op has its state. Unlike a KV cache, that cannot be cut back to a prefix."""
    state = FUSED[node.op].state if node.op in FUSED else None
    return state if state and state.count_operand is not None else None
