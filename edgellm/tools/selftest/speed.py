"""The short benchmark of `edgellm doctor --report`: what bounds decode, and what bounds prefill."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from edgellm.ir import DType
from edgellm.ir.packing import Packing
from edgellm.runtime.gpu.device import Device
from edgellm.tools.bench.timing import read_ceiling, seconds_of
from edgellm.tools.selftest.trial import Trial

READ_BYTES = 2**29
ROWS, OUTPUTS, INNER = 512, 4096, 4096


def _reading(device: Device) -> str:
    return f"{read_ceiling(device, READ_BYTES) / 1e9:,.0f} GB/s"


def _multiplying(device: Device) -> str:
    t, packing = Trial(DType.F16, ["gemm"]), Packing("int4", 128, DType.F16)
    kinds = packing.parts((OUTPUTS,), INNER).values()
    parts = [t.given(np.ones(k.concrete(), np.int8), k.dtype, role="weight") if k else None for k in kinds]
    weight = t.op("dequantize", *parts, format="int4", group=128, inner=INNER, dtype=t.dtype, quantize_inputs=False)
    work = t.load(device, [t.op("linear", t.noise(1, ROWS, INNER), weight, None)])
    return f"{2 * ROWS * OUTPUTS * INNER / seconds_of(device, work.run) / 1e12:,.1f} TFLOP/s"


TIMINGS: dict[str, Callable[[Device], str]] = {"reading memory": _reading, "INT4 GEMM of 512 rows": _multiplying}
