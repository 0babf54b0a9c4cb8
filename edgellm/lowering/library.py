"""Finds the installed TensorRT: the standard one or TensorRT-RTX."""

from __future__ import annotations

import importlib
import threading
from functools import cache
from typing import Any

from edgellm.errors import DeviceError


class TensorRT:
    def __init__(self, module: Any) -> None:
        self.api = module
        self.is_rtx = hasattr(module, "ComputeCapability")
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {module.__version__}"
        self._errors: list[str] = []
        self.lock = threading.RLock()  # one logger serves the process, so its messages belong to one caller at a time
        errors = self._errors

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(module.ILogger.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def take_errors(self) -> str:
        """What TensorRT has logged as errors since the last call."""
        text = " ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return text


@cache
def find_tensorrt(gpu_present: bool) -> TensorRT:
    """Standard TensorRT is preferred, but it cannot build without a GPU."""
    problems = []
    for name in ("tensorrt", "tensorrt_rtx") if gpu_present else ("tensorrt_rtx",):
        try:
            return TensorRT(importlib.import_module(name))
        except (ImportError, OSError) as error:
            problems.append(str(error))
    raise DeviceError(
        f"TensorRT was not found ({'; '.join(problems)}). Install it with `pip install tensorrt-rtx`. "
        "On a Jetson, use JetPack's, by making the virtual environment with --system-site-packages."
    )
