"""`edgellm bench`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any

from typer import Option

from edgellm.base.options import check_max_sms
from edgellm.base.paths import user_path
from edgellm.cli import flags
from edgellm.cli.output import emit, progress, size
from edgellm.cli.run import is_compiled
from edgellm.errors import EdgeLLMError


def bench(
    model: flags.BundleOrSource,
    context: Annotated[int, Option(help="Tokens in each prompt.")] = 512,
    new_tokens: Annotated[int, Option(help="Tokens to generate.")] = 128,
    batch: Annotated[int, Option(help="Sequences that decode together.")] = 1,
    repeats: Annotated[int, Option(help="Timed runs, of which the median is shown.")] = 3,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    profile: Annotated[bool, Option("--profile", help="Show the time by kernel and engine.")] = False,
    as_json: flags.Json = False,
    dtype: flags.DType = None,
    max_context: flags.MaxContext = None,
    kernels: flags.Kernels = "auto",
    quantize: flags.Quantize = None,
    quantize_head: flags.QuantizeHead = False,
    speculate: flags.Speculate = 0,
    random_weights: flags.RandomWeights = False,
    max_sms: Annotated[int | None, Option(help="Run on at most this many of the GPU's SMs.")] = None,
    draft: flags.Draft = None,
    group_size: flags.GroupSize = None,
    quantize_embeddings: flags.QuantizeEmbeddings = False,
    head_format: flags.HeadFormat = None,
    revision: flags.Revision = None,
) -> None:
    """Time a model on this GPU, against the rate at which its memory can be read."""
    from edgellm.api.loading import compile_model
    from edgellm.bundle import Bundle
    from edgellm.lowering.destination import find_destination
    from edgellm.tools.bench import measure
    from edgellm.tools.bench.module import bench_module

    options = flags.options_among(locals())
    case = measure.Case(context, new_tokens, batch, repeats, temperature, profile)
    with progress() as tell:
        if is_compiled(model, "auto", options):
            bundle = Bundle(user_path(model).resolve())
        else:
            bundle = compile_model(model, find_destination("auto"), replace(options, max_batch=batch), tell).bundle
        tell("Measuring")
        is_module = bool(bundle.manifest.signature)
        check_max_sms(max_sms, "cuda", is_module)
        if is_module and case != measure.Case(repeats=repeats):
            raise EdgeLLMError("A plain module is timed at its examples' shapes. Give only --repeats and --json.")
        report = bench_module(bundle, repeats) if is_module else measure.bench(bundle, case, max_sms)
    emit(report, as_json, module_lines(report) if is_module else lines(report))


def module_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"{report['architecture']} on {report['gpu']}, {'frozen' if report['frozen'] else 'not frozen'}"
    yield from (f"{name}: {described}" for name, described in report["inputs"].items())
    yield f"A call with its arrays on the GPU: {1e3 * report['call_seconds']:.3f} ms"
    yield f"A call with numpy arrays: {1e3 * report['host_call_seconds']:.3f} ms"


def lines(report: Mapping[str, Any]) -> Iterator[str]:
    case, ceiling, drafts = report["case"], report["ceiling_bytes_per_second"], report["speculation"]
    low, high = (1e3 * seconds for seconds in report["step_seconds_range"])
    yield f"{report['source']} on {report['gpu']}, {report['sms']} SMs: {report['dtype']}, batch {case['batch']}"
    yield f"First token: {1e3 * report['first_token_seconds']:.2f} ms, after {case['context']:,} tokens of prompt"
    yield (
        f"Decode: {report['tokens_per_second']:,.1f} tokens/s, {1e3 * report['step_seconds']:.3f} ms a "
        f"{'round' if drafts else 'step'} ({low:.3f} to {high:.3f})"
    )
    if drafts:
        yield (
            f"Speculation: {drafts['acceptance_length']:.2f} tokens a round, {1e3 * drafts['draft_seconds']:.3f} ms "
            f"to draft and {1e3 * drafts['verify_seconds']:.3f} ms to verify"
        )
    yield (
        f"Reads: {report['bytes_per_token'] / 1e9:.3f} GB a token at {report['bytes_per_second'] / 1e9:,.0f} GB/s, "
        f"{report['share_of_ceiling']:.1%} of the ceiling of {ceiling / 1e9:,.0f} GB/s"
    )
    yield (
        f"Peak memory: {size(report['peak_memory'])}, with weights of {size(report['memory']['weights'])} and state "
        f"of {size(report['memory']['state'])}; {size(report['memory_in_use'])} in use on the whole GPU"
    )
    for program, kinds in groupby(report.get("profile", ()), lambda kind: kind["program"]):
        yield f"{program}, with each kind of step timed alone:"
        yield "       ms  steps  us each       MB  of ceiling"
        for kind in kinds:
            seconds, count = kind["seconds"], kind["count"]
            yield (
                f"{1e3 * seconds:9.3f} {count:6} {1e6 * seconds / count:8.1f} {kind['bytes'] / 1e6:8.1f} "
                f"{kind['bytes'] / seconds / ceiling:11.0%}  {kind['by']} {kind['module']}"
            )
