"""The wait for a compile, and for the first token of a bundle, each in a new process."""

import subprocess
import sys
from functools import partial
from timeit import timeit

from peers import SHAPES

FIRST_TOKEN = "import edgellm, sys; edgellm.load(sys.argv[1]).generate(list(range(512)), 1)"


def test_compile_and_load(benchmark, tmp_path, monkeypatch):
    def seconds(*arguments):
        return timeit(partial(subprocess.run, [sys.executable, *arguments], check=True), number=1)

    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
    bundle = tmp_path / "bundle"
    benchmark.extra_info["compile_seconds"] = seconds(
        "-m", "edgellm", "export", SHAPES / "qwen3-0.6b", "--target", "auto", "--random-weights", "-o", bundle
    )
    benchmark.extra_info["first_load_seconds"] = seconds("-c", FIRST_TOKEN, bundle)
    benchmark.pedantic(seconds, ("-c", FIRST_TOKEN, bundle))
