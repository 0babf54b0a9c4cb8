"""`edgellm export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edgellm.base.options import DEFAULT_ADAPTERS, PREFILL_CHUNK
from edgellm.cli import flags
from edgellm.cli.output import emit, progress, summary


def export(
    model: flags.Source,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The bundle to write.")],
    target: flags.Target = "auto",
    dtype: flags.DType = None,
    max_context: flags.MaxContext = None,
    max_batch: flags.MaxBatch = 1,
    kernels: flags.Kernels = "auto",
    link: flags.Link = "auto",
    quantize: flags.Quantize = None,
    speculate: flags.Speculate = 0,
    random_weights: flags.RandomWeights = False,
    prefill_chunk: flags.PrefillChunk = PREFILL_CHUNK,
    memory: flags.Memory = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    vision: flags.Vision = None,
    max_image_tokens: flags.MaxImageTokens = None,
    jetpack: flags.JetPack = None,
    standalone: Annotated[bool, Option("--standalone", help="Write one engine with its weights inside.")] = False,
    as_json: flags.Json = False,
    quantize_head: flags.QuantizeHead = False,
    activations: flags.Activations = "auto",
    kv_cache: flags.KvCache = None,
    prefix_cache: flags.PrefixCache = True,
    draft: flags.Draft = None,
    group_size: flags.GroupSize = None,
    quantize_embeddings: flags.QuantizeEmbeddings = False,
    head_format: flags.HeadFormat = None,
    calibration: flags.Calibration = None,
    revision: flags.Revision = None,
    lora_rank: flags.LoraRank = 0,
    max_adapters: flags.MaxAdapters = DEFAULT_ADAPTERS,
) -> None:
    """Compile a model, and write it as a bundle."""
    options = flags.options_among(locals())
    with progress() as tell:
        from edgellm.lowering.destination import find_destination
        from edgellm.tools.describe import describe

        where = find_destination(target, jetpack)
        result: Any
        if standalone:
            from edgellm.api.engine_export import export_engine

            result = export_engine(model, where, options, output, tell)
        else:
            from edgellm.api import pipeline

            result = pipeline.export(model, where, options, output, tell)
    if standalone:
        needs = "needs edgellm.register_plugins()" if result["plugins"] else "has plain layers only"
        emit(
            result,
            as_json,
            [f"Wrote {output}. Its engine is for {result['target']} and {result['tensorrt']}, and {needs}."],
        )
        return
    manifest = result.manifest
    report = {"bundle": str(output), "engines": manifest.engines, **describe(manifest, result.plan)}
    unused = manifest.unused_tensors
    notes = [f"Left out {len(unused)} tensors that the bundle does not use, such as {unused[0]}."] if unused else []
    could_calibrate = not (calibration or random_weights or result.source.model.config.is_encoder_decoder)
    if could_calibrate and manifest.quantize in ("int4", "nvfp4"):
        notes.append("Weights were rounded to the nearest. --calibration self takes longer, and is more accurate.")
    emit(report, as_json, [*summary(report), *notes, f"Wrote {output}. {manifest.engine_note}"])
