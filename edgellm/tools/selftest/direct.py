"""Checks of the kernels that the runtime launches itself. Their results are exact."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from edgellm.errors import DeviceError
from edgellm.ir import DType, TensorType, Value
from edgellm.kernels.loader import pack
from edgellm.kernels.noise import random_weight, weight_noise
from edgellm.kernels.sampling import random_kernel
from edgellm.kernels.slots import store_slots_launch
from edgellm.ops.lookup import lookup_launch
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.sampler import GpuSampler
from edgellm.runtime.machine import Cursor, Round
from edgellm.runtime.sampling import Sampling, pick
from edgellm.tools.bench.timing import READ, READ_BLOCK

VOCABULARY = 3001
SAMPLINGS = (
    Sampling(),
    Sampling(1.3, seed=7, min_p=0.02, logit_bias={5: 9.0}),
    Sampling(0.8, top_k=20, top_p=0.8, repetition_penalty=1.3, frequency_penalty=0.5, seed=7, logprobs=3),
)


def sampling(device: Device) -> str:
    """Each row has its own settings, and its slot is not its row."""
    logits = (3 * np.random.default_rng(1).standard_normal((9, VOCABULARY))).astype(np.float32)
    texts, slots = [np.argsort(-row)[: n + 1].tolist() for n, row in enumerate(logits)], range(len(logits))[::-1]
    sampler, expected = _sampler(device, len(texts)), []
    cursor = Cursor(_put(device, slots), *(_put(device, [len(text) - 1 for text in texts]) for _ in range(3)))
    for n, (slot, text) in enumerate(zip(slots, texts, strict=True)):
        settings = replace(SAMPLINGS[n % len(SAMPLINGS)], index=n)
        sampler.start(slot, settings, text[:1], text[1:], 1)
        expected.append(pick(logits[n], text[:1], text[1:], settings, len(text)))
    sampler.sample(len(texts), _put(device, logits, np.float32), cursor)
    found = _get(device, cursor.tokens, len(texts))
    # These come through host memory that the GPU writes.
    picks = [each for slot, text in zip(slots, texts, strict=True) for each in sampler.read(slot, len(text))]
    found += [token for each in picks for token in (each.token, *dict(each.top))]
    wanted = [each.token for each in expected] + [token for each in expected for token in (each.token, *dict(each.top))]
    return _same(found, wanted)


def accepting(device: Device) -> str:
    """Of the first row's drafts, 7 and 9, the model itself picked 7 and then 11. The second row keeps both."""
    sampler, logits = _sampler(device, 2, drafts=2), np.eye(14, VOCABULARY)[[7, 11, 13, 2, 3, 4]]
    for slot in range(2):
        sampler.start(slot, Sampling(), [5], [], 1)
    cursor = Cursor(*(_put(device, values) for values in ([1, 0], [5, 1], [20, 30], [21, 31])))
    round = Round(2, 3, *(_put(device, values) for values in ([5, 7, 9, 1, 2, 3], [0] * 6, [0] * 2, [0] * 2)))
    sampler.verify(_put(device, logits, np.float32), cursor, round)
    found = [value for address in (*cursor[1:], round.kept, round.past) for value in _get(device, address, 2)]
    found += [each.token for each in (*sampler.read(1, 21), *sampler.read(0, 31))]
    return _same(found, [11, 4, 22, 33, 23, 34, 1, 2, 21, 31, 7, 11, 2, 3, 4])


def storing(device: Device) -> str:
    """Rows go to their slots, and a padding row goes nowhere. The second copy is a prefix of each head."""
    state, rows = (Value(TensorType(DType.I32, (count, 2, 4))) for count in (4, 3))
    launch, new = store_slots_launch(state, rows), np.arange(1, 25).reshape(3, 2, 4)
    pool, expected = _put(device, np.zeros((4, 2, 4))), np.zeros((4, 2, 4))
    device.load_kernel(launch.kernel)
    device.launch(launch.kernel, launch.blocks({}), pack([pool, _put(device, new), _put(device, [2, -1, 0])]))
    device.copy_strided(pool + 3 * 32, pool, 8, 2, 16)
    expected[2], expected[0], expected[3, :, :2] = new[0], new[2], new[2, :, :2]
    return _same(_get(device, pool, 32), expected)


def _sampler(device: Device, slots: int, drafts: int = 0) -> GpuSampler:
    sampler = GpuSampler(device, VOCABULARY, slots, drafts)
    for kernel in sampler.kernels:
        device.load_kernel(kernel)
    return sampler


def looking_up(device: Device) -> str:
    table, index = np.arange(7 * 1200).reshape(7, -1), [6, 0, 3]
    launch = lookup_launch(Value(TensorType(DType.I32, table.shape)), Value(TensorType(DType.I64, (3,))))
    out = _put(device, np.zeros(3 * 1200))
    device.load_kernel(launch.kernel)
    device.launch(launch.kernel, launch.blocks({}), pack([_put(device, table), _put(device, index, np.int64), out]))
    return _same(_get(device, out, 3 * 1200), table[index])


def filling(device: Device) -> str:
    weight, kernel = Value(TensorType(DType.BF16, (70, 33)), "weight"), random_kernel(DType.BF16)
    (key, bound, mask), expected = weight_noise(weight), random_weight(weight)
    address = device.allocate(expected.nbytes)
    device.load_kernel(kernel)
    place = ctypes.c_uint64(address), ctypes.c_uint64(expected.size)
    device.launch(kernel, (3,), [*place, ctypes.c_uint(key), ctypes.c_float(bound), ctypes.c_uint(mask)])
    return _same(device.download(address, expected.shape, expected.dtype).astype(float), expected.astype(float))


def reading(device: Device) -> str:
    """It stores what it read only if that is not zero, so one word is set: the first, then the last."""
    device.load_kernel(READ)
    found = []
    for place in (0, -1):
        words, out = np.zeros(2 * READ_BLOCK // 4), _put(device, [0])
        words[place] = 12345
        device.launch(READ, (2,), pack([_put(device, words), out], []))
        found += _get(device, out, 1)
    return _same(found, [12345] * 2)


def _put(device: Device, values: Any, dtype: type = np.int32) -> int:
    array: Any = np.asarray(values).astype(dtype)
    device.upload(address := device.allocate(array.nbytes), array)
    return address


def _get(device: Device, address: int, count: int) -> list[int]:
    return list(map(int, device.download(address, (count,), np.dtype(np.int32))))


def _same(found: Any, expected: Any) -> str:
    found, expected = np.ravel(found), np.ravel(expected)
    if len(found) != len(expected):
        raise DeviceError(f"{len(found)} results came, not {len(expected)}")
    if len(wrong := np.flatnonzero(found != expected)):
        raise DeviceError(f"{len(wrong)} of {len(found)} results differ: {found[wrong[0]]} is not {expected[wrong[0]]}")
    return f"{len(found)} results exact"
