"""Compiles a tiny checkpoint of every language model in transformers, and compares it with PyTorch.

The kind "image" has the types of "image-text", each with one image and with two. "video" gives them frames,
needs torchvision and writes no table. The others are given only text.

python tests/support/breadth.py [MODEL_TYPE ...] [--kind causal|image-text|image|video] [--on reference|emulator|gpu]
                                [--no-builds] [--jobs N] [--update-docs]
"""

import argparse
import contextlib
import functools
import re
import tempfile
import traceback
from collections import Counter, defaultdict
from typing import NamedTuple
from unittest import mock

import numpy as np
import seeing
import tiny
import torch
import transformers
from sessions import emulated, logits_of
from shrink import tiny_config
from survey import run_apart, update_docs
from transformers.models.auto import modeling_auto

import edgellm
from edgellm.errors import UnsupportedError, first_line
from edgellm.frontend.hf.skeleton import without_missing_towers

# Past the window and a turn of its ring, across three prefill chunks; and a short one beside it.
TEXTS, STEPWISE = [tiny.prompt(45), tiny.prompt(7, 1)], 4
VERDICTS = ("correct", "refused", "wrong", "crashed", "not built")
KINDS = {  # the class that makes and saves a checkpoint, and the types that it knows
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
KINDS["image"] = KINDS["video"] = KINDS["image-text"]
TITLES = {
    "causal": "Language models",
    "image-text": "Image-text models on text",
    "image": "Image-text models on images",
}
CHATS = seeing.ONE, seeing.TWO
MAX_PARAMETERS = 2**27


class Result(NamedTuple):
    verdict: str
    detail: str = ""


@without_missing_towers()
def save_tiny(model_type, folder, auto):
    """Returns the model as transformers loads it from there."""
    with torch.device("meta"):
        if auto.from_config(tiny_config(model_type)).num_parameters() > MAX_PARAMETERS:
            raise ValueError("its config could not be made tiny")
    torch.manual_seed(0)
    original = tiny.roughen(auto.from_config(config := tiny_config(model_type)))
    original.save_pretrained(folder)
    config.is_encoder_decoder = original.config.is_encoder_decoder  # it may have kept only its decoder
    config.save_pretrained(folder)  # the model may have kept only its text part
    how = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": "float32"}
    loaded, report = auto.from_pretrained(folder, output_loading_info=True, **how)
    if any("embed_tokens" in name for name in report["missing_keys"]):
        raise ValueError("transformers does not read back what it saved")
    return loaded


def judge(model_type, on="reference", kind="causal", builds=True):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    building = contextlib.nullcontext() if builds else mock.patch("edgellm.api.pipeline._build")
    with tempfile.TemporaryDirectory() as folder, building:
        try:
            if kind in ("image", "video"):
                stock = seeing.save(model_type, folder)
                chats = CHATS if kind == "image" else seeing.with_videos(model_type, stock[1])
                expected = [seeing.expected(*stock, chat) for chat in chats]
            else:
                original, chats = save_tiny(model_type, folder, KINDS[kind][0]), ()
                expected = [tiny.logits(original, text) for text in TEXTS]
        except Exception as error:
            return Result("not built", first_line(error)[:120])
        try:
            return Result(*_compare(folder, expected, on, chats))
        except UnsupportedError as error:
            return Result("refused", re.sub(r"^.*? has |\. docs/(models|vision).*", "", str(error)))
        except Exception:
            return Result("crashed", traceback.format_exc(-3))


def _compare(folder, expected, on, chats):
    how = {"target": "auto" if on == "gpu" else "sm110", "device": "cuda" if on == "gpu" else "cpu"}
    how |= {"dtype": "float32", "max_context": 64, "prefill_chunk": 16, "vision": False}
    how |= {"max_context": seeing.CONTEXT, "prefill_chunk": 80, "vision": True} if chats else {}
    try:
        model = edgellm.compile(folder, max_batch=2, **how)
    except UnsupportedError as error:
        if "max_batch=1" not in str(error):
            raise
        model = edgellm.compile(folder, **how)
    if "video" in str(chats) and (cause := model.manifest.task["video"].get("refusal")):
        return "refused", cause
    model, batch = emulated(model) if on == "emulator" else model, model.manifest.max_batch
    if chats:
        error = np.max(list(map(seeing.error, seeing.compiled_logits(model, chats[::-1][:batch]), expected[::-1])))
    else:
        error = np.max(list(map(tiny.error, logits_of(model.start(), TEXTS[:batch], STEPWISE), expected)))
    return ("correct", "" if batch > 1 else "max_batch=1") if error <= 1e-4 else ("wrong", f"error {error:.1e}")


def counts(results):
    yield f"| transformers {transformers.__version__} | " + " | ".join(map(str.capitalize, VERDICTS)) + " |"
    yield "|---" * (1 + len(VERDICTS)) + "|"
    counted = Counter(result.verdict for result in results.values())
    cells = [str(counted[verdict]) for verdict in VERDICTS]
    cells[0] += f" ({counted['correct'] / max(1, counted.total() - counted['not built']):.0%} of those built)"
    yield f"| {counted.total()} types | {' | '.join(cells)} |"


def listing(results):
    rows = defaultdict(list)
    for name, result in results.items():
        reason = re.sub(r" in \S+( model)? \([^()]*\)(;.*)?$", "", " ".join(result.detail.split()))
        reason = "" if result.verdict == "not built" else re.sub(r" \((Unrecognized|.{80}).*", "", reason)
        rows[VERDICTS.index(result.verdict), reason].append(name)
    yield "| Result | Model types |\n|---|---|"
    for (verdict, reason), names in sorted(rows.items()):
        yield f"| {VERDICTS[verdict].capitalize()}{f': {reason}' if reason else ''} | {', '.join(names)} |"


def write_docs(kind, results):
    update_docs(TITLES[kind], [*counts(results), "", *listing(results)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--kind", choices=KINDS, default="causal")
    parser.add_argument("--no-builds", action="store_true", help="compile no kernels and build no engines")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--on", choices=["reference", "emulator", "gpu"], default="reference")
    parser.add_argument("--update-docs", action="store_true")
    arguments = parser.parse_args()
    results, types = {}, arguments.types or sorted(KINDS[arguments.kind][1])
    work = functools.partial(judge, on=arguments.on, kind=arguments.kind, builds=not arguments.no_builds)
    for name, result in run_apart(work, types, Result("crashed", "the process died"), arguments.jobs):
        results[name] = result
        print(f"{name}: {result.verdict} {result.detail}", flush=True)
    print(*counts(results), sep="\n")
    if arguments.update_docs:
        write_docs(arguments.kind, results)
    raise SystemExit(any(result.verdict in ("wrong", "crashed") for result in results.values()))


if __name__ == "__main__":
    main()
