"""Decodes greedily with a standalone language model, using TensorRT, cuda-python and numpy alone.

python examples/run_engine.py FOLDER NEW_TOKENS ID [ID ...]
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

folder, new_tokens, text = Path(sys.argv[1]), int(sys.argv[2]), [int(token) for token in sys.argv[3:]]
description = json.loads((folder / "model.json").read_bytes())
if description["tensorrt"].startswith("TensorRT-RTX"):
    import tensorrt_rtx as trt
else:
    import tensorrt as trt


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(result[0].name)
    return result[-1]


def zeros(tensor: dict[str, Any]) -> int:
    size = int(np.prod(tensor["max"])) * int(tensor["dtype"][-2:]) // 8
    address = checked(cuda.cuMemAlloc(size))
    checked(cuda.cuMemsetD8Async(address, 0, size, stream))
    return int(address)


def step(tokens: list[int], past: int) -> int:
    """Feeds `tokens`, which follow `past` others, and returns the likeliest next one."""
    given = {"tokens": [tokens], "past": [past], "count": [len(tokens)], "length": [len(text)]}
    for name, tensor in inputs.items():
        if name in given:
            array = np.array(given[name], np.int32)
            checked(cuda.cuMemcpyHtoDAsync(memory[name], array.ctypes.data, array.nbytes, stream))
        context.set_input_shape(name, np.shape(given[name]) if name in given else tensor["min"])
    for name, address in memory.items():
        context.set_tensor_address(name, address)
    if not context.execute_async_v3(int(stream)):
        raise RuntimeError("The engine failed.")
    for state in description["state"]:
        if state["output"]:  # otherwise a plugin has updated it in place
            memory[state["input"]], memory[state["output"]] = memory[state["output"]], memory[state["input"]]
    logits = np.empty(description["outputs"][0]["min"], np.float32)
    checked(cuda.cuMemcpyDtoHAsync(logits.ctypes.data, memory["logits"], logits.nbytes, stream))
    checked(cuda.cuStreamSynchronize(stream))
    return int(logits.argmax())


if not 0 < len(text) <= description["context"] - new_tokens:
    raise SystemExit(f"Give at least one token id, and no more than {description['context']} with the new ones.")
checked(cuda.cuInit(0))
checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(0))))))
stream = checked(cuda.cuStreamCreate(0))
runtime = trt.Runtime(logger := trt.Logger(trt.Logger.ERROR))
engine = runtime.deserialize_cuda_engine((folder / "model.engine").read_bytes())
context = engine.create_execution_context()
inputs = {tensor["name"]: tensor for tensor in description["inputs"]}
memory = {tensor["name"]: zeros(tensor) for tensor in description["inputs"] + description["outputs"]}

chunk, answer = inputs["tokens"]["max"][1], []
token = [step(text[first : first + chunk], first) for first in range(0, len(text), chunk)][-1]
while len(answer := [*answer, token]) < new_tokens:
    text.append(token)
    token = step([token], len(text) - 1)
print(*answer)
