"""Compiles a kernel to a cubin. This needs NVRTC, but no GPU and no CUDA headers."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from edgellm.base.targets import Target
from edgellm.errors import DeviceError
from edgellm.kernels.launch import Kernel

SOURCES = Path(__file__).with_name("cuda")


@cache
def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


@cache
def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(
            "NVRTC was not found. Install it with `pip install nvidia-cuda-nvrtc`; on a Jetson it comes with JetPack."
        ) from error
    return f"{major}.{minor}"


def require_driver(driver: str) -> None:
    """`driver` is the newest CUDA that the driver supports. It loads no cubin of a later major version."""
    if int(version().partition(".")[0]) > (major := int(driver.partition(".")[0])):
        raise DeviceError(
            f"NVRTC is {version()}, and this driver loads kernels only up to CUDA {major}. Run "
            f'`pip uninstall nvidia-cuda-nvrtc torch` and `pip install "cuda-bindings=={major}.*"`, which then finds '
            "JetPack's NVRTC on a Jetson, or upgrade the driver. PyPI's torch needs the newer NVRTC."
        )


def cubin_key(kernel: Kernel, target: Target) -> str:
    """Changes with anything that would change what the cubin computes."""
    headers = [text for name, text in _files().items() if name.endswith(".cuh")]
    digest = hashlib.sha256(b"".join([kernel.source.encode(), _files()[f"{kernel.name}.cu"], *headers]))
    return f"{kernel.name}-{target.name}-{digest.hexdigest()[:16]}"


def compile_kernel(kernel: Kernel, target: Target) -> bytes:
    release, files = version(), _files()
    names = [name.encode() for name in files]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", len(files), list(files.values()), names)
    )
    try:
        options = [f"--gpu-architecture=sm_{target.sm}".encode(), b"--std=c++17", b"-default-device", b"-w"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program))[0])
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise DeviceError(
                f"NVRTC {release} cannot compile {kernel.name}.cu for {target.name} (sm110 and sm121 need NVRTC 13):\n"
                + log[:-1].decode().strip()
            )
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program))[0])
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed with {result[0].name}.")
    return result[1:]
