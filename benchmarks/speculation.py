"""Times speculation against plain decoding, through the public API with its default options.

    python benchmarks/speculation.py SmolLM2-360M-Instruct SmolLM2-135M-Instruct     # two checkpoint folders

The second model drafts for the first. With its final norm negated it picks its least likely token, so that copy is a
drafter that costs as much and is never right. The four bundles are compiled side by side.
"""

import argparse
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import edgellm

PASSAGE = """\
The ferry to the island leaves the north pier at seven on Monday, and the crossing takes about two hours in calm \
weather. Passengers should arrive thirty minutes early, because the crew loads the mail and the milk before anyone may \
board. Bicycles travel free on the lower deck, but cars must be booked a week ahead. There is a small kitchen behind \
the bridge that sells soup, bread and tea. In winter the captain may cancel a crossing if the wind turns east, and the \
harbour office then posts a notice on its green door.

On the island, a bus meets every boat and drives along the coast to the lighthouse. It stops at the school, the clinic \
and the old cannery, which is now a museum of nets, engines and photographs. Visitors who like to walk can follow the \
yellow posts across the moor, a route of nine miles with one steep climb. Dogs must stay on a lead from April to July, \
when the terns are nesting among the stones. Fresh water is scarce, so please fill your bottles before you set out.

The inn has twelve rooms and serves dinner until nine. Its owner also rents out rowing boats, and will lend a map to \
anyone who asks. The shop closes at noon on Monday, and it takes no cards. The last ferry returns at half past five, \
and it does not wait for latecomers. If you miss it, ring the bell at the inn, where a spare bed is kept ready."""
PROMPTS = {
    "passage": f"{PASSAGE}\n\nRepeat the text above word for word, but change Monday to Friday.",
    "essay": "Explain in detail how a refrigerator keeps food cold, and why it warms the kitchen.",
}
# The bundle, the prompt, and the drafts of each round if their number is not to adapt.
CASES = [
    ("plain", "passage", None),
    ("plain", "essay", None),
    ("ngram", "passage", None),
    ("ngram", "passage", 7),
    ("ngram", "essay", None),
    ("never-right", "essay", None),
    ("model", "essay", None),
    ("model", "essay", 3),
    ("model", "passage", None),
]


def never_right(small: Path, folder: Path) -> Path:
    from safetensors.torch import load_file, save_file

    tensors = load_file(small / "model.safetensors")
    tensors["model.norm.weight"] = -tensors["model.norm.weight"]
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for path in small.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    return folder


def export(name: str, given: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        draft = {"ngram": "ngram", "model": given.small}.get(name)
        if name == "never-right":
            draft = never_right(given.small, Path(scratch, "drafter"))
        edgellm.compile(given.model, given.target, device=given.device, draft=draft).save(given.bundles / name)


def measure(model: Any, prompt: str, drafts: int | None, given: argparse.Namespace) -> tuple[float, Any]:
    """The median milliseconds a token, after a run that captures the graphs, and the last generation."""
    settings = {"temperature": 0, "stop_tokens": [], "prefix_cache": False, "speculate": drafts}
    runs = [model.generate(PROMPTS[prompt], given.tokens, **settings) for _ in range(1 + given.repeats)][1:]
    return 1e3 * median(run.stats.decode_seconds / (run.stats.new_tokens - 1) for run in runs), runs[-1]


def report(given: argparse.Namespace) -> None:
    names, plain = list(dict.fromkeys(name for name, _, _ in CASES)), {}
    missing = [name for name in names if not (given.bundles / name).exists()]
    with ProcessPoolExecutor(given.jobs, get_context("spawn")) as pool:
        exports = {name: pool.submit(export, name, given) for name in missing}
    print("| Drafter | Prompt | Drafts | ms a token | Speed-up | Rounds | Acceptance length | Tokens |")
    print("|---" * 8 + "|")
    for name in names:
        if name in exports:
            exports[name].result()
        with closing(edgellm.load(given.bundles / name, given.device)) as model:
            for prompt, drafts in (case[1:] for case in CASES if case[0] == name):
                time, run = measure(model, prompt, drafts, given)
                plain_time, tokens = plain.setdefault(prompt, (time, run.tokens))
                differing = [n for n, pair in enumerate(zip(tokens, run.tokens, strict=True)) if pair[0] != pair[1]]
                same = f"differ from token {differing[0]}" if differing else "the same"
                rounds = f"{run.stats.rounds} | {run.stats.acceptance_length:.2f}"
                figures = f"{time:.3f} | {plain_time / time:.2f} | {rounds}"
                print(f"| {name} | {prompt} | {drafts or 'default'} | {figures} | {same} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("small", type=Path)
    parser.add_argument("--bundles", type=Path, help="keep the bundles here, and use those that are here already")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=4, help="compiles at a time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        arguments.bundles = arguments.bundles or Path(temporary)
        report(arguments)
