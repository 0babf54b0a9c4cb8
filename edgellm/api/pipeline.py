"""The way from a model to a bundle."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from edgellm import bundle
from edgellm.api.drafter import CompiledDrafter, open_drafter_weights
from edgellm.base.artifacts import Artifacts
from edgellm.base.options import SELF, Options
from edgellm.base.targets import GIB, Target
from edgellm.canary import trials
from edgellm.canary.record import record
from edgellm.errors import EdgeLLMError
from edgellm.frontend.calibration.walk import Calibration
from edgellm.frontend.export import refusing
from edgellm.frontend.families.choice import open_source
from edgellm.frontend.families.encoder_decoder import trace_encoder_decoder
from edgellm.frontend.families.qwen3_tts.source import SpeechSource
from edgellm.frontend.families.text_encoder.source import EncoderSource
from edgellm.frontend.families.vision.tower import trace_with_tower
from edgellm.frontend.quantized.choice import LowBits
from edgellm.frontend.release import suspecting_release
from edgellm.frontend.source import Source
from edgellm.frontend.trace import refusal, trace
from edgellm.frontend.weights import Weights
from edgellm.ir import Module, Value
from edgellm.kernels.nvrtc import compile_kernel, cubin_key
from edgellm.lowering.destination import Destination
from edgellm.passes import portable_passes, run_passes
from edgellm.passes.pack import part_name
from edgellm.passes.plan import Plan

Progress = Callable[[str], None]  # is told what starts now


@dataclass
class Analysis:
    """All that follows from the config, before any weight is read."""

    source: Source
    module: Module
    plan: Plan
    manifest: bundle.Manifest
    low_bits: LowBits
    drafter: CompiledDrafter | None
    calibration: Calibration | None

    @property
    def available_memory(self) -> int | None:
        asked = self.source.options.memory
        return int(asked * GIB) if asked else self.plan.target.memory

    def check_fit(self) -> None:
        if self.available_memory:
            self.plan.check_fit(self.available_memory, f"the {self.plan.target.name} device")


def _trace(source: Source) -> tuple[Module, dict[str, Any]]:
    """The model's programs, and what the loop around them must know."""
    if source.options.lora_rank and (
        isinstance(source, SpeechSource | EncoderSource) or source.model.config.is_encoder_decoder
    ):
        raise EdgeLLMError(f"lora_rank is for decoder-only models, not {type(source.model).__name__}. Leave it out.")
    if isinstance(source, SpeechSource):
        return source.trace(), source.task
    if isinstance(source, EncoderSource):
        return source.trace()
    if source.model.config.is_encoder_decoder:
        return trace_encoder_decoder(source)
    return trace_with_tower(source) if source.has_tower else trace(source), source.images


def from_source(model: object, options: Options, work: Callable[[Source], Analysis]) -> Analysis:
    """A tower that nobody asked for must not keep the text model from compiling. It is left out, with a warning."""
    source = open_source(model, options)
    try:
        return work(source)
    except Exception as error:  # any that the text model has a part in comes again below
        if source.needs_tower or not source.has_tower:
            raise
        cause = str(error)
    source = open_source(model, replace(options, vision=False))
    source.images = {"no_tower": cause}
    analysis = work(source)
    logging.getLogger("edgellm").warning("Compiled for text only. %s", cause)
    return analysis


@suspecting_release()
def analyse(source: Source, target: Target, progress: Progress) -> Analysis:
    progress("Tracing the model")
    options, generation = source.options, source.generation_defaults()
    calibration = Calibration(source) if options.calibration else None
    module, task = _trace(source)
    link = "plugin" if options.link == "plugin" else "split"
    low_bits = LowBits(source)
    progress("Running the passes")
    with refusing(source.model, refusal):
        lora = options.lora_rank, min(options.max_adapters, options.max_batch)
        reports = run_passes(module, portable_passes(*low_bits.choosers, lora=lora))
    low_bits.require_tables()
    drafter = None
    if source.drafter:
        progress("Tracing the drafter")
        drafter = CompiledDrafter(low_bits, source.drafter, module)
    packings = low_bits.packings | (drafter.packings if drafter else {})
    with refusing(source.model, refusal):
        plan = Plan(module, target, options.kernels, source.context, link, options.speculate, options.prefix_cache)
    name, revision = source.origin
    manifest = bundle.Manifest(
        name,
        type(source.model).__name__,
        target.name,
        source.dtype,
        source.context,
        options.max_batch,
        options.kernels,
        generation,
        link,
        passes=[asdict(report) for report in reports],
        speculate=options.speculate,
        draft=options.draft or "",
        prefix_cache=options.prefix_cache,
        quantize=options.quantize or "",
        packed={name: packing.format for name, packing in packings.items()},
        rounded_inputs=[name for name, packing in packings.items() if packing.quantize_inputs],
        task=task,
        rounded={name: packing.group for name, packing in low_bits.rounded.items()},
        revision=revision,
        tables=low_bits.tables,
        calibration="" if not calibration else "text" if calibration.texts else SELF,
        lora_rank=options.lora_rank,
    )
    return Analysis(source, module, plan, manifest, low_bits, drafter, calibration)


@suspecting_release()
def export(
    model: object,
    where: Destination,
    options: Options,
    path: Path,
    progress: Progress = lambda _: None,
    build: bool = True,
) -> Analysis:
    tensorrt = where.tensorrt  # its lack is refused before any work
    if options.link == "plugin":
        tensorrt.require_plugins()
    with bundle.replacing(path) as folder:
        progress("Reading the config")
        return from_source(model, options, partial(_write, where, folder, progress, build))


def _write(where: Destination, folder: Path, progress: Progress, build: bool, source: Source) -> Analysis:
    target = where.target
    source.open_weights(fetch=False)
    open_drafter_weights(source, fetch=False)
    tokenizer = source.tokenizer()
    analysis = analyse(source, target, progress)
    analysis.check_fit()
    if source.open_weights(fetch=True) | open_drafter_weights(source, fetch=True):
        analysis = analyse(source, target, progress)
        analysis.check_fit()
    plan, manifest, low_bits = analysis.plan, analysis.manifest, analysis.low_bits
    weights, drafter = Weights(analysis.module, source, low_bits.parts), analysis.drafter

    def owner(value: Value) -> Weights | CompiledDrafter:
        return drafter if drafter and value.name in drafter.values else weights

    own = [value for value in plan.weights.values() if owner(value) is weights]
    unused = source.bind({name for value in own for name in weights.origins(value)})
    manifest.unused_tensors = [key for key in unused if key not in low_bits.scales_used]
    low_bits.report_wide({name for value in own for name in weights.leaves(value)})
    low_bits.report_kept()
    if drafter:
        drafter.bind()
    manifest.random_weights = [name for name, value in plan.weights.items() if owner(value).is_random(value)]
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / bundle.TOKENIZER)
    if build:
        manifest.engines = where.engines
        _build(plan, manifest, where, Artifacts([folder]), progress)
    stored = [value for name, value in plan.weights.items() if name not in manifest.random_weights]
    with TemporaryDirectory(dir=folder) as scratch:  # the system's folder may be in memory
        if analysis.calibration:
            calibrated, places = analysis.calibration.run(low_bits, Path(scratch), progress), weights.places(own)
            manifest.calibrated = {name: places[part_name(name, "codes")] for name in calibrated}
        progress("Writing the weights")
        bundle.write_weights(folder, stored, lambda value: owner(value).blocks(value))
    if build and trials.is_enabled() and not manifest.random_weights:
        _record_canary(analysis, folder, progress)
    bundle.write_description(folder, manifest, analysis.module)
    return analysis


def _record_canary(analysis: Analysis, folder: Path, progress: Progress) -> None:
    if analysis.manifest.link == "plugin":
        logging.getLogger("edgellm").warning('link="plugin" joins all layers in one engine, so there is no canary.')
        return
    progress("Recording the canary")
    (folder / bundle.CANARY).write_bytes(record(analysis.module, analysis.manifest.speculate, folder / bundle.WEIGHTS))


def _build(plan: Plan, manifest: bundle.Manifest, where: Destination, artifacts: Artifacts, progress: Progress) -> None:
    kernels, target = plan.kernels(manifest.random_weights), plan.target
    for n, kernel in enumerate(kernels, 1):
        progress(f"Compiling kernel {n} of {len(kernels)}")
        artifacts.get(cubin_key(kernel, target), "cubin", partial(compile_kernel, kernel, target))
    for n, network in enumerate(plan.networks, 1):
        progress(f"Building engine {n} of {len(plan.networks)}")
        where.build(network, artifacts)
