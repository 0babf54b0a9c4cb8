"""edgellm compiles stock PyTorch models straight to TensorRT."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from edgellm.errors import EdgeLLMError

if TYPE_CHECKING:
    from edgellm.model import Model

__all__ = ["EdgeLLMError", "compile", "load"]
__version__ = "0.1.0"

# Each function imports what it needs, so that `import edgellm` is quick and loading a bundle needs no compiler.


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
) -> Model:
    """Compile a hub id, a checkpoint folder or a loaded transformers model. docs/api.md explains each option.

    The result owns a copy of the weights, and goes onto `device` when it is first used.
    """
    from edgellm.model import compile_model
    from edgellm.options import Options, refuse_unavailable

    refuse_unavailable(
        example_inputs=example_inputs, dynamic_shapes=dynamic_shapes, quantize=quantize, speculate=speculate
    )
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    options = Options(
        name, max_context, max_batch, kernels, link, random_weights, prefill_chunk, memory, trust_remote_code
    )
    return compile_model(model, target, options, device)


def load(path: str | os.PathLike[str], device: str = "cuda") -> Model:
    """Open a bundle on the GPU, building any engine that it lacks, or with `device="cpu"` on the reference."""
    from edgellm.model import Model

    model = Model(Path(path).expanduser().resolve(), device)
    model.start()
    return model
