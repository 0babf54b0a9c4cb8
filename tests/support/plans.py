"""Prints what the compiler makes of a set of tiny models: stored IR, planned programs, networks and kernel launches.

To show that a refactor changed nothing, run `make plans > FILE` at each of two commits and diff the files.
Names given as arguments choose among the models. Source lines are left out, so moving code changes nothing.
`make plans` fixes PYTHONHASHSEED, because transformers makes some buffers in the order of a set.
"""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import mtp
import tiny
import tiny_encoder_decoder as encoder_decoder
import tiny_speech
import tiny_vision
import torch

import edgellm
from edgellm.base.targets import TARGETS
from edgellm.bundle import Bundle
from edgellm.ir.printer import format_graph
from edgellm.passes.plan import Plan, plain_network

SIZES = {"max_context": 48, "prefill_chunk": 16}
WIDE = {"hidden_size": 128, "intermediate_size": 256}  # whole groups for every low-bit format


def with_mtp_head(folder):
    model, head = mtp.pair("qwen3.5", 0.025)
    model.save_pretrained(folder)
    mtp.add_to(folder, head)
    return folder


def with_tower(folder):
    tiny_vision.save(tiny_vision.model("qwen2.5-vl"), folder)
    return folder


# How to make each model in an empty folder, and its options.
MODELS = {
    "dense": (lambda _: tiny.model("qwen3"), SIZES | {"dtype": "float16", "max_batch": 12}),
    "rings": (lambda _: tiny.model("gemma4-shared"), SIZES | {"kv_cache": "fp8"}),
    "hybrid-experts": (lambda _: tiny.model("qwen3.5-moe"), SIZES | {"max_batch": 2}),
    "no-kernels": (lambda _: tiny.model("qwen3.5"), SIZES | {"kernels": "none", "max_batch": 2}),
    "int4": (lambda _: tiny.model("qwen3", **WIDE), SIZES | {"dtype": "float16", "quantize": "int4"}),
    "nvfp4": (lambda _: tiny.model("qwen3", **WIDE), SIZES | {"dtype": "float16", "quantize": "nvfp4"}),
    "lora": (lambda _: tiny.model("qwen3", **WIDE), SIZES | {"quantize": "int4", "max_batch": 12, "lora_rank": 4}),
    "mtp": (with_mtp_head, SIZES | {"speculate": 3}),
    "vision": (with_tower, {"max_context": 160, "prefill_chunk": 32, "max_image_tokens": 64}),
    "t5": (lambda _: encoder_decoder.original("t5"), SIZES | {"max_batch": 2}),
    "whisper": (lambda _: encoder_decoder.original("whisper"), SIZES | {"max_batch": 2}),
    "tts": (lambda folder: tiny_speech.save("design", folder), SIZES),
    "module": (
        lambda _: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.GELU()).eval(),
        {"example_inputs": torch.zeros(2, 3, 8, 8)},
    ),
}


@contextmanager
def bundle_of(name):
    make, options = MODELS[name]
    with tempfile.TemporaryDirectory() as folder, mock.patch("edgellm.api.pipeline._build"):
        edgellm.compile(make(Path(folder)), "sm110", device="cpu", **options).save(Path(folder, "bundle"))
        yield Bundle(Path(folder, "bundle"))


def graph_lines(graph):
    yield f"{graph.name}: {' '.join(value.name for value in graph.inputs)}"
    yield format_graph(graph, origins=False)


def plan_lines(plan):
    for graph in [*plan.programs.values(), *plan.networks]:
        yield from graph_lines(graph)
    for launch, graph in plan.launches:
        yield f"{graph.name}: {vars(launch)}"
    yield str(plan.memory)


def lines(name, targets=("sm87", "sm90", "sm110")):
    with bundle_of(name) as bundle:
        module, manifest = bundle.module(), bundle.manifest
    yield f"== {name}, as stored"
    for graph in module.walk():
        yield from graph_lines(graph)
    if manifest.signature:
        yield f"== {name}, as one network"
        yield from graph_lines(plain_network(module)[0])
        return
    for target in targets:
        yield f"== {name}, for {target}"
        yield from plan_lines(Plan.of(module, TARGETS[target], manifest))


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(*lines(name), sep="\n")
