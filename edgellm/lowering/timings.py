"""Standard TensorRT times its kernels as it builds. Its timing cache spares later engines and models that wait."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from edgellm.base.artifacts import Artifacts, cache_folder
from edgellm.base.targets import Target
from edgellm.lowering.library import TensorRT


@contextmanager
def keeping_timings(config: Any, tensorrt: TensorRT, target: Target) -> Iterator[None]:
    cache, key = Artifacts([cache_folder()]), f"{target.name}-{target.multiprocessors}-{tensorrt.api.__version__}"
    for data in dict.fromkeys([cache.find(key, "timing") or b"", b""]):  # one from another GPU is not taken
        if (timings := config.create_timing_cache(data)) is not None and config.set_timing_cache(timings, False):
            break
    tensorrt.take_errors()
    yield
    cache.remember(key, "timing", bytes(config.get_timing_cache().serialize()))
