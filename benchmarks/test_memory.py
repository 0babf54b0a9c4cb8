"""The most GPU memory that a bundle's process takes, with its CUDA context. Nothing else may use the GPU meanwhile."""

import subprocess
import sys
import time

import torch
from peers import SHAPES

FOR_8_GB = ("--quantize", "int4", "--quantize-head", "--quantize-embeddings", "--kv-cache", "fp8")
FULL_CONTEXT = "import edgellm, sys; edgellm.load(sys.argv[1]).generate(list(range(4064)), 32, stop_tokens=[])"


def test_qwen3_8b_with_the_options_for_8_gb(benchmark, tmp_path):
    export = ("-m", "edgellm", "export", SHAPES / "qwen3-8b", "--random-weights", *FOR_8_GB, "-o", tmp_path)
    subprocess.run([sys.executable, *export], check=True)

    def peak():
        before = least = torch.cuda.mem_get_info()[0]
        with subprocess.Popen([sys.executable, "-c", FULL_CONTEXT, tmp_path]) as process:
            while process.poll() is None:
                least = min(least, torch.cuda.mem_get_info()[0])
                time.sleep(0.002)
        assert not process.returncode
        return before - least

    benchmark.extra_info["peak_bytes"] = benchmark.pedantic(peak)
