"""Finds the installed TensorRT: the standard one or TensorRT-RTX."""

from __future__ import annotations

import importlib
import math
import threading
from functools import cache
from typing import Any

from edgellm.errors import DeviceError

# The layers that not every TensorRT has, and the first release that we use each in.
LATER_LAYERS = {"add_plugin_v3": (10, 3), "add_cumulative": (10, 8)}


class TensorRT:
    lock = threading.RLock()  # one logger serves the process, so its messages belong to one caller at a time

    def __init__(self, module: Any, level: tuple[int, int] | None = None) -> None:
        """With a `level`, lowering uses only what that release of standard TensorRT has."""
        self.api, self.level = module, level
        self.is_rtx = hasattr(module, "ComputeCapability")
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {module.__version__}"
        own = (math.inf,) if self.is_rtx else tuple(map(int, module.__version__.split(".")[:2]))
        self.release: tuple[float, ...] = level or own  # of standard TensorRT, whose limits networks must keep to
        self.logger, self._errors = _logger(module)

    def has(self, method: str) -> bool:
        """Whether a network has this method of LATER_LAYERS."""
        return (
            hasattr(self.api.INetworkDefinition, method)
            and (self.level or LATER_LAYERS[method]) >= LATER_LAYERS[method]
        )

    def require_plugins(self) -> None:
        if not self.has("add_plugin_v3"):
            raise DeviceError(
                f'link="plugin" needs standard TensorRT and the GPU itself, and {self.name} has no plugin layers. '
                'Leave link at "auto".'
            )

    def take_errors(self) -> str:
        """What TensorRT has logged as errors since the last call."""
        text = " ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return text


@cache
def _logger(module: Any) -> tuple[Any, list[str]]:
    errors: list[str] = []

    class Logger(module.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(module.ILogger.Severity.ERROR):
                errors.append(message)

    return Logger(), errors


@cache
def find_tensorrt(*, gpu_present: bool, level: tuple[int, int] | None = None) -> TensorRT:
    """Standard TensorRT is preferred, but it cannot build without a GPU."""
    problems = []
    for name in ("tensorrt", "tensorrt_rtx") if gpu_present else ("tensorrt_rtx",):
        try:
            return TensorRT(importlib.import_module(name), level)
        except (ImportError, OSError) as error:
            problems.append(str(error))
    raise DeviceError(
        f"TensorRT was not found ({'; '.join(problems)}). Install it with `pip install tensorrt-rtx`. "
        "On a Jetson, use JetPack's, by making the virtual environment with --system-site-packages."
    )
