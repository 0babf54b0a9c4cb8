"""Refusals. Each message names the cause and the way out."""

from collections.abc import Sequence
from typing import Any


class EdgeLLMError(Exception):
    """Base of every refusal."""

    generations: Sequence[Any] = ()  # of a call that failed midway. Those whose stop reason is not "error" are whole


class UnsupportedError(EdgeLLMError):
    """The model does something that the compiler does not model."""


class CheckpointError(EdgeLLMError):
    """A checkpoint is missing, damaged or at odds with its config."""


class BundleError(EdgeLLMError):
    """A bundle cannot be read or written."""


class DeviceError(EdgeLLMError):
    """The GPU, its driver, NVRTC or TensorRT is missing or failed."""


class OutOfMemoryError(DeviceError):
    """The GPU has too little memory left."""


class ContextLengthError(EdgeLLMError):
    """A prompt has more tokens than the model was compiled for."""


class NotFiniteError(EdgeLLMError):
    """A model's results hold NaN or infinity."""

    @classmethod
    def of(cls, what: str = "logits") -> "NotFiniteError":
        return cls(
            f'The model\'s {what} are not finite. If it overflows float16, compile it with dtype="bfloat16" or '
            '"float32". Otherwise the checkpoint may be corrupt: check it with `edgellm verify`, or download it again.'
        )


class CompilerError(EdgeLLMError):
    """A stage of the compiler produced something invalid: a bug in edgellm."""


def first_line(error: BaseException) -> str:
    """Another library's message, cut down to quote in one of ours."""
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return (f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first).rstrip(".")[:300]
