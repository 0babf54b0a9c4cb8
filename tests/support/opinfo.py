"""Compiles PyTorch's own float32 samples of each core ATen op, and compares the results with PyTorch's.

python tests/support/opinfo.py [NAME ...] [--on emulator|gpu] [--samples N] [--update-docs]
"""

import argparse
import contextlib
import functools
import traceback
import warnings
from collections import Counter
from unittest import mock

import torch
from emulator.modules import emulating_modules
from survey import run_apart, update_docs
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import edgellm
from edgellm.errors import UnsupportedError

VERDICTS = ("correct", "refused", "wrong", "crashed")
BATCH = 32  # samples in one engine. A batch that is not wholly correct is halved until the culprits stand alone.
MANY = 256  # past this many samples, only every twelfth batch is built. All are lowered and interpreted.
# The OpInfos that reach a core op under another name.
RENAMED = (
    *(
        "__getitem__",
        "to",
        "cdist",
        "pdist",
        "batch_norm",
        "group_norm",
        "pad",
        "interpolate",
        "max_pool2d",
        "max_pool3d",
    ),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
)
UNDEFINED_VALUES = ("empty", "empty_strided", "resize_")


@functools.cache
def core_ops():
    aten, names = torch.ops.aten, torch._C._dispatch_get_all_op_names()
    overloads = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    core = {
        name for name, _, kind in overloads if torch.Tag.core in getattr(getattr(aten, name), kind or "default").tags
    }
    core |= {name.lstrip("_") for name in core} | set(RENAMED)
    return {
        op.full_name: op
        for op in op_db
        if op.name.removeprefix("nn.functional.") in core and torch.float32 in op.dtypes and op.name != "nonzero"
    }


class Calls(torch.nn.Module):
    """Calls the op on each sample, with the samples' tensors as its arguments."""

    def __init__(self, op, samples):
        super().__init__()
        self.op, (leaves, self.spec) = op, tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
        self.leaves = [Ellipsis if isinstance(leaf, torch.Tensor) else [leaf] for leaf in leaves]

    def forward(self, *tensors):
        given = iter(tensors)
        samples = self.spec.unflatten([next(given) if leaf is Ellipsis else leaf[0] for leaf in self.leaves])
        return [self.op.op(first, *args, **kwargs) for first, args, kwargs in samples]


def check(op, samples, on):
    """A verdict and its detail for each sample."""
    module = Calls(op, samples)
    tensors = [x for x in tree_leaves([(s.input, s.args, s.kwargs) for s in samples]) if isinstance(x, torch.Tensor)]
    theirs, ours = (tree_map_only(torch.Tensor, torch.clone, tensors) for _ in range(2))
    try:
        how = {"device": "cuda"} if on == "gpu" else {"target": "sm120", "device": "cpu"}
        results = edgellm.compile(module, example_inputs=tuple(tensors), **how)(*ours)
        got, expected = (
            tree_leaves([outputs, inputs]) for outputs, inputs in ((results, ours), (module(*theirs), theirs))
        )
        if op.name in UNDEFINED_VALUES:
            got, expected = (tree_map_only(torch.Tensor, torch.zeros_like, each) for each in (got, expected))
        verdict = "correct", ""
        for out, wanted in zip(got, expected, strict=True):
            scale = (
                float(wanted.nan_to_num(0, 0, 0).abs().max())
                if torch.is_floating_point(wanted) and wanted.numel()
                else 0
            )
            tolerance = {"rtol": 1e-4, "atol": 1e-5 * max(scale, 1)} if scale else {}
            try:
                torch.testing.assert_close(out.cpu(), wanted, equal_nan=True, **tolerance)
            except AssertionError as error:
                verdict = "wrong", f"{' '.join(str(error).split())[:150]} {samples[0].summary()}"
    except UnsupportedError as error:
        verdict = "refused", str(error).removeprefix("Calls has ").split(" in the model")[0].split(". The option")[0]
    except Exception:
        verdict = "crashed", f"{traceback.format_exc(-2)} {samples[0].summary()}"
    if verdict[0] == "correct" or len(samples) == 1:
        return [verdict] * len(samples)
    return check(op, samples[: len(samples) // 2], on) + check(op, samples[len(samples) // 2 :], on)


def judge(name, on="emulator", most=None):
    op = core_ops()[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(), emulating_modules() if on == "emulator" else contextlib.nullcontext():
        warnings.simplefilter("ignore")
        samples = [sample for sample in op.sample_inputs("cpu", torch.float32) if not _data_dependent(op, sample)]
        samples = samples[:: -(-len(samples) // most) if most and samples else 1]
        verdicts = []
        for n, first in enumerate(range(0, len(samples), BATCH)):
            built = on == "gpu" or len(samples) <= MANY or n % 12 == 0
            with contextlib.nullcontext() if built else mock.patch("edgellm.lowering.destination.Destination.build"):
                verdicts += check(op, samples[first : first + BATCH], on)
        return verdicts


def _data_dependent(op, sample):
    return op.name == "__getitem__" and any(
        getattr(x, "dtype", None) in (torch.bool, torch.uint8) for x in tree_leaves(sample.args)
    )


def tables(results):
    total = Counter(verdict for found in results.values() for verdict, _ in found)
    whole = sum(all(verdict == "correct" for verdict, _ in found) for found in results.values())
    version = torch.__version__.partition("+")[0]
    yield f"| torch {version} | {' | '.join(map(str.capitalize, VERDICTS))} |\n|---|---|---|---|---|"
    share = f"{total['correct']:,} ({total['correct'] / total.total():.1%})"
    yield f"| {total.total():,} samples | {share} | {' | '.join(str(total[v]) for v in VERDICTS[1:])} |"
    yield f"\n{whole} of the {len(results)} ops are correct on every sample. The others:\n"
    yield "| Op | Correct | Samples | Why not |\n|---|---|---|---|"
    for name, found in results.items():
        if failed := [detail for verdict, detail in found if verdict != "correct"]:
            reason = " ".join(Counter(failed).most_common(1)[0][0].split())
            yield f"| `{name}` | {len(found) - len(failed)} | {len(found)} | {reason} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(core_ops()))
    parser.add_argument("--on", choices=["emulator", "gpu"], default="emulator")
    parser.add_argument("--samples", type=int, help="take at most this many of each op's")
    parser.add_argument("--update-docs", action="store_true")
    arguments, results = parser.parse_args(), {}
    work = functools.partial(judge, on=arguments.on, most=arguments.samples)
    for name, results[name] in run_apart(work, arguments.names, [("crashed", "the process died")]):
        print(name, dict(Counter(verdict for verdict, _ in results[name])), flush=True)
        for verdict, detail in {verdict: detail for verdict, detail in results[name] if detail}.items():
            print(f"  {verdict}: {detail}", flush=True)
    print(next(lines := tables(results)), next(lines), sep="\n")
    if arguments.update_docs:
        update_docs("Operators", tables(results))
    raise SystemExit(any(verdict in VERDICTS[2:] for found in results.values() for verdict, _ in found))


if __name__ == "__main__":
    main()
