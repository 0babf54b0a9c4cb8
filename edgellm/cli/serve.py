"""`edgellm serve`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgellm.base.options import DEFAULT_ADAPTERS, Options
from edgellm.base.paths import user_path
from edgellm.cli import flags
from edgellm.cli.adapters import parse_adapters
from edgellm.cli.run import is_compiled, open_model
from edgellm.errors import EdgeLLMError
from edgellm.server.options import ServerOptions

KEY_VARIABLE = "EDGELLM_API_KEY"
Origins = list[str] | None


def serve(
    models: Annotated[list[str], Argument(metavar="DIR|MODEL...", help="Bundles, or models to compile first.")],
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 is every network.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(help=f"What clients must send. The default is ${KEY_VARIABLE}.")] = None,
    device: flags.Device = "cuda",
    name: Annotated[list[str] | None, Option(help="What clients call a model. Give one for each, in order.")] = None,
    allow_origin: Annotated[Origins, Option(help="Of web pages that may call it, or *. May be repeated.")] = None,
    allow_images_from: Annotated[Origins, Option(help="An origin to fetch image URLs from. May be repeated.")] = None,
    max_body: Annotated[int, Option(help="MiB in a request.")] = ServerOptions.max_body,
    max_queue: Annotated[int, Option(help="Requests that may wait for each model.")] = ServerOptions.max_queue,
    drain_seconds: Annotated[int, Option(help="For requests to end after SIGTERM.")] = ServerOptions.drain_seconds,
    no_prefix_cache: Annotated[bool, Option("--no-prefix-cache", help="Compute each prompt from its start.")] = False,
    access_log: Annotated[bool, Option("--access-log", help="Log each request's address, path and status.")] = False,
    target: flags.Target = "auto",
    dtype: flags.DType = None,
    max_context: flags.MaxContext = None,
    max_batch: flags.MaxBatch = 1,
    kernels: flags.Kernels = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
    quantize: flags.Quantize = None,
    quantize_head: flags.QuantizeHead = False,
    activations: flags.Activations = "auto",
    kv_cache: flags.KvCache = None,
    speculate: flags.Speculate = 0,
    draft: flags.Draft = None,
    vision: flags.Vision = None,
    max_image_tokens: flags.MaxImageTokens = None,
    group_size: flags.GroupSize = None,
    quantize_embeddings: flags.QuantizeEmbeddings = False,
    head_format: flags.HeadFormat = None,
    calibration: flags.Calibration = None,
    revision: flags.Revision = None,
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A LoRA adapter of the first model. May be repeated.")
    ] = None,
    lora_rank: flags.LoraRank = 0,
    max_adapters: flags.MaxAdapters = DEFAULT_ADAPTERS,
) -> None:
    """Serve models through OpenAI's and Anthropic's APIs."""
    options = flags.options_among(locals())
    allowed = ServerOptions(
        os.environ.get(KEY_VARIABLE) if api_key is None else api_key,
        allow_origin or (),
        allow_images_from or (),
        max_body,
        max_queue,
        drain_seconds,
        not no_prefix_cache,
        access_log,
    )
    sources = dict(zip(_names(models, name), models, strict=True))
    adapters = parse_adapters(adapter or (), sources)
    # A compile's flags are for the models that need one. With bundles alone they are refused.
    bundles = [source for source in models if is_compiled(source, "auto", Options())]
    if bundles == models:
        is_compiled(models[0], target, options)

    from edgellm.server import process

    with process.bind(host, port) as listener:
        loaded = {}
        for own, source in sources.items():
            how = ("auto", Options()) if source in bundles else (target, options)
            loaded[own] = open_model(source, *how, device, warm_up=True, adapters=adapters)
            options, adapters = replace(options, lora_rank=0), {}  # they are the first model's
        process.run(loaded, listener, allowed)


def _names(sources: list[str], given: list[str] | None) -> list[str]:
    """By default a hub id, or a folder's own name."""
    if given and len(given) != len(sources):
        raise EdgeLLMError(f"There are {len(sources)} models and {len(given)} of --name. Give one for each, or none.")
    names = given or [Path(os.path.abspath(user_path(s))).name if user_path(s).exists() else s for s in sources]
    if not all(name and name.isprintable() for name in names):
        raise EdgeLLMError("A model's name is empty or cannot be printed. Give each model a --name.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise EdgeLLMError(f"Two models would both be served as {twice[0]}. Give each model a --name.")
    return names
