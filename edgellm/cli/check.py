"""`edgellm check`."""

from edgellm.base.options import DEFAULT_ADAPTERS, PREFILL_CHUNK
from edgellm.cli import flags
from edgellm.cli.output import emit, progress, size, summary


def check(
    model: flags.Source,
    target: flags.Target = "auto",
    dtype: flags.DType = None,
    max_context: flags.MaxContext = None,
    max_batch: flags.MaxBatch = 1,
    kernels: flags.Kernels = "auto",
    prefill_chunk: flags.PrefillChunk = PREFILL_CHUNK,
    memory: flags.Memory = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    vision: flags.Vision = None,
    max_image_tokens: flags.MaxImageTokens = None,
    as_json: flags.Json = False,
    quantize: flags.Quantize = None,
    speculate: flags.Speculate = 0,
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
    """Say from the config alone whether a model compiles and fits."""
    options = flags.options_among(locals())
    with progress() as tell:
        from edgellm.api.pipeline import analyse, from_source
        from edgellm.lowering.destination import find_destination
        from edgellm.tools.describe import describe

        where = find_destination(target)
        analysis = from_source(model, options, lambda source: analyse(source, where.target, tell))
    report, available = describe(analysis.manifest, analysis.plan), analysis.available_memory
    fits = report["memory"]["total"] <= available if available else None
    report |= {"compiles": True, "fits": fits, "available_memory": available}
    if available:
        verdict = f"It compiles, and {'fits' if fits else 'does not fit'} in {size(available)}."
    else:
        verdict = "It compiles. To learn whether it fits, give the card's GiB with --memory."
    emit(report, as_json, [*summary(report), verdict])
    analysis.check_fit()
