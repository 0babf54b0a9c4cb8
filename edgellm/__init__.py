"""edgellm compiles stock PyTorch models straight to TensorRT."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

from edgellm.base.lean import explaining_install
from edgellm.base.progress import progress
from edgellm.errors import EdgeLLMError

if TYPE_CHECKING:
    from edgellm.api.model import Model

__all__ = ["EdgeLLMError", "compile", "export_engine", "load", "register_converter", "register_plugins"]
__version__ = "0.1.0"

_Converter = TypeVar("_Converter", bound=Callable[..., Any])

# Each function imports what it needs, so that `import edgellm` is quick and loading a bundle needs no compiler.


@overload
def compile(model: object, target: str = ..., *, example_inputs: None = None, **options: Any) -> Model: ...
@overload
def compile(model: object, target: str = ..., *, example_inputs: object, **options: Any) -> Any: ...
@explaining_install()
def compile(
    model: object,
    target: str = "auto",
    *,
    dtype: str | None = None,
    max_context: int | None = None,
    max_batch: int = 1,
    example_inputs: object = None,
    dynamic_shapes: object = None,
    kernels: str = "auto",
    link: str = "auto",
    quantize: str | None = None,
    speculate: int = 0,
    random_weights: bool = False,
    device: str = "cuda",
    prefill_chunk: int = 512,
    memory: float | None = None,
    trust_remote_code: bool = False,
    jetpack: str | None = None,
    fallback: bool = False,
    quantize_head: bool = False,
    activations: str = "auto",
    kv_cache: str | None = None,
    vision: bool | None = None,
    max_image_tokens: int | None = None,
    max_sms: int | None = None,
    prefix_cache: bool = True,
    freeze: bool = False,
    draft: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | Sequence[str] | None = None,
    group_size: int | None = None,
    quantize_embeddings: bool = False,
    head_format: str | None = None,
    revision: str | None = None,
    lora_rank: int = 0,
    max_adapters: int = 4,
    **unknown: NoReturn,
) -> Any:
    """Compile a language model, or any module that comes with `example_inputs`. docs/api.md explains each option.

    The result goes onto `device` when it is first used.
    """
    from edgellm.base.options import Options, check_max_sms, check_names, refuse_unavailable
    from edgellm.lowering.destination import find_destination

    check_names("option", unknown, list(inspect.signature(compile).parameters)[1:-1])
    options = Options(
        dtype,
        max_context,
        max_batch,
        kernels,
        link,
        random_weights,
        prefill_chunk,
        memory,
        trust_remote_code,
        quantize,
        quantize_head,
        activations,
        kv_cache,
        speculate or 0,
        vision=vision,
        max_image_tokens=max_image_tokens,
        prefix_cache=prefix_cache,
        draft=draft,  # type: ignore[arg-type]  # it makes a string of a path
        calibration=calibration,  # type: ignore[arg-type]
        group_size=group_size,
        quantize_embeddings=quantize_embeddings,
        head_format=head_format,
        revision=revision,
        lora_rank=lora_rank or 0,
        max_adapters=max_adapters,
    )
    check_max_sms(max_sms, device, example_inputs is not None)
    where = find_destination(target, jetpack, device)
    if example_inputs is not None:
        from edgellm.api.modules.compiled import compile_module

        refuse_unavailable(quantize=quantize, draft=draft, speculate=speculate, kv_cache=kv_cache)
        refuse_unavailable(head_format=head_format, revision=revision, lora_rank=lora_rank)
        return compile_module(model, example_inputs, dynamic_shapes, where, options, fallback, freeze)
    if dynamic_shapes is not None or fallback:
        raise EdgeLLMError("dynamic_shapes and fallback are for plain modules, and need example_inputs.")
    if freeze:
        raise EdgeLLMError("freeze is for plain modules, and needs example_inputs. Leave it out.")
    from edgellm.api.loading import compile_model

    with progress() as tell:
        compiled = compile_model(model, where, options, tell)
    compiled.max_sms = max_sms
    return compiled


@explaining_install()
def load(
    path: str | os.PathLike[str],
    device: str = "cuda",
    *,
    prefix_cache: bool | None = None,
    freeze: bool | None = None,
    max_sms: int | None = None,
) -> Any:
    """Open a bundle on the GPU, building any engine that it lacks, or with `device="cpu"` on the reference.

    `prefix_cache` and `freeze` override the options that it was compiled with. `max_sms` keeps it to part of the GPU.
    """
    from edgellm.base.options import check_flag, check_max_sms
    from edgellm.base.paths import user_path
    from edgellm.bundle import Bundle

    bundle = Bundle(user_path(path).resolve())
    loaded: Any
    check_max_sms(max_sms, device, bool(bundle.manifest.signature))
    if freeze is not None:
        check_flag("freeze", freeze)
    if bundle.manifest.signature:
        from edgellm.api.modules.stored import load_module

        loaded = load_module(bundle, device, freeze)
        loaded.start()
    elif freeze:
        raise EdgeLLMError(f"freeze is for plain modules, and {bundle.path} is not one. Leave it out.")
    else:
        from edgellm.api.loading import model_of

        loaded = model_of(bundle, device)
        loaded.max_sms = max_sms
        if prefix_cache is not None:
            check_flag("prefix_cache", prefix_cache)
            loaded.manifest = replace(loaded.manifest, prefix_cache=prefix_cache)
        with progress():
            loaded.start(warm_up=True)
    return loaded


@explaining_install()
def export_engine(
    model: object, path: str | os.PathLike[str], target: str = "auto", *, jetpack: str | None = None, **options: Any
) -> dict[str, Any]:
    """Write one engine with its weights inside, and its description, which is also returned.

    `model` is a language model as `compile` takes it, with `compile`'s options; a bundle; or what `compile` returned.
    """
    from edgellm.api import engine_export
    from edgellm.base.options import Options, check_names
    from edgellm.lowering.destination import find_destination

    check_names("option", options, ["target", "jetpack", *inspect.signature(Options).parameters])
    return engine_export.export_engine(model, find_destination(target, jetpack), Options(**options), Path(path))


@explaining_install()
def register_converter(op: Any) -> Callable[[_Converter], _Converter]:
    """Decorates a function of (builder, *the op's arguments) that writes a torch op in IR. See docs/operators.md."""
    from edgellm.frontend.aten.translator import key_of, translates

    return translates(key_of(op))


def register_plugins() -> None:
    """Call this before TensorRT loads a standalone engine that was made with `link="plugin"`."""
    from edgellm.lowering.library import find_tensorrt
    from edgellm.plugins.binding import register

    register(find_tensorrt(gpu_present=True).api)
