"""`sampling.pick` against transformers' own filters, and the sampling kernels against `pick`."""

import ctypes

import numpy as np
import pytest
import torch
from harness import BF16, F16, F32, upload
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from edgellm.ir import TensorType, Value
from edgellm.kernels.noise import random_weight, weight_noise
from edgellm.kernels.sampling import random_kernel
from edgellm.runtime.gpu.sampler import GpuSampler
from edgellm.runtime.machine import Cursor
from edgellm.runtime.sampling import NOT_FINITE, Sampling, pick

SETTINGS = [
    {},
    {"repetition_penalty": 1.7},
    {"temperature": 1.3},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 2.0, "top_k": 300},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 5.0, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3},
    {"temperature": 1e-46},
    {"temperature": 1e300, "top_k": 9, "repetition_penalty": 1e-300},
    {"temperature": 3.0, "min_p": 0.2},
    {"temperature": 3.0, "min_p": 0.5, "top_k": 40, "top_p": 0.9},
    {"presence_penalty": 2.5, "logprobs": 0},
    {"frequency_penalty": -0.4, "repetition_penalty": 1.2, "logprobs": 20},
    {"logit_bias": {7: 12.0, 3000: 11.5, 2: -np.inf}, "temperature": 1.0, "logprobs": 3},
    {"stop_tokens": range(1500), "min_new_tokens": 4, "begin_suppress_tokens": range(1000, 2900)},
]


@pytest.mark.parametrize("min_p", [0, 0.4])
def test_draws_follow_the_distribution_of_transformers(min_p):
    logits, text = np.random.default_rng(0).standard_normal(40).astype(np.float32) * 2, [3, 9, 21, 39]
    scores = torch.tensor(logits[None])
    filters = (
        RepetitionPenaltyLogitsProcessor(1.5),
        TemperatureLogitsWarper(1.4),
        TopKLogitsWarper(12),
        TopPLogitsWarper(0.8),
        MinPLogitsWarper(min_p),
    )
    for step in filters:
        scores = step(torch.tensor([text]), scores)
    expected = scores.softmax(-1)[0].numpy()
    draws = [pick(logits, text, [], Sampling(1.4, 12, 0.8, 1.5, seed, min_p=min_p), 4).token for seed in range(6000)]
    counts = np.bincount(draws, minlength=40)
    assert ((counts > 0) == (expected > 0)).all()
    assert np.abs(counts / 6000 - expected).max() < 0.02


def test_the_penalties_and_the_bias_are_those_of_openais_api():
    """The prompt has token 0, and the answer has token 1 twice and token 2 once."""
    logits = np.array([4.0, 6.0, 5.0, 3.0], np.float32)

    def picked(**settings):
        return pick(logits, [0], [1, 1, 2], Sampling(**settings), 4).token

    assert [picked(presence_penalty=x) for x in (1.9, 2.1)] == [1, 0]
    assert [picked(frequency_penalty=x) for x in (0.9, 1.1)] == [1, 0]
    assert [picked(logit_bias={3: x}) for x in (2.9, 3.1)] == [1, 3]
    raw = torch.tensor(logits).log_softmax(0).tolist()
    result = pick(logits, [0], [], Sampling(logit_bias={3: 9}, logprobs=2), 1)
    assert (result.token, result.logprob) == (3, pytest.approx(raw[3]))
    assert result.top == [(1, pytest.approx(raw[1])), (2, pytest.approx(raw[2]))]


def pick_on(device, logits, texts, samplings, masks=None):
    """Each text is a prompt of two tokens, then new ones. Slots run against rows, and a padding row follows."""
    sampler, slots = GpuSampler(device, logits.shape[1], len(texts) + 1), [*range(len(texts), 0, -1), -1]
    for kernel in sampler.kernels:
        device.load_kernel(kernel)
    past = np.array([*(len(text) - 1 for text in texts), 0], np.int32)
    cursor = Cursor(upload(device, np.array(slots, np.int32)), *(upload(device, past) for _ in range(3)))
    for row, (slot, text, sampling) in enumerate(zip(slots, texts, samplings, strict=False)):
        sampler.start(slot, sampling, text[:2], text[2:], 2, row in (masks or {}))
    sampler.mask({row: np.packbits(mask, bitorder="little") for row, mask in (masks or {}).items()})
    sampler.sample(len(slots), upload(device, np.concatenate([logits, logits[:1]])), cursor)
    assert device.download(cursor.past, past.shape, past.dtype).tolist() == [*map(len, texts), 0]
    return [each for slot, text in zip(slots, texts, strict=False) for each in sampler.read(slot, len(text))]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_kernels_pick_the_reference_token(device, settings):
    rng = np.random.default_rng(1)
    logits = (rng.standard_normal((12, 3001)) * 3).astype(BF16.numpy).astype(np.float32)  # with ties
    logits[:, 128:300] = -np.inf
    texts = [np.argsort(-row)[np.arange(n + 2) % 5].tolist() for n, row in enumerate(logits)]
    samplings = [Sampling(**settings if n != 5 else {}, seed=7, index=n) for n in range(12)]
    masks = {1: rng.random(3001) < 0.5, 5: rng.random(3001) < 0.01, 8: np.arange(3001) == 3000}
    picks = pick_on(device, logits, texts, samplings, masks)
    assert all(mask[picks[n].token] for n, mask in masks.items())
    for n, (ours, row, text, sampling) in enumerate(zip(picks, logits, texts, samplings, strict=True)):
        expected = pick(row, text[:2], text[2:], sampling, len(text), masks.get(n))
        assert (ours.token, list(dict(ours.top))) == (expected.token, list(dict(expected.top)))
        assert ours.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert dict(ours.top) == pytest.approx(dict(expected.top), abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_reported(device, temperature):
    logits = np.zeros((4, 300), np.float32)
    logits[0, 170], logits[1, 5], logits[2], logits[3, 299] = np.nan, np.inf, -np.inf, 50
    picks = pick_on(device, logits, [[1, 1]] * 4, [Sampling(temperature, logprobs=2)] * 4)
    assert [each.token for each in picks] == [NOT_FINITE] * 3 + [299]


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=repr)
def test_random_weights_are_the_same_on_both_devices(device, dtype):
    weight = Value(TensorType(dtype, (70, 33)), "some.weight")
    (key, bound, mask), address = weight_noise(weight), device.allocate(weight.type.nbytes())
    device.load_kernel(random_kernel(dtype))
    arguments = [ctypes.c_uint64(address), ctypes.c_uint64(70 * 33), ctypes.c_uint(key), ctypes.c_float(bound)]
    device.launch(random_kernel(dtype), (3,), [*arguments, ctypes.c_uint(mask)])
    assert (device.download(address, (70, 33), dtype.numpy) == random_weight(weight)).all()
    assert random_weight(weight).astype(np.float32).std() == pytest.approx(33**-0.5, rel=0.05)
