"""A bundle's programs on the GPU, with its weights held once and its state allocated up front."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from edgellm.bundle import Bundle
from edgellm.ir import Value, evaluate
from edgellm.ir.sizes import round_up
from edgellm.kernels.noise import weight_noise
from edgellm.kernels.sampling import random_kernel
from edgellm.passes.memory import ALIGNMENT
from edgellm.passes.plan import Plan
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.executor import Executor
from edgellm.runtime.gpu.sampler import GpuSampler
from edgellm.runtime.machine import Observer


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
        blocks = bundle.weight_blocks(plan.weights.values())
        for kernel in plan.kernels(bundle.manifest.random_weights):
            device.load_kernel(kernel)
        self.executor = Executor(device, plan.programs, plan.layouts)
        device.artifacts.report()
        *starts, total = accumulate((round_up(size, ALIGNMENT) for size in plan.buffers.values()), initial=0)
        base = device.allocate(total)
        self.inputs = {name: base + start for name, start in zip(plan.buffers, starts, strict=True)}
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
