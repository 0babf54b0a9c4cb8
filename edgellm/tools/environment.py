"""What `edgellm doctor` finds installed. It reads no environment variable, and no file of the user's."""

from __future__ import annotations

import platform
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from edgellm.base import driver
from edgellm.base.lean import TORCH_ON_A_JETSON
from edgellm.base.targets import amount
from edgellm.errors import DeviceError, EdgeLLMError, first_line
from edgellm.kernels import nvrtc
from edgellm.lowering.library import find_tensorrt

JETSON = Path("/etc/nv_tegra_release")


def examine() -> dict[str, Any]:
    from edgellm import __version__

    probes: dict[str, Callable[[], str]] = {
        "edgellm": lambda: f"{__version__}, on Python {platform.python_version()} ({platform.machine()})",
        "system": _system,
        **({"power mode": _power_mode} if JETSON.exists() else {}),
        "gpu": _gpu,
        "tensorrt": lambda: find_tensorrt(gpu_present=driver.find_gpu() is not None).name,
        "nvrtc": _nvrtc,
        "cuda-bindings": lambda: _package("cuda-bindings", "Everything"),
        "numpy": lambda: _package("numpy", "Everything"),
        "torch": lambda: _package("torch", "Compiling, but not running a bundle,", TORCH_ON_A_JETSON),
        "transformers": lambda: _package("transformers", "Compiling or a prompt of text"),
    }
    report: dict[str, Any] = {}
    for name, probe in probes.items():
        try:
            report[name] = {"ok": True, "detail": probe()}
        except EdgeLLMError as error:
            report[name] = {"ok": False, "detail": str(error)}
    return report


def _system() -> str:
    """A Jetson's file starts with its release of Linux, which tells the JetPack."""
    release = f"; Jetson Linux {JETSON.read_text().partition(', GCID')[0].strip('# ')}" if JETSON.exists() else ""
    return platform.platform() + release


def _power_mode() -> str:
    try:
        return " ".join(
            subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=10, check=True).stdout.split()
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise DeviceError(f"`nvpmodel -q` failed ({first_line(error)}). Try it with sudo.") from error


def _gpu() -> str:
    if (gpu := driver.find_gpu()) is None:
        raise DeviceError(
            "No NVIDIA GPU or driver was found. You can still export for a named --target, and run with --device cpu."
        )
    return f"{gpu.name}, {gpu.target.name}, {amount(gpu.memory)}, driver for CUDA {gpu.driver}"


def _nvrtc() -> str:
    if gpu := driver.find_gpu():
        nvrtc.require_driver(gpu.driver)
    return nvrtc.version()


def _package(name: str, user: str, caution: str = "") -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        raise EdgeLLMError(f"{user} needs it: `pip install {name}`.{caution}") from None
