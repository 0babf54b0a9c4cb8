"""Where a compile's result will run, and so how its engines are built here."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from edgellm.base.artifacts import Artifacts, cache_folder
from edgellm.base.driver import Gpu, find_gpu, require_gpu
from edgellm.base.options import DEVICES, USE_CPU, check_choice
from edgellm.base.targets import SMALL_BOARDS, Target, jetpack_level, parse_target
from edgellm.errors import BundleError, EdgeLLMError
from edgellm.ir import Graph
from edgellm.lowering.build import Standalone, engine_key
from edgellm.lowering.library import TensorRT, find_tensorrt
from edgellm.lowering.worker import build_apart
from edgellm.passes.profiles import check_volumes


@dataclass(frozen=True)
class Destination:
    target: Target
    gpu: Gpu | None  # this machine's, if it is of the target's kind
    level: tuple[int, int] | None  # of the board's TensorRT, when compiling off the board
    device: str = "cuda"

    @property
    def tensorrt(self) -> TensorRT:
        return find_tensorrt(gpu_present=self.gpu is not None, level=self.level)

    @property
    def engines(self) -> str:
        return "built" if self.gpu or self.target.rtx_sm == self.target.sm else "trial"

    def build(self, network: Graph, artifacts: Artifacts, frozen: Standalone | None = None) -> None:
        """A trial build is remembered in the cache, and its engine is dropped."""
        check_volumes(network, self.tensorrt.release)
        key = engine_key(network, self.tensorrt, self.target, frozen)
        build = partial(build_apart, network, self.tensorrt, self.target, self.gpu is not None, frozen)
        if self.engines == "built":
            artifacts.get(key, "engine", build)
            artifacts.report(loading=False)
        elif not (cache := Artifacts([cache_folder()])).find(key, "trial"):
            marker = build()[:1]
            with suppress(BundleError):  # the marker only saves the next export some time
                cache.store(key, "trial", marker)


def find_destination(target: str, jetpack: str | None = None, device: str = "cuda") -> Destination:
    check_choice("device", device, DEVICES)
    gpu = find_gpu()
    if str(target).strip().lower() == "auto":
        if device == "cpu" and not gpu:
            target = "sm110"  # the reference runs the portable IR, which is the same for every target
        else:
            way_out = f'To compile for another machine, name its target, such as "thor" (--target thor). {USE_CPU}'
            target = require_gpu(way_out).target.name
    chosen = parse_target(target)
    if not gpu or gpu.sm != chosen.sm:
        return Destination(chosen, None, jetpack_level(chosen, jetpack), device)
    if jetpack is not None:
        raise EdgeLLMError("jetpack is for compiling off the board. Here the installed TensorRT decides; leave it out.")
    memory = min(gpu.memory, chosen.memory or gpu.memory) if chosen in SMALL_BOARDS.values() else gpu.memory
    return Destination(replace(gpu.target, memory=memory), gpu, None, device)
