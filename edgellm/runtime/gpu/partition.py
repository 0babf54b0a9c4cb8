"""Some of the GPU's SMs, as a CUDA green context."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from edgellm.base.driver import Gpu, call
from edgellm.errors import DeviceError


@cache  # a context lasts as long as the process, and models with the same limit share it
def partition(gpu: Gpu, max_sms: int | None) -> tuple[Gpu, Any]:
    """The GPU as a model within that limit sees it, and its context. That is None where it has the whole GPU."""
    if max_sms is None or max_sms >= gpu.multiprocessors:
        return gpu, None
    device = call("cuDeviceGet", 0)
    call("cuDevicePrimaryCtxRetain", device)
    whole = call("cuDeviceGetDevResource", device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    for count in range(max_sms, 0, -1):  # the driver rounds a count up
        status, parts, *_ = cuda.cuDevSmResourceSplitByCount(1, whole, 0, count)
        if status != cuda.CUresult.CUDA_SUCCESS:
            cause = f"could not be split ({status.name}). Leave it out"
        elif (part := parts[0]).sm.smCount > max_sms:
            cause = f"has no part smaller than {part.sm.smCount} SMs. Raise it"
        else:
            flags = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            green = call("cuGreenCtxCreate", call("cuDevResourceGenerateDesc", [part], 1), device, flags)
            return replace(gpu, multiprocessors=part.sm.smCount), call("cuCtxFromGreenCtx", green)
    raise DeviceError(f"max_sms is {max_sms}, but {gpu.name} {cause}.")
