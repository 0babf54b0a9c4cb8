"""Skeletons: models whose parameters have a shape and a type but take no memory. Buffers stay real."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)

from edgellm.base.options import MAX_BUFFER_BYTES
from edgellm.base.targets import GIB
from edgellm.errors import UnsupportedError, first_line
from edgellm.frontend.hf import compat

# The classes of models that read more than text. Those that hear are listed with the text-to-text ones.
MULTIMODAL = (
    (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText),
    (MODEL_FOR_MULTIMODAL_LM_MAPPING, AutoModelForMultimodalLM),
    (MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, AutoModelForSeq2SeqLM),
)
_one_at_a_time = threading.RLock()


def auto_class(config: Any, whole: bool = False) -> Any:
    """The `whole` model has its towers, as has one with no class for its text alone. Text never reaches them."""
    if config.is_encoder_decoder:
        return AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else AutoModelForSeq2SeqLM
    if whole or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return next((auto for kinds, auto in MULTIMODAL if type(config) in kinds), AutoModelForCausalLM)
    return AutoModelForCausalLM


class AbsentTower(nn.Module):
    def __init__(self, config: Any, cause: str) -> None:
        super().__init__()
        self.config, self.cause = config, cause

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"a part that transformers cannot build ({self.cause})")


@contextmanager
def without_missing_towers() -> Iterator[None]:
    """A tower that needs a package which is not installed, such as timm, is left out of a model built in this block."""
    thread = threading.get_ident()

    def build_or_leave(config: Any, **kwargs: Any) -> Any:
        try:
            return build(config, **kwargs)
        except ImportError as error:
            if threading.get_ident() != thread:
                raise
            return AbsentTower(config, first_line(error))

    with _one_at_a_time:
        build = AutoModel.from_config
        with compat.patch(AutoModel, "from_config", build_or_leave):
            yield


def from_config(
    config: Any, dtype: torch.dtype, trust_remote_code: bool = False, whole: bool = False, auto: Any = None
) -> Any:
    """Buffers and vectors get the values that the model's own seeded initialisation gives them.

    `auto` is the auto class of a text encoder.
    """
    try:
        with torch.device("meta"), nullcontext() if auto else without_missing_towers():
            stock = {"attn_implementation": "eager", "experts_implementation": "eager"}  # a traced config names ours
            model = (auto or auto_class(config, whole)).from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **stock
            )
    except Exception as error:
        kind = "a text-to-text model" if config.is_encoder_decoder else "a causal language model"
        kind = "a text encoder" if auto else kind
        cause = f"it does not know {error}" if isinstance(error, KeyError) else first_line(error)
        raise UnsupportedError(
            f"Unsupported architecture: transformers cannot build {kind} from this "
            f"{config.model_type} config ({cause})."
        ) from error
    _check_buffers(model)
    absent = [name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, AbsentTower)]
    compat.expect_unused(model, (rf"\b{name}\." for name in absent))
    patterns = compat.float32_patterns(model, dtype)

    def allocate(name: str, tensor: Tensor) -> Tensor:
        float32 = tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns)
        device = "meta" if _is_matrix(tensor) else "cpu"
        return torch.zeros(tensor.shape, dtype=torch.float32 if float32 else tensor.dtype, device=device)

    replace_tensors(model, allocate)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        compat.initialize_again(model)
    replace_tensors(model, lambda _, tensor: hollow(tensor) if tensor.is_meta else tensor)
    return model.eval()


def _is_matrix(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.ndim > 1


def _check_buffers(model: nn.Module) -> None:
    """These are about to be allocated, at whatever size the config gave them."""
    real = {name: tensor for name, tensor in tensors_of(model).items() if not _is_matrix(tensor)}
    if (total := sum({id(tensor): tensor.nbytes for tensor in real.values()}.values())) > MAX_BUFFER_BYTES:
        name = max(real, key=lambda name: real[name].nbytes)
        raise UnsupportedError(
            f"This config makes {total / GIB:,.0f} GiB of buffers, such as {name} of shape {list(real[name].shape)}; "
            f"the limit is {MAX_BUFFER_BYTES // GIB} GiB. Mend the config."
        )


def from_model(model: Any, dtype: torch.dtype, auto: Any = None) -> Any:
    """A copy that keeps the caller's changes to the model, and shares nothing with it."""
    memo: dict[int, Any] = {id(p): nn.Parameter(hollow(p), requires_grad=False) for p in model.parameters()}
    memo |= {id(buffer): buffer.detach().cpu().clone() for buffer in model.buffers()}
    skeleton = copy.deepcopy(model, memo)
    if dtype != model.dtype:
        # `Module.to` would round every buffer, RoPE's frequencies among them. Follow `from_pretrained`.
        whole = any(isinstance(model, kinds.get(type(model.config), ())) for kinds, _ in MULTIMODAL)
        stock = tensors_of(from_config(model.config, dtype, whole=whole, auto=auto))

        def retype(name: str, tensor: Tensor) -> Tensor:
            wanted = stock[name].dtype if name in stock else dtype if tensor.is_floating_point() else tensor.dtype
            return hollow(tensor, wanted) if isinstance(tensor, nn.Parameter) else tensor.to(wanted)

        replace_tensors(skeleton, retype)
    return skeleton.eval()


def hollow(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A stand-in whose strides are 0. Unlike a meta tensor, it mixes with real buffers in a trace."""
    return torch.zeros((), dtype=dtype or like.dtype).expand(like.shape)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under every name that they have."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, tensor)


def replace_tensors(model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> None:
    """Tied tensors stay tied."""
    old, done = tensors_of(model), dict[int, Tensor]()
    for name, tensor in old.items():
        if id(tensor) not in done:
            new = replace(name, tensor)
            done[id(tensor)] = nn.Parameter(new, requires_grad=False) if isinstance(tensor, nn.Parameter) else new
        assign(model, name, done[id(tensor)])
