"""A small graph with seeded inputs and known results, run as a model's program is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgellm.errors import DeviceError
from edgellm.ir import Builder, DType, Graph, Module, Range, Size, TensorType, Value
from edgellm.ir.graph import Role
from edgellm.passes import run_passes, target_passes
from edgellm.passes.memory import lay_out
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.executor import Executor

Array = NDArray[Any]
LIMITS = {DType.F16: 1.5e-3, DType.BF16: 1.2e-2}  # of the relative error: three units in the last place


class Loaded(NamedTuple):
    reset: Callable[[], None]  # uploads the inputs
    run: Callable[[], None]
    addresses: list[int]  # of the outputs, once it has run


class Trial(Builder):
    def __init__(self, dtype: DType, kernels: Sequence[str], **sizes: tuple[int, int]) -> None:
        """It must use all of `kernels`. Each of `sizes` is a symbol's value in this run, and its largest."""
        super().__init__()
        self.dtype, self.kernels, self.limit = dtype, list(kernels), LIMITS[dtype]
        self.sizes = {name: size for name, (size, _) in sizes.items()}
        self.ranges = {name: Range(1, largest, largest) for name, (_, largest) in sizes.items()}
        self.random = np.random.default_rng(0)
        self.arrays: dict[Value, Array] = {}
        self.expected: dict[Value, Array] = {}  # the graph's outputs

    def given(self, array: Any, dtype: DType, shape: Sequence[Size] = (), role: Role = "input") -> Value:
        value = Value(TensorType(dtype, tuple(shape or np.shape(array))), f"{role}{len(self.arrays)}", role)
        self.arrays[value] = np.asarray(array).astype(dtype.numpy)
        return value

    def noise(self, *shape: Size, role: Role = "input", scale: float = 1.0, dtype: DType | None = None) -> Value:
        kind = TensorType(dtype or self.dtype, shape)
        return self.given(scale * self.random.standard_normal(kind.concrete(self.sizes)), kind.dtype, shape, role)

    def matrix(self, *shape: int) -> Value:
        return self.noise(*shape, role="weight", scale=shape[-1] ** -0.5)

    def __getitem__(self, value: Value) -> Array:
        """An input's numbers, in float64."""
        return self.arrays[value].astype(np.float64)

    def rounded(self, array: Array) -> Array:
        """As it is between two ops."""
        return array.astype(np.float32).astype(self.dtype.numpy).astype(np.float64)

    def load(self, device: Device, outputs: list[Value], link: str = "split") -> Loaded:
        module = Module({"main": Graph("main", list(self.arrays), self.nodes, outputs, self.ranges)})
        run_passes(module, target_passes(device.target, "auto", link))
        program = module.graphs["main"]
        inside = [node for step in program.nodes if step.op == "engine" for node in step.attrs["graph"].nodes]
        steps = inside if link == "plugin" else program.nodes
        kernels = [node.attrs["launch"].kernel for node in steps if node.op == "kernel"]
        if not set(self.kernels) <= set(names := [kernel.name for kernel in kernels]):
            raise DeviceError(f"The compiler chose the kernels {names}, and this check is for {self.kernels}.")
        for kernel in () if link == "plugin" else kernels:
            device.load_kernel(kernel)
        executor = Executor(device, {"main": program}, {"main": lay_out(program)})
        inputs = {value.name: device.allocate(array.nbytes) for value, array in self.arrays.items()}
        first = np.full(program.outputs[0].type.nbytes(self.sizes), 0xFF, np.uint8)  # NaN, until it is written
        output, addresses = device.allocate(first.nbytes), list[int]()

        def reset() -> None:
            for value, array in self.arrays.items():
                device.upload(inputs[value.name], array)
            device.upload(output, first)

        def work() -> None:
            addresses[:] = executor.run("main", self.sizes, inputs, output)

        reset()
        return Loaded(reset, work, addresses)

    def run(self, device: Device, link: str = "split") -> str:
        """Once directly, and once as a CUDA graph."""
        loaded, errors = self.load(device, list(self.expected), link), []
        for _ in range(2):
            loaded.reset()
            device.replay(self, loaded.run)
            for address, (value, expected) in zip(loaded.addresses, self.expected.items(), strict=True):
                found = device.download(address, value.type.concrete(self.sizes), value.dtype.numpy)
                errors.append(np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected))
        verdict = f"error {np.max(errors):.1e}, limit {self.limit:.1e}"
        if not np.max(errors) <= self.limit:
            raise DeviceError(verdict)
        return verdict
