"""Times what conversations and several clients need, through the public API with its default options.

    python benchmarks/conversations.py export DIR [MODEL...]     # bundles with random weights, side by side
    python benchmarks/conversations.py measure DIR [MODEL...]    # prints a JSON line for each, in milliseconds

With `--llama-cpp FOLDER`, which holds llama-bench and llama-batched-bench, `export` also writes 41 GB of GGUF files.
Each line then has llama.cpp's times too, and the cases in which edgellm is behind it. Each model has a process of its
own. Every prompt is new, so a prefix is reused only where a case continues its own.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import llama_peer
import numpy as np

import edgellm
from edgellm.driver import require_gpu

SHAPES = Path(__file__).with_name("shapes")
INT4 = {"quantize": "int4", "quantize_head": True}
# The shape, `compile`'s options, and the cases beside decode.
MODELS: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "qwen3-0.6b": ("qwen3-0.6b", {"max_batch": 32}, ["prefill", "next_turn", "streams", "rows", "settings"]),
    "qwen3-0.6b-int4": ("qwen3-0.6b", INT4 | {"head_format": "int4"}, ["prefill"]),
    "llama-3.2-1b": ("llama-3.2-1b", {}, ["prefill"]),
    "qwen3-8b": ("qwen3-8b", {"max_batch": 32}, ["prefill", "rows"]),
    "qwen3-8b-int4": ("qwen3-8b", INT4 | {"max_batch": 32}, ["prefill", "next_turn", "rows", "gap"]),
    "qwen3-8b-int4-batch8": ("qwen3-8b", INT4 | {"max_batch": 8}, ["rows"]),
    "qwen3-8b-int4-batch2": ("qwen3-8b", INT4 | {"max_batch": 2}, ["streams"]),
    "qwen3-30b-a3b-int4": ("qwen3-30b-a3b", INT4 | {"max_batch": 8}, ["prefill", "rows"]),
    "qwen3.5-27b-nvfp4": (
        "qwen3.5-27b",
        {"quantize": "nvfp4", "vision": False, "max_batch": 2},
        ["prefill", "next_turn", "streams", "gap"],
    ),
    "gpt-oss-20b": ("gpt-oss-20b", {}, ["prefill"]),
    "nemotron-h-8b": ("nemotron-h-8b", {}, ["prefill"]),
    "qwen3-8b-int4-ngram": ("qwen3-8b", INT4 | {"draft": "ngram", "speculate": 3}, ["rounds"]),
    "qwen3.5-27b-nvfp4-mtp": ("qwen3.5-27b", {"quantize": "nvfp4", "vision": False, "speculate": 3}, ["rounds"]),
}
PROMPTS = [32, 512, 2048]
GREEDY = {"temperature": 0, "stop_tokens": [], "speculate": 0}
random = np.random.default_rng(0)


def prompt(length: int) -> list[int]:
    return random.integers(1000, 100_000, length).tolist()


def milliseconds(run: Callable[[], float], repeats: int = 3) -> float:
    """The median, which leaves out a first run that had graphs to capture."""
    return round(1e3 * median(run() for _ in range(repeats)), 4)


def step(model: Any, rows: int = 1, **settings: Any) -> float:
    model.generate_batch([prompt(2) for _ in range(rows)], 4, **GREEDY | settings)  # captures this batch's graphs
    stats = model.generate_batch([prompt(512) for _ in range(rows)], 128, **GREEDY | settings)[-1].stats
    return stats.decode_seconds / (stats.new_tokens - 1)


def first_token(model: Any, tokens: list[int]) -> float:
    start = time.perf_counter()
    model.generate(tokens, 1, **GREEDY)
    return time.perf_counter() - start


def prefill(model: Any) -> dict[str, float]:
    return {f"prefill_{n}": milliseconds(lambda n=n: first_token(model, prompt(n)), 5) for n in PROMPTS}


def first_calls(model: Any) -> dict[str, float]:
    """The worst ratio of a length's first call after `load` to its second."""
    lengths = (10, 30, 50, 100, 150, 250, 300, 500)
    return {
        "first_over_second": round(
            max(first_token(model, prompt(n)) / first_token(model, prompt(n)) for n in lengths), 2
        )
    }


def next_turn(model: Any) -> dict[str, float]:
    def run() -> float:
        text = prompt(4000)
        return first_token(model, text + model.generate(text, 32, **GREEDY).tokens + prompt(32))

    return {"next_turn": milliseconds(run)}


def streams(model: Any) -> dict[str, float]:
    """A token of each of two interleaved streams."""

    def run() -> float:
        pair = zip(*(model.stream(prompt(1000), 48, **GREEDY) for _ in range(2)), strict=True)
        times = [time.perf_counter() for _ in pair]
        return (times[40] - times[8]) / 32

    def alone() -> float:
        return model.generate(prompt(1000), 48, **GREEDY).stats.decode_seconds / 47

    return {"two_streams": milliseconds(run), "step_at_1000": milliseconds(alone)}


def rows(model: Any) -> dict[str, float]:
    sizes = [n for n in (2, 4, 8, 32) if n <= model.manifest.max_batch]
    return {f"rows_{n}": milliseconds(lambda n=n: step(model, n), 1) for n in sizes}


def settings(model: Any) -> dict[str, float]:
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "logit_bias": {5: 1.0}}
    cases = {"penalties": penalties, "logprobs_0": {"logprobs": 0}, "logprobs_20": {"logprobs": 20}}
    cases["top_p"] = {"temperature": 1.0, "top_k": 0, "top_p": 0.9}
    return {name: milliseconds(lambda asked=asked: step(model, **asked)) for name, asked in cases.items()}


def rounds(model: Any) -> dict[str, float]:
    """Three drafts, and the step that verifies them with the last token, on the GPU's clock."""
    stats = [model.generate(prompt(512), 64, **GREEDY | {"speculate": 3}).stats for _ in range(3)]
    times = {name: median(getattr(s, f"{name}_seconds") / s.rounds for s in stats) for name in ("draft", "verify")}
    return {name: round(1e3 * seconds, 4) for name, seconds in times.items()}


def gap(model: Any) -> dict[str, float]:
    """The longest wait of a stream while another thread's long prompt arrives, and that prompt's slowest chunk."""

    def run() -> float:
        other, times = threading.Thread(target=first_token, args=(model, prompt(4000))), []
        for n, _ in enumerate(model.stream(prompt(512), 64, **GREEDY)):
            times.append(time.perf_counter())
            if n == 8:
                other.start()
        other.join()
        return max(after - before for before, after in pairwise(times))

    def last_chunk() -> float:
        first_token(model, text := prompt(3488))
        return first_token(model, text + prompt(512))

    return {"longest_gap": milliseconds(run), "last_chunk": milliseconds(last_chunk)}


def export(folder: Path, name: str) -> None:
    shape, options, _ = MODELS[name]
    edgellm.compile(SHAPES / shape, random_weights=True, **options).save(folder / name)


def measure(folder: Path, name: str) -> dict[str, Any]:
    start = time.perf_counter()
    with closing(edgellm.load(folder / name)) as model:
        found = {"model": name, "gpu": require_gpu("").name, "load": round(1e3 * (time.perf_counter() - start))}
        found |= first_calls(model) | {"decode": milliseconds(lambda: step(model))}
        for case in MODELS[name][2]:
            found |= globals()[case](model)
    if name == "qwen3-8b-int4":
        with closing(edgellm.load(folder / name, max_sms=16)) as model:
            found["prefill_512_on_16_sms"] = milliseconds(lambda: first_token(model, prompt(512)))
    return found


def peer_file(folder: Path, name: str) -> Path | None:
    """None for a shape that llama.cpp is not set up for here."""
    shape, _, cases = MODELS[name]
    known = json.loads((SHAPES / shape / "config.json").read_text())["model_type"] in llama_peer.ARCHITECTURES
    return folder / f"{name}.gguf" if known and "prefill" in cases else None


def export_peer(folder: Path, name: str) -> None:
    """Q4_0 stands against INT4."""
    shape, options, _ = MODELS[name]
    if file := peer_file(folder, name):
        config = json.loads((SHAPES / shape / "config.json").read_text())
        llama_peer.write_gguf(config, "Q4_0" if "quantize" in options else "BF16", file)


def beside_llama_cpp(programs: Path, folder: Path, ours: dict[str, Any]) -> dict[str, Any]:
    if not (file := peer_file(folder, ours["model"])):
        return {}
    theirs = llama_peer.measure(programs, file, PROMPTS, [n for n in (8, 32) if f"rows_{n}" in ours])
    return {"llama_cpp": theirs, "behind": [case for case in theirs if ours[case] > theirs[case]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["export", "measure"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
    given = parser.parse_args()
    if given.verb == "export":
        given.folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor() as pool:
            writers = [export, export_peer] if given.llama_cpp else [export]
            for job in [pool.submit(write, given.folder, name) for write in writers for name in given.models]:
                job.result()
        return
    for name in given.models:
        with ProcessPoolExecutor(1) as pool:
            found = pool.submit(measure, given.folder, name).result()
        if given.llama_cpp:
            found |= beside_llama_cpp(given.llama_cpp, given.folder, found)
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
