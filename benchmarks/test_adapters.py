"""What a LoRA adapter of every projection costs, against the same model compiled with no room for one."""

import json
from statistics import median

import numpy as np
import pytest
from safetensors.numpy import save_file

from edgellm.passes.adapters import projections_of
from edgellm.tools.bench.measure import Case, generator

SHAPE, OPTIONS = "qwen3-8b", {"quantize": "int4", "quantize_head": True}
RANK, TARGET = 16, 0.2  # the most that it may add to one sequence's decode step


def save_adapter(model, folder):
    random, tensors = np.random.default_rng(0), {}
    for path, place in projections_of(model.module).items():
        for part, shape in {"A": (RANK, place.a.dim(2)), "B": (place.outputs.stop - place.outputs.start, RANK)}.items():
            tensors[f"base_model.model.{path}.lora_{part}.weight"] = 0.01 * random.standard_normal(shape, np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


def times(generate):
    generate()  # captures the graphs, and uploads the adapters
    runs = [generate() for _ in range(5)]
    return {
        "step_seconds": median(run.decode_seconds / (run.new_tokens - 1) for run in runs),
        "first_token_seconds": median(run.first_token_seconds for run in runs),
    }


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_adapter(benchmark, compiled, tmp_path, batch):
    """The rows of a batch share four adapters."""
    case, options = Case(batch=batch), OPTIONS | {"max_batch": batch, "max_context": 1024}
    without = times(generator(plain := compiled(SHAPE, **options), case))
    plain.close()
    model, names = compiled(SHAPE, lora_rank=RANK, **options), [str(row % 4) for row in range(batch)]
    save_adapter(model, tmp_path)
    for name in set(names):
        model.load_adapter(name, tmp_path)
    unused, adapted = times(generator(model, case)), times(generate := generator(model, case, adapter=names))
    benchmark.pedantic(generate)
    slowdown = adapted["step_seconds"] / without["step_seconds"] - 1
    benchmark.extra_info |= adapted | {"no_room": without, "no_adapter": unused, "slowdown": slowdown}
    assert batch > 1 or slowdown < TARGET
