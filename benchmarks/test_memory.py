"""The most memory that a bundle's process takes. Nothing else may use the GPU meanwhile."""

import subprocess
import sys
import time
from collections import Counter

import torch
from emulator.board import cached_bytes
from export_cost import memory_of, write_checkpoint
from peers import SHAPES

import edgellm
from edgellm.base.driver import require_gpu
from edgellm.bundle import Bundle
from edgellm.passes.plan import Plan

FOR_8_GB = ("--quantize", "int4", "--quantize-head", "--quantize-embeddings", "--kv-cache", "fp8")
FULL_CONTEXT = "import edgellm, sys; edgellm.load(sys.argv[1]).generate(list(range(4064)), 32, stop_tokens=[])"
AS_ON_A_BOARD = "from edgellm.base.targets import Target; Target.shares_memory = True; " + FULL_CONTEXT
EMPTY_CONTEXT = """
from edgellm.base.driver import call
import time
call("cuInit", 0), call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)), time.sleep(0.2)
"""


def peaks(script, bundle, cached=lambda: 0):
    """In bytes. `together` is the peak of the other three's sum, which on a board come from one memory."""
    before, most = torch.cuda.mem_get_info()[0], Counter()
    with subprocess.Popen([sys.executable, "-c", script, bundle]) as process:
        while process.poll() is None:
            now = Counter(gpu=before - torch.cuda.mem_get_info()[0], private=memory_of(process.pid)["RssAnon"])
            now["page_cache"] = cached()
            most |= now + Counter(together=now.total())
            time.sleep(0.002)
    assert not process.returncode
    return most


def test_qwen3_8b_with_the_options_for_8_gb(benchmark, tmp_path):
    """On the GPU, with the CUDA context."""
    export = ("-m", "edgellm", "export", SHAPES / "qwen3-8b", "--random-weights", *FOR_8_GB, "-o", tmp_path)
    subprocess.run([sys.executable, *export], check=True)
    benchmark.extra_info["peak_bytes"] = benchmark.pedantic(peaks, (FULL_CONTEXT, tmp_path))["gpu"]


def test_a_load_as_on_shared_memory(benchmark, tmp_path):
    """Two layers of qwen3-8b with weights on disk, which start outside the page cache, as after a boot."""
    write_checkpoint(SHAPES / "qwen3-8b", 2, tmp_path / "checkpoint")
    edgellm.compile(tmp_path / "checkpoint", "auto", device="cpu").save(path := tmp_path / "bundle")
    subprocess.run([sys.executable, "-c", AS_ON_A_BOARD, path], check=True)  # it fills edgellm's cache, too
    bundle, weights = Bundle(path), path / "weights.safetensors"
    found = benchmark.pedantic(peaks, (AS_ON_A_BOARD, path, lambda: cached_bytes(weights)))
    size = Plan.of(bundle.module(), require_gpu("").target, bundle.manifest).memory.total
    benchmark.extra_info |= {"load": found, "empty_context": peaks(EMPTY_CONTEXT, path), "model_bytes": size}
