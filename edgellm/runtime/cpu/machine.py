"""A bundle's programs on the CPU, behind the same addresses and calls as on the GPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from edgellm.bundle import Bundle
from edgellm.ir import Node, TensorType, Value
from edgellm.ir.ops import state_of
from edgellm.passes.memory import buffer_sizes
from edgellm.passes.slots import has_slots
from edgellm.passes.specialise import specialise
from edgellm.runtime.cpu.interpreter import run
from edgellm.runtime.cpu.queue import HostQueue
from edgellm.runtime.cpu.sampler import HostSampler
from edgellm.runtime.cpu.tensors import from_numpy, to_numpy
from edgellm.runtime.machine import Observer


class ReferenceMachine:
    """`edgellm.runtime.machine.Machine` explains each method."""

    multiprocessors = 1

    def __init__(self, bundle: Bundle) -> None:
        module, self.device = bundle.module(), HostQueue()
        weights = bundle.all_weights(list(module.inputs("weight").values()))
        self.slots = module.largest.get("batch", 1)
        specialise(module, bundle.manifest.speculate)
        self.programs = module.graphs
        pools = {
            name: self.slots * _row_bytes(v) for name, v in module.inputs("cache", "recurrent").items() if has_slots(v)
        }
        self.inputs = {
            name: self.device.adopt(weights[name]) if name in weights else self.device.allocate(size)
            for name, size in (buffer_sizes(self.programs.values()) | pools | {"slot": 4 * self.slots}).items()
        }

    def run(
        self, program: str, sizes: dict[str, int], output: int = 0, observe: Observer | None = None, /, **inputs: int
    ) -> None:
        """State is copied from and to its slots, but for one sequence's, which is used where it is."""
        graph, addresses = self.programs[program], self.inputs | inputs
        arrays = {v: self.device.view(addresses[v.name], v.type.concrete(sizes), v.dtype.numpy) for v in graph.inputs}
        pools, slots = {}, np.zeros(0, np.int32)
        for state in filter(has_slots, graph.inputs):
            (rows, *shape), dtype = arrays[state].shape, state.dtype.numpy
            slots = self.device.view(addresses["slot"], (rows,), np.dtype(np.int32))
            pools[state] = pool = self.device.view(addresses[state.name], (self.slots, *shape), dtype)
            arrays[state] = pool[slots[0]][None] if rows == 1 else pool[np.maximum(slots, 0)]

        def report(node: Node, results: Sequence[torch.Tensor]) -> None:
            if observe and node.op == "call":
                for result in results:
                    observe(node.module, to_numpy(result))

        with torch.no_grad():
            results = run(graph, list(map(from_numpy, arrays.values())), sizes, report)
        for value, result in zip(graph.outputs, map(to_numpy, results), strict=True):
            if (home := state_of(value)) not in pools:
                self.device.upload(addresses[home.name] if home else output, result)
            elif home and not np.may_share_memory(result, pools[home]):
                pools[home][slots[slots >= 0]] = result[slots >= 0]

    def sampler(self, head: str, slots: int) -> HostSampler:
        return HostSampler(self.device, self.programs[head].outputs[0].dim(-1))

    def close(self) -> None:
        self.device.blocks.clear()


def _row_bytes(state: Value) -> int:
    return TensorType(state.dtype, state.shape[1:]).nbytes()
