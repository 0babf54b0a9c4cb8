"""Lets a module that runs on torch tensors take other libraries' arrays."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from edgellm.bundle.signature import Signature, strided_input
from edgellm.errors import EdgeLLMError
from edgellm.runtime.cpu import from_numpy
from edgellm.runtime.gpu.interchange import host_array, is_on_gpu


def as_tensor(x: Any, name: str, signature: Signature) -> Tensor:
    """It shares the array's memory, unless torch cannot describe that."""
    tensor = x if isinstance(x, Tensor) else _converted(x, name, signature)
    if signature.reads_strides and not tensor.is_contiguous():
        raise strided_input(name)
    return tensor


def _converted(x: Any, name: str, signature: Signature) -> Tensor:
    try:
        if is_on_gpu(x):
            tensor: Tensor = from_dlpack(x) if hasattr(x, "__dlpack__") else torch.as_tensor(x, device="cuda")
            return tensor
        array = host_array(x, name)
        if array.flags.writeable and all(stride >= 0 for stride in array.strides):
            return from_numpy(array)
        if signature.reads_strides and not array.flags.c_contiguous:  # which its copy would be
            raise strided_input(name)
        if name not in signature.written_inputs:
            return from_numpy(array.copy())
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise EdgeLLMError(f"torch cannot read {name}: {error} Convert it to the type of its example.") from error
    raise EdgeLLMError(f"The module changes {name} in place, and that array is read-only or reversed. Pass a copy.")
