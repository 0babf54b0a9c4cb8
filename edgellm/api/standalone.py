"""One engine with its weights inside, and a description of it, for programs that do not use edgellm's runtime."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.base.folders import scratch
from edgellm.bundle import DESCRIPTION, ENGINE, Bundle, replacing
from edgellm.bundle.layout import write_files
from edgellm.bundle.manifest import digest
from edgellm.errors import EdgeLLMError
from edgellm.ir import Builder, Graph, Module, Value
from edgellm.ir.ops import in_place
from edgellm.ir.rewrite import copy_nodes, rewrite
from edgellm.lowering.build import Standalone
from edgellm.lowering.destination import Destination
from edgellm.lowering.worker import build_apart
from edgellm.passes import run_passes, whole_network_passes
from edgellm.passes.plan import plain_network
from edgellm.passes.profiles import check_network, profile_of


def check_standalone(where: Destination, link: str, low_bit: bool = False, speculate: int = 0, lora: int = 0) -> None:
    if lora:
        raise EdgeLLMError(
            "Adapters at run time need edgellm's runtime. For a standalone engine, leave out lora_rank, and give the "
            "adapter's folder as the model."
        )
    if speculate:
        raise EdgeLLMError(
            "Speculation needs edgellm's runtime. For a standalone engine, leave out draft and speculate."
        )
    if low_bit and link != "plugin":
        raise EdgeLLMError(
            'A standalone engine of plain layers would hold low-bit weights as floats. Pass link="plugin".'
        )
    if where.engines != "built":
        raise EdgeLLMError(
            f"A standalone engine for {where.target.name} can only be built on that device. Export a bundle here, "
            "and run `edgellm export BUNDLE --standalone` there."
        )
    if link == "split":
        raise EdgeLLMError('A standalone engine is one network, so link="split" does not apply. Leave it out.')
    if link == "plugin":
        where.tensorrt.require_plugins()


def write_standalone(
    stored: Bundle, where: Destination, link: str, path: Path, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the description."""
    manifest, module = stored.manifest, stored.module()
    check_standalone(where, link, bool(manifest.packed), manifest.speculate, manifest.lora_rank)
    if module.find("vision"):
        raise EdgeLLMError("A standalone engine takes text only. Compile the model with vision=False (--no-vision).")
    if module.find("encoder"):
        raise EdgeLLMError("An encoder-decoder model is two networks, so it cannot be one engine. Export a bundle.")
    if module.find("text_encoder"):
        raise EdgeLLMError(
            "A text encoder has no standalone engine. Export a bundle, or compile it as a module with example_inputs."
        )
    if manifest.task.get("kind") == "speech":
        raise EdgeLLMError("A speech model is several programs, so it cannot be one engine. Export a bundle.")
    with replacing(path) as folder:
        if manifest.signature:
            network, names, state = _plain(module, manifest.signature)
        else:
            network, names, state = language_network(module, where, link == "plugin")
        progress("Building the engine")
        weights = [value for value in network.inputs if value.role == "weight"]
        with scratch(folder.parent, "weights-") as staged:
            how = Standalone(_stage_weights(stored, weights, staged), names)
            engine = build_apart(network, where.tensorrt, where.target, bool(where.gpu), how)
        files = {ENGINE: engine, **stored.tokenizer_files}
        bound = [
            (name, value)
            for n, (name, value) in enumerate(zip(names, network.outputs, strict=True))
            if n not in in_place(network)
        ]
        description = {
            "edgellm_engine": 1,
            "architecture": manifest.architecture,
            "target": where.target.name,
            "tensorrt": where.tensorrt.name,
            "plugins": any(node.op == "kernel" for node in network.nodes),
            "inputs": [_tensor(value.name, value, network) for value in network.inputs if value.role != "weight"],
            "outputs": [_tensor(name, value, network) for name, value in bound],
            "state": state,
            "digests": {name: digest(data) for name, data in files.items()},
        }
        if not manifest.signature:
            description |= {"context": manifest.context, "generation": manifest.generation}
        write_files(folder, {**files, DESCRIPTION: json.dumps(description, indent=1).encode()})
    return description


def _stage_weights(stored: Bundle, weights: list[Value], folder: Path) -> Callable[[], dict[str, NDArray[Any]]]:
    """The builder's process maps checked, private copies: nothing can change them, and the kernel can page them out."""
    folder.mkdir()
    for n, value in enumerate(weights):
        (folder / str(n)).write_bytes(stored.all_weights([value])[value.name].reshape(-1).view(np.uint8).data)
    return partial(_map_weights, weights, folder)


def _map_weights(weights: list[Value], folder: Path) -> dict[str, NDArray[Any]]:
    def array(n: int, value: Value) -> NDArray[Any]:
        data = np.memmap(folder / str(n), mode="c") if value.type.nbytes() else np.empty(0, np.uint8)
        return data.view(value.dtype.numpy).reshape(value.type.concrete())

    return {value.name: array(n, value) for n, value in enumerate(weights)}


def language_network(
    module: Module, where: Destination, plugins: bool
) -> tuple[Graph, list[str], list[dict[str, Any]]]:
    """One step: the body, then the head on the last token. Also its outputs' names, and where each state goes."""
    body, head = module["decoder"], module["head"]
    b, inputs = Builder(), module.inputs("weight") | {value.name: value for value in body.inputs}
    hidden, *updated = body.outputs
    # The head is written for any number of tokens, and gets one.
    values = {value: inputs.get(value.name) or b.slice(hidden, 1, hidden.shape[1] - 1, 1) for value in head.inputs}
    copy_nodes(b, head.nodes, values, {"tokens": 1})
    step = Graph("step", list(inputs.values()), body.nodes + b.nodes, [values[head.outputs[0]], *updated], body.ranges)
    run_passes(Module({"step": step}), whole_network_passes(where.target if plugins else None))
    rewrite(step, lambda _, node: node[1] if node.op == "store" else None)
    step.prune_inputs()
    check_network(step)
    states = [value.name for value in body.inputs if value.is_state]
    names = ["logits", *(f"{name}.next" for name in states)]
    state = [{"input": name, "output": None if n in in_place(step) else names[n]} for n, name in enumerate(states, 1)]
    return step, names, state


def _plain(module: Module, signature: dict[str, Any]) -> tuple[Graph, list[str], list[dict[str, Any]]]:
    if signature["written_weights"]:
        name = next(iter(signature["written_weights"]))
        raise EdgeLLMError(f"The module changes its buffer {name}, which an engine cannot. Pass it as an input.")
    network, _, writes = plain_network(module)
    written = signature["written_inputs"].items()
    return network, [f"output{n}" for n in writes], [{"input": name, "output": f"output{n}"} for name, n in written]


def _tensor(name: str, value: Value, network: Graph) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else repr(size) for size in value.shape]
    return {"name": name, "dtype": value.dtype.value, "shape": shape, **profile_of(value, network)._asdict()}
