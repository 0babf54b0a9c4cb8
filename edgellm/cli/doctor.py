"""`edgellm doctor`."""

from __future__ import annotations

import platform
from collections.abc import Callable
from importlib import metadata

import edgellm
from edgellm.cli import flags
from edgellm.cli.output import emit, size
from edgellm.errors import DeviceError, EdgeLLMError


def doctor(as_json: flags.Json = False) -> None:
    """Show the GPU, driver, TensorRT and NVRTC, and what to install."""
    probes: dict[str, Callable[[], str]] = {
        "edgellm": lambda: f"{edgellm.__version__}, on Python {platform.python_version()} ({platform.machine()})",
        "gpu": _gpu,
        "tensorrt": _tensorrt,
        "nvrtc": _nvrtc,
        "torch": lambda: _package("torch"),
        "transformers": lambda: _package("transformers"),
    }
    report = {}
    for name, probe in probes.items():
        try:
            report[name] = {"ok": True, "detail": probe()}
        except EdgeLLMError as error:
            report[name] = {"ok": False, "detail": str(error)}
    lines = (f"{name:13}{'ok' if found['ok'] else 'missing':9}{found['detail']}" for name, found in report.items())
    emit(report, as_json, lines)


def _gpu() -> str:
    from edgellm.driver import find_gpu

    if (gpu := find_gpu()) is None:
        raise DeviceError(
            "No NVIDIA GPU or driver was found. You can still export for a named --target, and run with --device cpu."
        )
    return f"{gpu.name}, {gpu.target.name}, {size(gpu.memory)}, driver for CUDA {gpu.driver}"


def _tensorrt() -> str:
    from edgellm.driver import find_gpu
    from edgellm.lowering.library import find_tensorrt

    return find_tensorrt(gpu_present=find_gpu() is not None).name


def _nvrtc() -> str:
    from edgellm.kernels.nvrtc import version

    return version()


def _package(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        raise EdgeLLMError(f"Compiling needs it: `pip install {name}`.") from None
