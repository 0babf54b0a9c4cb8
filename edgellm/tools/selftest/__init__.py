"""`edgellm doctor --self-test`: every kernel and both link modes on this GPU, held to numpy. It needs no torch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from edgellm.base.artifacts import Artifacts, private_folder
from edgellm.base.driver import Gpu
from edgellm.errors import EdgeLLMError
from edgellm.ir import DType
from edgellm.lowering.library import find_tensorrt
from edgellm.runtime.gpu.device import Device
from edgellm.tools.selftest import cases, direct
from edgellm.tools.selftest.trial import Trial

F16, BF16 = DType.F16, DType.BF16
Check = Callable[[Device], str]  # says what it found, or raises


class UnavailableError(EdgeLLMError):
    """This machine lacks what a check is for, which is no fault."""


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # "ok", "failed" or "unavailable"
    detail: str
    seconds: float


def _of(make: Callable[..., Trial], *arguments: object) -> Check:
    return lambda device: make(*arguments).run(device)


def _linked(link: str, device: Device) -> str:
    if link == "plugin" and not (tensorrt := find_tensorrt(gpu_present=True)).has("add_plugin_v3"):
        raise UnavailableError(f"{tensorrt.name} has no plugin layers")
    return cases.attention_block(F16).run(device, link)


def _low_bit_engine(format: str, device: Device) -> str:
    if format not in device.target.low_bit_formats:
        raise UnavailableError(f"{device.target.name} does not multiply {format}")
    return cases.low_bit_engine(format).run(device)


CHECKS: dict[str, Check] = {
    "gemv, float16": _of(cases.gated_gemv, F16),
    "gemv, bfloat16": _of(cases.gated_gemv, BF16),
    "norm and gemm": _of(cases.normed_gemm),
    "route, sort_choices, gemm and combine": _of(cases.experts),
    **{
        f"{kernel}, {format}": _of(cases.low_bit, kernel, format, dtype)
        for kernel in ("gemv", "gemm")
        for format, dtype in (("int4", F16), ("int8", BF16), ("fp8", BF16), ("nvfp4", BF16), ("mxfp4", BF16))
    },
    **{f"lora_shrink and {kernel}": _of(cases.adapted, kernel) for kernel in ("gemv", "gemm")},
    "rope and attention, prefill": _of(cases.attention, F16, False),
    "rope and attention, decode": _of(cases.attention, BF16, True),
    "causal_conv": _of(cases.convolution),
    **{kernel: _of(cases.delta_rule, kernel) for kernel in ("delta_chunk", "delta_scan", "delta_step")},
    "selective_scan": _of(cases.selective_scan),
    "score and pick": direct.sampling,
    "accept": direct.accepting,
    "store_slots": direct.storing,
    "lookup": direct.looking_up,
    "random_fill": direct.filling,
    "read": direct.reading,
    "engine, bfloat16 attention block": _of(cases.attention_block, BF16),
    "engine, convolution": _of(cases.image_convolution),
    **{f"engine, {format}": partial(_low_bit_engine, format) for format in ("fp8", "nvfp4")},
    **{f"link {link}": partial(_linked, link) for link in ("split", "plugin")},
}


def run(gpu: Gpu, checks: Mapping[str, Check]) -> Iterator[Result]:
    """Nothing comes from the cache, so NVRTC and TensorRT's builder are tried too. A failure stops no later check."""
    with private_folder() as folder:
        for name, check in checks.items():
            start, outcome = time.perf_counter(), None
            try:
                with closing(Device(gpu, Artifacts([folder]))) as device, device.current():
                    outcome = _attempt(check, device)
            except EdgeLLMError as error:  # after a kernel's fault, the driver refuses even to clean up
                outcome = outcome if outcome and outcome[0] == "failed" else ("failed", str(error))
            yield Result(name, *outcome, round(time.perf_counter() - start, 2))


def _attempt(check: Check, device: Device) -> tuple[str, str]:
    try:
        return "ok", check(device)
    except UnavailableError as error:
        return "unavailable", str(error)
    except Exception as error:  # an untried TensorRT may raise anything, and the report is to say what
        kind = "" if isinstance(error, EdgeLLMError) else f"{type(error).__name__}: "
        return "failed", kind + " ".join(str(error).split())
