"""Builds small graphs, and runs them on a device and on the reference."""

import numpy as np
import tiny

from edgellm.ir import Builder, DType, Graph, Module, Range, TensorType, Value, symbol
from edgellm.ir.serialize import from_json, to_json
from edgellm.passes import run_passes, target_passes
from edgellm.passes.memory import lay_out
from edgellm.runtime import cpu as reference
from edgellm.runtime.gpu.executor import Executor

F32, F16, BF16, I32, I64, BOOL = DType.F32, DType.F16, DType.BF16, DType.I32, DType.I64, DType.BOOL
BATCH, TOKENS = symbol("batch"), symbol("tokens")
TOLERANCE = {F32: 1e-5, F16: 1.5e-3, BF16: 1.2e-2}  # three units in the last place, in 16 bits


class Case(Builder):
    """A graph under construction, with random values for its inputs."""

    def __init__(self, **ranges):
        super().__init__()
        self.ranges = {name: Range(1, high, high) for name, high in ranges.items()}
        self.makers = {}

    def input(self, dtype, *shape, role="input", scale=1.0, values=None):
        """`values` is a function of a random generator and the shape, or the values themselves."""
        value = Value(TensorType(dtype, shape), f"{role}{len(self.makers)}", role)

        def make(rng, sizes):
            concrete = value.type.concrete(sizes)
            if values is None:
                return (rng.standard_normal(concrete) * scale).astype(dtype.numpy)
            given = values(rng, concrete) if callable(values) else np.resize(values, concrete)
            return np.array(given).astype(dtype.numpy)

        self.makers[value] = make
        return value

    def weight(self, dtype, *shape):
        return self.input(dtype, *shape, role="weight", scale=shape[-1] ** -0.5 if len(shape) > 1 else 1.0)

    def packed(self, packing, dtype, *shape):
        """A low-bit matrix in which every code occurs, with uneven scales and a factor for each row."""
        *rows, inner = shape

        def octets(low, high):
            return lambda rng, size: rng.choice([*low, *high], (*size, 4)).astype(np.uint8).view(np.int32)[..., 0]

        codes = octets(range(127), range(128, 255)) if packing.format == "fp8" else octets(range(256), ())
        scales = octets(range(127), ()) if packing.scale_dtype is I32 else lambda rng, size: rng.uniform(0.2, 2, size)
        typical = {"int4": 6, "int8": 100, "fp8": 100}.get(packing.format, 300) * inner**0.5
        zeros = octets(range(256 if packing.format == "int8" else 16), ())
        makers = codes, scales, zeros, lambda rng, size: rng.uniform(0.5, 1.5, size) / typical
        parts = [
            kind and self.input(kind.dtype, *kind.shape, role="weight", values=make)
            for kind, make in zip(packing.parts(tuple(rows), inner).values(), makers, strict=True)
        ]
        how = {name: getattr(packing, name) for name in ("format", "group", "quantize_inputs")}
        return self.op("dequantize", *parts, inner=inner, dtype=dtype, **how)

    def module_of(self, *outputs):
        graph = Graph("main", list(self.makers), self.nodes, list(outputs), self.ranges, "module")
        return from_json(to_json(Module({"main": graph})))

    def arrays(self, sizes):
        rng = np.random.default_rng(0)
        return {value.name: make(rng, sizes) for value, make in self.makers.items()}


def evaluate(graph, arrays, sizes):
    inputs = [reference.from_numpy(arrays[value.name].copy()) for value in graph.inputs]
    return [reference.to_numpy(out).reshape(out.shape) for out in reference.run(graph, inputs, sizes)]


def plan(module, target, kernels="auto"):
    run_passes(module, target_passes(target, kernels)[1:])
    return module.graphs["main"]


def steps(program):
    return [str(node.attrs.get("launch", node.op)) for node in program.nodes if node.op != "reshape"]


def check(device, case, *outputs, at=({},), kernels="auto", expect=None, rounding=0):
    """Runs the graph at each set of sizes, twice, and compares it with the reference.

    `rounding` is the error due to inputs that the target passes round to a low-bit format.
    """
    original = case.module_of(*outputs).graphs["main"]
    program = plan(case.module_of(*outputs), device.target, kernels)
    assert expect is None or steps(program) == expect
    for node in program.nodes:
        if node.op == "kernel":
            device.load_kernel(node.attrs["launch"].kernel)
    executor = Executor(device, {"main": program}, {"main": lay_out(program)})
    tolerance = max((TOLERANCE.get(value.dtype, 0) for value in [*case.makers, *outputs]), default=0)
    for sizes in [*at, at[0]]:  # a kernel must leave its counters fit for the next launch
        arrays, first = case.arrays(sizes), program.outputs[0].type.nbytes(sizes)
        inputs = {name: upload(device, array) for name, array in arrays.items()}
        addresses = executor.run("main", sizes, inputs, upload(device, np.full(first, 0xFF, np.uint8)))
        for address, expected in zip(addresses, evaluate(original, arrays, sizes), strict=True):
            out = device.download(address, expected.shape, expected.dtype)
            if expected.dtype.kind in "ib":
                np.testing.assert_array_equal(out, expected)
            else:
                assert tiny.error(out, expected) <= tolerance + rounding, sizes
    return program


def upload(device, array):
    address = device.allocate(array.nbytes)
    device.upload(address, array)
    return address
