"""The way from a model to a bundle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from edgellm import bundle
from edgellm.artifacts import Artifacts
from edgellm.errors import UnsupportedError
from edgellm.frontend.source import Source
from edgellm.frontend.trace import refusal, trace
from edgellm.frontend.weights import Weights
from edgellm.ir import Module
from edgellm.kernels.nvrtc import compile_kernel, cubin_key
from edgellm.lowering.build import build_engine, engine_key
from edgellm.lowering.library import find_tensorrt
from edgellm.options import Options
from edgellm.passes import portable_passes, run_passes
from edgellm.plan import Plan
from edgellm.runtime.driver import Gpu, find_gpu, require_gpu
from edgellm.targets import GIB, Target, parse_target

Progress = Callable[[str], None]  # is told what starts now


@dataclass
class Analysis:
    """All that follows from the config, before any weight is read."""

    source: Source
    module: Module
    plan: Plan
    manifest: bundle.Manifest

    @property
    def available_memory(self) -> int | None:
        asked = self.source.options.memory
        return int(asked * GIB) if asked else self.plan.target.memory

    def check_fit(self) -> None:
        if self.available_memory:
            self.plan.check_fit(self.available_memory, f"the {self.plan.target.name} device")


def resolve_target(name: str) -> tuple[Target, Gpu | None]:
    """The target, and this machine's GPU if it is one of that kind."""
    if str(name).strip().lower() == "auto":
        name = require_gpu('To compile for another machine, name its target, such as "sm110" or "sm87".').target.name
    target, gpu = parse_target(name), find_gpu()
    return (gpu.target, gpu) if gpu and gpu.sm == target.sm else (target, None)


def analyse(source: Source, target: Target, progress: Progress) -> Analysis:
    progress("Tracing the model")
    module, options = trace(source), source.options
    progress("Running the passes")
    try:
        reports = run_passes(module, portable_passes())
        plan = Plan(module, target, options.kernels, source.context)
    except UnsupportedError as error:
        raise refusal(source.model, str(error)) from error
    manifest = bundle.Manifest(
        source.name,
        type(source.model).__name__,
        target.name,
        source.dtype,
        source.context,
        options.max_batch,
        options.kernels,
        source.generation_defaults(),
        passes=[asdict(report) for report in reports],
    )
    return Analysis(source, module, plan, manifest)


def export(
    model: object, target_name: str, options: Options, path: Path, progress: Progress = lambda _: None
) -> Analysis:
    target, gpu = resolve_target(target_name)
    find_tensorrt(gpu_present=gpu is not None)
    with bundle.replacing(path) as folder:
        progress("Reading the config")
        source = Source(model, options)
        source.open_weights(fetch=False)
        analysis = analyse(source, target, progress)
        analysis.check_fit()
        if source.open_weights(fetch=True):
            analysis = analyse(source, target, progress)
            analysis.check_fit()
        plan, manifest, weights = analysis.plan, analysis.manifest, Weights(analysis.module, source)
        manifest.unused_tensors = source.bind(
            {name for value in plan.weights.values() for name in weights.origins(value)}
        )
        manifest.random_weights = [name for name, value in plan.weights.items() if weights.is_random(value)]
        if (tokenizer := source.tokenizer()) is not None:
            tokenizer.save_pretrained(folder / bundle.TOKENIZER)
        manifest.engines = "built" if gpu or target.rtx_sm == target.sm else "trial"
        _build(plan, manifest, gpu, Artifacts([folder]), progress)
        progress("Writing the weights")
        stored = [value for name, value in plan.weights.items() if name not in manifest.random_weights]
        bundle.write_weights(folder, stored, weights.blocks)
        bundle.write_description(folder, manifest, analysis.module)
    return analysis


def _build(plan: Plan, manifest: bundle.Manifest, gpu: Gpu | None, artifacts: Artifacts, progress: Progress) -> None:
    kernels, target, tensorrt = plan.kernels(manifest.random_weights), plan.target, find_tensorrt(gpu_present=bool(gpu))
    for n, kernel in enumerate(kernels, 1):
        progress(f"Compiling kernel {n} of {len(kernels)}")
        artifacts.get(cubin_key(kernel, target), "cubin", partial(compile_kernel, kernel, target))
    for n, network in enumerate(plan.networks, 1):
        progress(f"Building engine {n} of {len(plan.networks)}")
        engine = build_engine(network, tensorrt, None if gpu else target.rtx_sm)
        if manifest.engines == "built":
            artifacts.store(engine_key(network, tensorrt, target), "engine", engine)
