"""What the surveys share: running cases apart from each other, and writing the tables into the docs."""

import multiprocessing
import os
import re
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


def update_docs(title, lines, page=Path(__file__).parents[2] / "docs/surveys.md"):
    """Replaces what follows the comment in the section of that title."""
    section = re.compile(rf"(^## {title}\n.*?-->\n).*?(?=\n## |\Z)", re.MULTILINE | re.DOTALL)
    text, found = section.subn(lambda match: match[1] + "\n".join(["", *lines, ""]), page.read_text())
    assert found == 1, f"{page} has no section {title}"
    page.write_text(text)
