"""Decode, through `generate`, against the read ceiling and beside transformers."""

import timeit
from dataclasses import replace
from importlib.util import find_spec

import peers
import pytest
import torch
from conversations import MODELS

from edgellm.tools.bench.measure import Case, generator, summary

SHARED = "qwen3-0.6b", "llama-3.2-1b", "qwen3-8b", "qwen3-8b-int4", "qwen3.5-27b-nvfp4"
# The shape, `compile`'s options and the tokens of prompt.
CASES = {name: (*MODELS[name][:2], 512) for name in SHARED}
CASES["gemma-4-31b"] = "gemma-4-31b", {"max_context": 8448}, 8192
PROMPTS = {shape: context for shape, _, context in CASES.values()}


def timed(benchmark, model, case, ceiling):
    generate, runs = generator(model, case), []
    generator(model, replace(case, new_tokens=6))()  # captures the graphs
    benchmark.pedantic(lambda: runs.append(generate()), rounds=case.repeats)
    benchmark.extra_info |= summary(model, case, ceiling(), runs)


@pytest.mark.parametrize("name", CASES)
def test_edgellm(benchmark, compiled, ceiling, name):
    shape, options, context = CASES[name]
    timed(benchmark, compiled(shape, **options), Case(context), ceiling)


@pytest.mark.parametrize("name", CASES)
def test_no_kernels(benchmark, compiled, ceiling, name):
    """Plain layers read the whole cache, so it is made no longer than it must be."""
    shape, options, context = CASES[name]
    plain = {"kernels": "none", "max_context": context + 128, "max_batch": 1}
    timed(benchmark, compiled(shape, **options | plain), Case(context, 8), ceiling)


@pytest.mark.parametrize("shape", PROMPTS)
@pytest.mark.parametrize("peer", ["transformers_generate", "bare_graph"])
def test_peer(benchmark, peer, shape):
    """In bfloat16, which is also the peer of a low-bit case: transformers has no such kernels of its own."""
    prompt = torch.randint(1000, (1, PROMPTS[shape]), device="cuda")
    count = 32 if shape == "gemma-4-31b" else Case().new_tokens  # a sliding cache needs a graph for each position
    with torch.no_grad():
        generate = getattr(peers, peer)(peers.stock(shape), prompt, count)
        generate(count), generate(count)
        benchmark.pedantic(generate, (count,), rounds=3)
        first = min(timeit.repeat(lambda: generate(1), number=1, repeat=3))
    step = (benchmark.stats["median"] - first) / (count - 1)
    benchmark.extra_info |= {"step_seconds": step, "first_token_seconds": first}


@pytest.mark.skipif(not find_spec("torch_tensorrt"), reason="needs the peers extra")
def test_torch_tensorrt_prefill(benchmark):
    with torch.no_grad():
        run = peers.torch_tensorrt_prefill("qwen3-0.6b", torch.randint(1000, (1, 512), device="cuda"))
        benchmark.pedantic(run, rounds=20, warmup_rounds=3)
    benchmark.extra_info["first_token_seconds"] = benchmark.stats["median"]
