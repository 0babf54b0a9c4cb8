"""What the surveys share: running cases apart from each other, and writing the tables into the docs."""

import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch


def run_apart(judge, cases, crashed, jobs=None, preload=()):
    """Each case in a process of its own, so that a crash is a result. Yields them in order."""
    multiprocessing.set_forkserver_preload(["__main__", "edgellm.api.pipeline", "torch._dynamo", *preload])

    def one(case):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), torch.set_num_threads, (1,)) as pool:
            try:
                return pool.submit(judge, case).result()
            except BrokenExecutor:
                return crashed

    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        yield from zip(cases, pool.map(one, cases), strict=True)


def update_docs(page, script, lines):
    path, mark = Path(__file__).parents[2] / "docs" / page, f"<!-- The rest is written by tests/{script}. -->\n"
    path.write_text(path.read_text().partition(mark)[0] + mark + "\n".join(["", *lines, ""]))
