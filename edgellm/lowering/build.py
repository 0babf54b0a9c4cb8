"""Lowers a graph to a strongly typed network, and builds its engine."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

from edgellm.errors import CompilerError
from edgellm.ir import Graph
from edgellm.ir.printer import fingerprint
from edgellm.lowering.converters import convert
from edgellm.lowering.library import TensorRT
from edgellm.lowering.network import Network
from edgellm.passes.profiles import profile_of
from edgellm.targets import Target


def input_name(index: int) -> str:
    return f"input{index}"


def output_name(index: int) -> str:
    return f"output{index}"


def lower(graph: Graph, tensorrt: TensorRT) -> Network:
    network = Network(tensorrt)
    network.definition.name = graph.name
    tensors = {value: network.input(input_name(n), value) for n, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        network.scope = f"{node.module}/{node.op}"
        results = convert(network, node, [value and tensors[value] for value in node.operands])
        tensors.update(zip(node.outputs, results, strict=True))
    for n, value in enumerate(graph.outputs):
        tensor = network.add("identity", tensors[value])  # an output cannot be an input or another output
        tensor.name = output_name(n)
        network.definition.mark_output(tensor)
    return network


def build_engine(graph: Graph, tensorrt: TensorRT, sm: int | None) -> bytes:
    """For the current GPU, or with TensorRT-RTX and no GPU, for the architecture `sm`."""
    trt = tensorrt.api
    with tensorrt.lock:
        network = lower(graph, tensorrt)
        config = network.builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # float32 means float32
        config.max_aux_streams = 0
        if tensorrt.is_rtx:
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}" if sm else "CURRENT"), 0)
        if varying := [(n, value) for n, value in enumerate(graph.inputs) if value.type.symbols]:
            profile = network.builder.create_optimization_profile()
            for n, value in varying:
                profile.set_shape(input_name(n), *profile_of(value, graph))
            config.add_optimization_profile(profile)
        plan = network.builder.build_serialized_network(network.definition, config)
        if plan is None:
            raise CompilerError(
                f"{tensorrt.name} could not build the network {graph.name}, which ends in {graph.nodes[-1].place}: "
                f"{tensorrt.take_errors()}"
            )
        return bytes(plan)


def engine_key(graph: Graph, tensorrt: TensorRT, target: Target) -> str:
    """Changes with the network, the converters, TensorRT and the architecture."""
    digest = hashlib.sha256(f"{fingerprint(graph)} {_converters_digest()} {tensorrt.name}".encode())
    return f"{target.name}-{digest.hexdigest()[:16]}"


@cache
def _converters_digest() -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    ).hexdigest()
