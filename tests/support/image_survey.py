"""Compiles torchvision's and timm's models with random weights, and compares each with eager PyTorch.

python tests/support/image_survey.py [CASE ...] [--device cuda] [--dtype float16] [--freeze] [--jobs N]

A case is a model's name. A detector's may end in /heads, /fallback or /torch.compile.
"""

import argparse
import contextlib
import copy
import functools
import gc
import os
import tempfile
import time
import traceback
from collections import Counter
from unittest import mock

import image_models
import torch
from emulator.modules import emulating_modules
from survey import run_apart
from torch.utils._pytree import tree_leaves

import edgellm
from edgellm.errors import UnsupportedError, first_line
from edgellm.lowering.destination import Destination

VERDICTS = ("correct", "refused", "wrong", "crashed", "not built")
TOLERANCE = 1e-4
MARGIN = 10  # another input must move each result by this many times the error allowed


def errors(results, expected):
    """Of each tensor. One of another shape, or with a NaN, is infinitely far."""

    def one(x, y):
        x, y = x.cpu().double(), y.cpu().double()
        return float(((x - y).norm() / y.norm()).nan_to_num(torch.inf)) if x.shape == y.shape else torch.inf

    return torch.tensor([one(*pair) for pair in zip(tree_leaves(results), tree_leaves(expected), strict=True)])


class UnfitError(Exception):
    """Comparing with this model would prove little."""


def prepare(name, route, device, dtype):
    """The model, its examples, other inputs, their results in float32 on the CPU, and the error allowed in each."""
    torch.manual_seed(0)
    model, shapes = image_models.build(name)
    examples, inputs = (tuple(map(image_models.picture, shapes)) for _ in range(2))
    model = image_models.Heads(model) if route == "heads" else model
    image_models.randomise(model, list(map(torch.cat, zip(examples, inputs, strict=True))))
    eager = copy.deepcopy(model)
    expected = eager(*inputs)
    if not all(y.count_nonzero() and y.isfinite().all() for y in tree_leaves(expected)):
        raise UnfitError("a result is empty, zero or not finite")
    bounds = torch.tensor(TOLERANCE)
    if dtype != "float32":
        how = device, getattr(torch, dtype)
        bounds = 2 * errors(copy.deepcopy(model).to(*how)(*(x.to(*how) for x in inputs)), expected)
        if not bounds.isfinite().all():
            raise UnfitError(f"PyTorch overflows in {dtype}")
    moved = errors(eager(*examples), expected)
    moved[[not y.is_floating_point() for y in tree_leaves(expected)]] = torch.inf  # a detector's labels may repeat
    if (moved < MARGIN * bounds).any():
        raise UnfitError(f"another input moves a result by only {moved.min():.1e}, against {bounds.max():.1e}")
    note = f"another input {moved.min():.1e}"
    if dtype == "float32" and (route == "heads" or image_models.GROUP_OF.get(name) != "Detectors"):
        effects = image_models.layer_effects(model, inputs)
        for layer in image_models.WITHOUT_EFFECT.get(name, ()):
            del effects[layer]
        layer, effect = min(effects.items(), key=lambda pair: pair[1])
        if not effect > TOLERANCE:
            raise UnfitError(f"the layer {layer} moves the results by only {effect:.1e}")
        note += f", weakest layer {effect:.1e}"
    examples, inputs = (tuple(x.to(device) for x in each) for each in (examples, inputs))
    return model.to(device), examples, inputs, expected, bounds, note


@torch.no_grad()
def judge(case, device, dtype, freeze, no_engines):
    name, _, route = case.partition("/")
    torch.backends.cudnn.allow_tf32 = False
    try:
        model, examples, inputs, expected, bounds, note = prepare(name, route, device, dtype)
    except Exception as error:
        return "not built", first_line(error)[:160]
    options = {"device": device, "target": "auto" if device == "cuda" else "sm120", "dtype": dtype, "freeze": freeze}
    try:
        with contextlib.ExitStack() as stack:
            if device == "cpu":
                stack.enter_context(emulating_modules())
            if no_engines:
                stack.enter_context(mock.patch.object(Destination, "build"))
            if route == "torch.compile":
                compiled = torch.compile(model, backend="edgellm", options=options | {"fallback": True})
            else:
                compiled = edgellm.compile(model, example_inputs=examples, fallback=route == "fallback", **options)
            found = errors(compiled(*inputs), expected)
    except UnsupportedError as error:
        return "refused", str(error)
    except Exception:
        return "crashed", traceback.format_exc(-4)
    worst = (found / bounds).argmax()
    detail = f"error {found[worst]:.1e} of {bounds.expand_as(found)[worst]:.1e}, {note}"
    return "correct" if (found <= bounds).all() else "wrong", detail


def report(case, **how):
    """With an empty cache, so that the engine is really built, and none is left behind."""
    start = time.perf_counter()
    gc.freeze()  # or each full collection during the trace walks all of torch
    with tempfile.TemporaryDirectory() as os.environ["EDGELLM_CACHE"]:
        verdict, detail = judge(case, **how)
    print(f"{case}: {verdict} ({time.perf_counter() - start:.0f} s) {detail}", flush=True)
    return verdict


def all_cases(whole_detectors):
    for name, group in image_models.GROUP_OF.items():
        routes = ("/heads", *(("", "/fallback", "/torch.compile") if whole_detectors else ()))
        yield from (name + route for route in (routes if group == "Detectors" else [""]))


def counts(verdicts):
    groups = {}
    for case, verdict in verdicts.items():
        name, slash, route = case.partition("/")
        groups.setdefault(image_models.GROUP_OF.get(name, "Others") + slash + route, Counter())[verdict] += 1
    yield f"| torch {torch.__version__} | " + " | ".join(map(str.capitalize, VERDICTS)) + " |"
    yield "|---" * (1 + len(VERDICTS)) + "|"
    for group, counted in groups.items():
        yield f"| {group} | {' | '.join(str(counted[verdict]) for verdict in VERDICTS)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="by default all; any other name is taken for timm's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="the CPU interprets the network")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--no-engines", action="store_true", help="on the CPU, skip the builds, which take most time")
    parser.add_argument("--jobs", type=int, help="processes at once; by default one for each core")
    parser.add_argument("--part", default="1/1", help="such as 2/3, for every third case from the second")
    arguments = parser.parse_args()
    if arguments.no_engines and arguments.device == "cuda":
        parser.error("--no-engines is for --device cpu")
    part, parts = map(int, arguments.part.split("/"))
    cases = arguments.cases or list(all_cases(whole_detectors=arguments.dtype == "float32" and not arguments.freeze))
    how = {key: getattr(arguments, key) for key in ("device", "dtype", "freeze", "no_engines")}
    work = functools.partial(report, **how)
    verdicts = {}
    for case, verdict in run_apart(work, cases[part - 1 :: parts], None, arguments.jobs, ["timm", "torchvision"]):
        verdicts[case] = verdict or "crashed"
        if not verdict:
            print(f"{case}: crashed, the process died", flush=True)
    print(*counts(verdicts), sep="\n")
    raise SystemExit(bool({"wrong", "crashed", "not built"} & set(verdicts.values())))


if __name__ == "__main__":
    main()
