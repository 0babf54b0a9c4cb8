"""Makes `device="cpu"` run a plain module's TensorRT network in the interpreter, in place of the reference."""

from unittest import mock

import torch

from edgellm.api.modules.program import Program
from edgellm.lowering.build import lower
from edgellm.lowering.library import find_tensorrt
from edgellm.runtime.cpu import from_numpy, to_numpy, torch_dtype

from .device import TARGET
from .network import interpret


def emulating_modules():
    def run(program, operands, sizes):
        network = program.executable.network()
        outputs = [torch.empty(v.type.concrete(sizes), dtype=torch_dtype(v.dtype)) for v in program.graph.outputs]
        arrays = [to_numpy(operands[name]) for name in (*(program.paths[n] for n in network.inputs), *network.weights)]
        for n, value in enumerate(network.graph.inputs[len(network.inputs) : len(arrays)], len(network.inputs)):
            arrays[n] = arrays[n].reshape(value.shape)  # an engine is given only a weight's address
        lowered = lower(network.graph, find_tensorrt(gpu_present=False), TARGET, network.frozen)
        results = interpret(lowered, arrays) if network.outputs else []
        for n, result in zip(network.outputs, results, strict=True):
            assert (result.shape, from_numpy(result.copy()).dtype) == (outputs[n].shape, outputs[n].dtype)
            outputs[n] = from_numpy(result.copy())
        return outputs

    return mock.patch.object(Program, "_on_reference", run)
