"""A bundle's programs on the GPU, with its weights held once and its state allocated up front."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate

from edgellm.base.progress import counting, tell
from edgellm.bundle import Bundle
from edgellm.ir import Value, evaluate
from edgellm.ir.sizes import round_up
from edgellm.kernels.noise import weight_noise
from edgellm.kernels.sampling import random_kernel
from edgellm.lowering.worker import dismiss_builder
from edgellm.passes.memory import ALIGNMENT
from edgellm.passes.plan import Plan
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.executor import Executor
from edgellm.runtime.gpu.sampler import GpuSampler
from edgellm.runtime.machine import Observer

BOARD_ALLOCATION = 256 << 20  # bytes. On some releases of Jetson Linux, large allocations fail with memory to spare


class GpuMachine:
    """`edgellm.runtime.machine.Machine` explains the methods that the CPU has too."""

    def __init__(self, bundle: Bundle, plan: Plan, device: Device) -> None:
        self.plan, self.device, self.programs = plan, device, plan.programs
        self.multiprocessors = device.target.multiprocessors
        with device.current():
            self._load(bundle)

    def run(
        self, program: str, sizes: dict[str, int], output: int = 0, observe: Observer | None = None, /, **inputs: int
    ) -> None:
        self.executor.run(program, sizes, self.inputs | inputs, output, observe)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Programs are captured whole, but run only as far as TensorRT needs before that. Results mean nothing."""
        self.executor.rehearsing = True
        try:
            yield
        finally:
            self.executor.rehearsing = False

    def sampler(self, head: str, slots: int) -> GpuSampler:
        return GpuSampler(self.device, self.plan.vocabularies[head], slots, self.plan.drafts)

    def close(self) -> None:
        self.device.close()

    def _load(self, bundle: Bundle) -> None:
        plan, device = self.plan, self.device
        blocks = bundle.weight_blocks(plan.weights.values(), uncached=device.target.shares_memory)
        for kernel in counting("kernel", plan.kernels(bundle.manifest.random_weights)):
            device.load_kernel(kernel)
        self.executor = Executor(device, plan.programs, plan.layouts)
        device.artifacts.report()
        if device.target.shares_memory:
            dismiss_builder()
        self.inputs: dict[str, int] = {}
        for run in _runs(plan.buffers, BOARD_ALLOCATION if device.target.shares_memory else math.inf):
            *starts, total = accumulate(run.values(), initial=0)
            base = device.allocate(total)
            self.inputs |= {name: base + start for name, start in zip(run, starts, strict=True)}
        tell("Reading the weights")
        for name, offset, block in blocks:
            device.upload(self.inputs[name] + offset, block)
        for name, weight in plan.weights.items():
            if name in bundle.manifest.random_weights:
                self._fill(weight)

    def _fill(self, weight: Value) -> None:
        key, bound, mask = weight_noise(weight)
        address, count = ctypes.c_uint64(self.inputs[weight.name]), ctypes.c_uint64(evaluate(weight.type.numel))
        blocks = min(8 * self.device.target.multiprocessors, count.value // 256 + 1)
        self.device.launch(
            random_kernel(weight.dtype),
            (blocks,),
            [address, count, ctypes.c_uint(key), ctypes.c_float(bound), ctypes.c_uint(mask)],
        )


def _runs(sizes: Mapping[str, int], most: float) -> Iterator[dict[str, int]]:
    """The aligned sizes in order, in runs of at most that many bytes. A larger one is a run of its own."""
    run, total = dict[str, int](), 0
    for name, size in sizes.items():
        if total + (size := round_up(size, ALIGNMENT)) > most and run:
            yield run
            run, total = {}, 0
        run[name], total = size, total + size
    yield run
