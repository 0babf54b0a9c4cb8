"""Lowers a graph to a strongly typed network, and builds its engine."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from edgellm.base.targets import Target
from edgellm.errors import CompilerError
from edgellm.ir import Graph, Node
from edgellm.ir.ops import in_place
from edgellm.ir.printer import fingerprint
from edgellm.kernels.nvrtc import cubin_key
from edgellm.lowering import rnn  # noqa: F401 (it registers its converter)
from edgellm.lowering.converters import convert
from edgellm.lowering.library import TensorRT
from edgellm.lowering.network import Network, Tensor
from edgellm.lowering.packed_qkv import gather_slice, packed_slices
from edgellm.lowering.quantized_linear import low_bit_types
from edgellm.lowering.timings import keeping_timings
from edgellm.passes.profiles import profile_of
from edgellm.plugins.binding import plugin_class, register
from edgellm.plugins.call import KernelCall

WORKSPACE_SHARE = 4  # on a board, TensorRT may take one part in this many of the memory


def input_name(index: int) -> str:
    return f"input{index}"


def output_name(index: int) -> str:
    return f"output{index}"


@dataclass(frozen=True)
class Standalone:
    """Makes the weights constants, and gives the other tensors their own names."""

    weights: Callable[[], Mapping[str, Any]]
    outputs: Sequence[str]


def with_constants(graph: Graph, weights: Mapping[str, Any]) -> Standalone:
    """For an engine that our own runtime loads. The graph's other inputs get the names that it binds them by."""
    for n, value in enumerate(graph.inputs):
        if value.role != "weight":
            value.name = input_name(n)
    used = {value.name: weights[value.name] for value in graph.inputs if value.role == "weight"}
    return Standalone(partial(dict, used), [output_name(n) for n in range(len(graph.outputs))])


def lower(graph: Graph, tensorrt: TensorRT, target: Target, standalone: Standalone | None = None) -> Network:
    network, weights = Network(tensorrt, graph.largest), standalone.weights() if standalone else {}
    network.definition.name = graph.name
    tensors, low_bit = {}, low_bit_types(graph, tensorrt.api)
    for n, value in enumerate(graph.inputs):
        if standalone and value.role == "weight":
            tensors[value] = network.constant(weights[value.name], value.dtype)
        elif value in low_bit:
            tensors[value] = network.definition.add_input(input_name(n), *low_bit[value])
        else:
            tensors[value] = network.input(value.name if standalone else input_name(n), value)
    packed = packed_slices(graph) if standalone else set()
    for node in graph.nodes:
        network.scope, operands = f"{node.module}/{node.op}", [value and tensors[value] for value in node.operands]
        if node.op == "kernel":
            results = _plugin(network, node, operands, target)
        else:
            results = [gather_slice(network, node, *operands)] if node in packed else convert(network, node, operands)
        tensors.update(zip(node.outputs, results, strict=True))
    written = in_place(graph)  # these are in their inputs' memory already, and marking them would copy them
    for n, value in ((n, value) for n, value in enumerate(graph.outputs) if n not in written):
        tensor = network.output(tensors[value], value.dtype)
        tensor.name = standalone.outputs[n] if standalone else output_name(n)
        network.definition.mark_output(tensor)
    return network


def _plugin(network: Network, node: Node, operands: list[Tensor | None], target: Target) -> list[Tensor]:
    network.tensorrt.require_plugins()
    register(network.trt)
    network.plugins.append(plugin_class(network.trt)(KernelCall.of(node, target)))
    layer = network.layer("plugin_v3", [x for x in operands if x is not None], [], network.plugins[-1])
    return [layer.get_output(n) for n in range(len(node.outputs))]


def build_engine(
    graph: Graph, tensorrt: TensorRT, target: Target, on_gpu: bool, standalone: Standalone | None = None
) -> bytes:
    """For the current GPU, or with TensorRT-RTX and no GPU, for the architecture nearest to the target."""
    trt = tensorrt.api
    with tensorrt.lock:
        network = lower(graph, tensorrt, target, standalone)
        config = network.builder.create_builder_config()
        if network.plugins:
            config.set_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03, True)
        config.clear_flag(trt.BuilderFlag.TF32)  # float32 means float32
        config.max_aux_streams = 0
        if target.shares_memory and target.memory:  # left alone, the builder may try tactics that take it all
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, target.memory // WORKSPACE_SHARE)
        if tensorrt.is_rtx:
            config.num_compute_capabilities = 1
            config.set_compute_capability(
                getattr(trt.ComputeCapability, "CURRENT" if on_gpu else f"SM{target.rtx_sm}"), 0
            )
        if varying := [(n, value) for n, value in enumerate(graph.inputs) if value.type.symbols]:
            profile = network.builder.create_optimization_profile()
            for n, value in varying:
                profile.set_shape(value.name if standalone else input_name(n), *profile_of(value, graph))
            config.add_optimization_profile(profile)
        with nullcontext() if tensorrt.is_rtx else keeping_timings(config, tensorrt, target):
            plan = network.builder.build_serialized_network(network.definition, config)
        if plan is None:
            raise CompilerError(
                f"{tensorrt.name} could not build the network {graph.name}, which ends in {ending(graph)}: "
                f"{tensorrt.take_errors()}"
            )
        return bytes(plan)


def ending(graph: Graph) -> str:
    return graph.nodes[-1].place if graph.nodes else "its inputs"


def engine_key(graph: Graph, tensorrt: TensorRT, target: Target, frozen: Standalone | None = None) -> str:
    """Changes with the network, its constants, its kernels, the converters, TensorRT and the architecture."""
    kernels = [cubin_key(node.attrs["launch"].kernel, target) for node in graph.nodes if node.op == "kernel"]
    tuned_for = None if tensorrt.is_rtx else target.multiprocessors  # standard TensorRT builds for one model of GPU
    parts = (fingerprint(graph), _converters_digest(), tensorrt.name, tensorrt.level, kernels, tuned_for)
    digest = hashlib.sha256(repr(parts).encode())
    if frozen:
        weights = frozen.weights()
        for n, value in enumerate(graph.inputs):
            if value.role == "weight":
                digest.update(input_name(n).encode())
                digest.update(np.ascontiguousarray(weights[value.name]).reshape(-1).view(np.uint8).data)
    return f"{target.name}-{digest.hexdigest()[:16]}"


@cache
def _converters_digest() -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    ).hexdigest()
