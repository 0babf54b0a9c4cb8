"""A plan as plain data: what `check`, `export` and `inspect` report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from edgellm.bundle import Manifest
from edgellm.ir import Graph, Module, Node
from edgellm.ops import FUSED
from edgellm.passes.pack import GEMMS
from edgellm.passes.plan import Plan, plain_network
from edgellm.passes.profiles import profile_of
from edgellm.passes.scopes import layer_of


def describe(manifest: Manifest, plan: Plan) -> dict[str, Any]:
    facts = (
        "source",
        "architecture",
        "target",
        "dtype",
        "context",
        "max_batch",
        "kernels",
        "unused_tensors",
        "speculate",
        "draft",
    )
    return {
        **{name: getattr(manifest, name) for name in facts},
        "groups": [
            {
                "name": group.name,
                "layers": [call.module for call in calls],
                "mixers": list(dict.fromkeys(filter(None, map(_mixer, group.nodes)))),
                "state": [f"{v.name.partition('.')[2]} {v.type}" for v in group.inputs if v.is_state],
            }
            for group, calls in plan.groups.items()
        ],
        "memory": asdict(plan.memory) | {"total": plan.memory.total},
        "programs": {name: _steps(program, plan) for name, program in plan.programs.items()},
        "products": {name: _products(program, plan.module) for name, program in plan.programs.items()},
        "networks": [_network(network) for network in plan.networks],
        "passes": manifest.passes + [asdict(report) for report in plan.passes],
    }


def describe_plain(manifest: Manifest, module: Module) -> dict[str, Any]:
    network, _, _ = plain_network(module)
    return {
        **{name: getattr(manifest, name) for name in ("architecture", "target", "engines", "passes")},
        "programs": {"main": {"the whole module": [f"engine {network.name}"]}},
        "networks": [_network(network)],
    }


def _network(network: Graph) -> dict[str, Any]:
    varying = (value for value in network.inputs if value.type.symbols)
    return {
        "name": network.name,
        "ops": sorted({node.op for node in network.nodes}),
        "profile": [{"input": str(value.type), **profile_of(value, network)._asdict()} for value in varying],
    }


def _mixer(node: Node) -> str:
    """A few words on an op that gives a layer its character."""
    summary = FUSED[node.op].summary if node.op in FUSED else None
    return summary(node) if summary else ""


def _products(program: Graph, module: Module) -> list[dict[str, str]]:
    """Each kind of GEMM with a weight, once."""
    own = Module({name: graph for name, graph in module.graphs.items() if graph.role == program.role})
    stored = [node for graph in own.walk() for node in graph.nodes if node.op in GEMMS]
    formats = {node.module: node[1].node.attrs["format"] for node in stored if node[1].op == "dequantize"}
    found = {}
    for step, node in _inside(program):
        if node.op in (*GEMMS, "quantized_linear"):
            name, wide = node.module.removeprefix(layer_of(node)).lstrip("."), node[0].dtype.value
            weights, by = formats.get(node.module, wide), str(step.attrs.get("launch", "TensorRT"))
            found[name, weights] = {
                "name": name,
                "weights": weights,
                "runs_in": node.attrs.get("format", wide),
                "by": by,
            }
    return list(found.values())


def _inside(graph: Graph, step: Node | None = None) -> Iterator[tuple[Node, Node]]:
    """Each op, with the kernel or engine that runs it."""
    for node in graph.nodes:
        yield from _inside(node.attrs["graph"], node) if "graph" in node.attrs else [(step or node, node)]


def _steps(program: Graph, plan: Plan) -> dict[str, list[str]]:
    """The steps of each group's first layer, and those outside any layer."""
    parts = {calls[0].module: group.name for group, calls in plan.groups.items()} | {"": "outside the layers"}
    if own := plan.module.graphs.get(program.name):  # a layer may have a part in an encoder too
        parts |= {calls[0].module: group.name for group, calls in plan.groups.items() if calls[0] in own.nodes}
    steps: dict[str, list[str]] = {}
    for node in program.nodes:
        if node.op != "reshape" and (part := parts.get(layer_of(node))):
            step = f"engine {node.attrs['graph'].name}" if node.op == "engine" else node.attrs.get("launch", "copy")
            steps.setdefault(part, []).append(str(step))
    return steps
