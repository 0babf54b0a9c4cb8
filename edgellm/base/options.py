"""What a compile is asked for, checked before any work starts."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

from edgellm.errors import EdgeLLMError

DTYPES = ("float16", "bfloat16", "float32")
DEVICES = ("cuda", "cpu")
USE_CPU = 'To run the same IR on the CPU reference, pass device="cpu" (--device cpu).'
DEFAULT_CONTEXT = 4096
PREFILL_CHUNK = 512
MAX_BATCH = 256
MAX_LAYERS = 1024
MAX_COUNT = 2**16  # of heads, experts or labels
MAX_WIDTH = 2**24  # of a vocabulary, or any other size in a config
MAX_BUFFER_BYTES = 2**32  # of the buffers and vectors that a model's code makes on the host
MAX_DRAFTS = 7  # with the token before them, the rows that the GEMV kernels take
NGRAM = "ngram"  # the one `draft` that is not a checkpoint
DEFAULT_DRAFTS = 3  # of a drafter with weights. N-grams cost nothing, and get the most
MAX_LORA_RANK, DEFAULT_ADAPTERS = 256, 4
MAX_LOGPROBS = 20  # of the likeliest tokens, reported beside each new one
DEFAULT_IMAGE_TOKENS, MAX_IMAGE_TOKENS = 1280, 16384
MAX_ASPECT = 200  # of an image's sides
ROUNDED_FORMATS = ("int4", "int8", "fp8", "nvfp4")
GROUP_SIZES = (32, 64, 128, 256)
SELF = "self"  # the one `calibration` that is not a file


@dataclass(frozen=True)
class Options:
    dtype: str | None = None
    max_context: int | None = None
    max_batch: int = 1
    kernels: str = "auto"
    link: str = "auto"
    random_weights: bool = False
    prefill_chunk: int = PREFILL_CHUNK
    memory: float | None = None  # GiB that the model must fit in
    trust_remote_code: bool = False
    quantize: str | None = None
    quantize_head: bool = False
    activations: str = "auto"
    kv_cache: str | None = None
    speculate: int = 0
    vision: bool | None = None  # whether to include the checkpoint's vision tower
    max_image_tokens: int | None = None
    prefix_cache: bool = True
    draft: str | None = None  # NGRAM, or a hub id or folder. With none, `speculate` takes the checkpoint's MTP head
    calibration: str | tuple[str, ...] | None = None  # SELF, a text file, or texts
    group_size: int | None = None
    quantize_embeddings: bool = False
    head_format: str | None = None  # of the head and the embeddings, where they are rounded
    revision: str | None = None  # of a hub model
    lora_rank: int = 0  # of the adapters that may be loaded at run time
    max_adapters: int = DEFAULT_ADAPTERS  # on the device at once

    def __post_init__(self) -> None:
        if self.dtype is not None:  # it may be a torch.dtype
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", self.dtype, (None, *DTYPES))
        check_choice("kernels", self.kernels, ("auto", "none"))
        check_choice("link", self.link, ("auto", "split", "plugin"))
        for name in ("quantize", "kv_cache", "head_format"):  # formats are often written in capitals
            object.__setattr__(self, name, str(value).lower() if (value := getattr(self, name)) else None)
        self._settle_rounding()
        check_choice("activations", self.activations, ("auto", "float", "rounded"))
        check_choice("kv_cache", self.kv_cache, (None, "fp8"))
        check_integer("speculate", self.speculate, 0, MAX_DRAFTS)
        check_integer("max_batch", self.max_batch, 1, MAX_BATCH)
        check_integer("lora_rank", self.lora_rank, 0, MAX_LORA_RANK)
        check_integer("max_adapters", self.max_adapters, 1, MAX_BATCH)
        check_integer("prefill_chunk", self.prefill_chunk, 2, 4096)
        if self.max_context is not None:
            check_integer("max_context", self.max_context, 2, 2**24)
        if self.draft is not None:
            self._settle_draft()
        if not isinstance(self.vision, bool | None):
            raise EdgeLLMError(f"vision must be True, False or None, not {self.vision!r}.")
        if self.revision is not None and not (isinstance(self.revision, str) and self.revision.strip()):
            raise EdgeLLMError(f"revision must be a branch, a tag or a commit, not {self.revision!r}.")
        check_flag("prefix_cache", self.prefix_cache)
        if self.max_image_tokens is not None:
            check_integer("max_image_tokens", self.max_image_tokens, 4, MAX_IMAGE_TOKENS)
        if self.memory is not None and not (isinstance(self.memory, Real) and 0 < float(self.memory) < math.inf):
            raise EdgeLLMError(f"memory must be a positive number of GiB, not {self.memory!r}.")

    @property
    def mtp(self) -> bool:
        """Whether the checkpoint's own head drafts."""
        return self.speculate > 0 and self.draft is None

    @property
    def speculation_option(self) -> str:
        """The one to name in a refusal; empty with no speculation."""
        return "draft" if self.draft else "speculate" if self.speculate else ""

    def _settle_rounding(self) -> None:
        check_choice("quantize", self.quantize, (None, *ROUNDED_FORMATS))
        check_choice("head_format", self.head_format, (None, *ROUNDED_FORMATS))
        check_flag("quantize_embeddings", self.quantize_embeddings)
        table = next((name for name in ("quantize_head", "quantize_embeddings") if getattr(self, name)), None)
        if table and not (self.quantize or self.head_format):
            raise EdgeLLMError(f"{table} goes with quantize. Give a format too, or for it alone, head_format.")
        if self.head_format and not table:
            raise EdgeLLMError("head_format goes with quantize_head or quantize_embeddings. Give one of them too.")
        if self.group_size is not None:
            if not isinstance(self.group_size, int) or self.group_size not in GROUP_SIZES:
                raise EdgeLLMError(f"group_size must be one of {GROUP_SIZES}, not {self.group_size!r}.")
            if self.quantize not in ("int4", "int8"):
                raise EdgeLLMError('group_size goes with quantize="int4" or "int8". Other formats have their own.')
        if (given := self.calibration) is None:
            return
        if isinstance(given, os.PathLike):
            given = os.path.join(os.curdir, os.path.expanduser(given))
        elif isinstance(given, list):
            given = tuple(given)
        texts = given if isinstance(given, tuple) else (given,)
        if not all(isinstance(text, str) for text in texts) or not any(text.strip() for text in texts):
            raise EdgeLLMError(f'calibration must be "{SELF}", a text file, or a list of strings that has some text.')
        if not self.quantize:
            raise EdgeLLMError("calibration goes with quantize. Give a format too.")
        if self.random_weights:
            raise EdgeLLMError("calibration does not go with random_weights, which have no values yet. Leave one out.")
        object.__setattr__(self, "calibration", given)

    def _settle_draft(self) -> None:
        if isinstance(self.draft, os.PathLike):
            object.__setattr__(self, "draft", os.path.join(os.curdir, os.path.expanduser(self.draft)))
        if not isinstance(self.draft, str) or not self.draft.strip():
            given = repr(self.draft) if isinstance(self.draft, str | int) else f"a {type(self.draft).__name__}"
            raise EdgeLLMError(f'draft must be "{NGRAM}", a hub id or a folder, not {given}.')
        most = min(self.prefill_chunk, self.max_context or DEFAULT_CONTEXT) - 1
        default = min(MAX_DRAFTS if self.draft == NGRAM else DEFAULT_DRAFTS, most)
        object.__setattr__(self, "speculate", self.speculate or default)


def refuse_unavailable(**options: object) -> None:
    for name, value in options.items():
        if value is not None and not (isinstance(value, int) and value == 0):
            raise EdgeLLMError(f"{name} is for language models, not plain modules. Leave it out.")


def check_freeze(freeze: object, fallback: object) -> None:
    check_flag("freeze", freeze)
    if freeze and fallback:
        raise EdgeLLMError(
            "freeze does not go with fallback, since the ops left to PyTorch would still read the live weights. "
            "Leave one of them out."
        )


def check_max_sms(max_sms: object, device: str, is_module: bool) -> None:
    if max_sms is None:
        return
    check_integer("max_sms", max_sms, 1, 1024)
    if is_module:
        raise EdgeLLMError("max_sms does not go with a plain module, which runs on its caller's stream. Leave it out.")
    if device == "cpu":
        raise EdgeLLMError('max_sms limits a GPU, and does not go with device="cpu". Leave it out.')


def check_names(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise EdgeLLMError(f"Unknown {kind} {unknown[0]!r}. The {kind}s are {', '.join(known)}.")


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise EdgeLLMError(f"{name} must be one of {', '.join(c for c in choices if c)}, not {value!r}.")


def check_integer(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        raise EdgeLLMError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise EdgeLLMError(f"{name} must be True or False, not {value!r}.")
