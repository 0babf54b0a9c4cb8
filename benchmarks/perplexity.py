"""What each `quantize` choice costs a model: `python benchmarks/perplexity.py MODEL [--text FILE]`."""

import argparse
import math
import platform
import time
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import torch

import edgellm
from edgellm.api.model import Model
from edgellm.base.text_files import read_text
from edgellm.ir import evaluate
from edgellm.tools.verify.cost import cost_of

INT4, SELF = {"quantize": "int4"}, {"calibration": "self"}
CHOICES = {
    "float": {},
    "float, FP8 cache": {"kv_cache": "fp8"},
    "int8": {"quantize": "int8"},
    "fp8, float inputs": {"quantize": "fp8", "activations": "float"},
    "fp8": {"quantize": "fp8"},
    "nvfp4": {"quantize": "nvfp4"},
    "nvfp4, self": {"quantize": "nvfp4", **SELF},
    "int4": INT4,
    "int4, self": INT4 | SELF,
    "int4, groups of 32": INT4 | {"group_size": 32},
    "int4, groups of 32, self": INT4 | {"group_size": 32} | SELF,
    "int4, embeddings": INT4 | {"quantize_embeddings": True},
    "int4, int4 embeddings": INT4 | {"quantize_embeddings": True, "head_format": "int4"},
}
WINDOW = 512


def bits_for_a_weight(model: Model) -> float:
    """Of the layers' matrices, with their scales."""
    nodes = [node for graph in model.module.walk() if not graph.role for node in graph.nodes]
    matrices = [node[1] for node in nodes if node.op in ("linear", "expert_linear")]
    parts = [part for matrix in matrices for part in (matrix.node.inputs if matrix.op == "dequantize" else [matrix])]
    return 8 * sum(part.type.nbytes() for part in parts) / sum(evaluate(matrix.type.numel) for matrix in matrices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="the default is this Python's language reference")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--choice", action="append", choices=CHOICES)
    given = parser.parse_args()
    text = read_text(given.text) if given.text else "\n".join(topics[name] for name in sorted(topics))
    options = {"target": "auto" if given.device == "cuda" else "sm87", "device": given.device, "max_context": WINDOW}
    print(given.text or f"The language reference of Python {platform.python_version()}")
    floats: list[torch.Tensor] = []
    for name in dict.fromkeys(["float", *(given.choice or CHOICES)]):
        start = time.perf_counter()
        with closing(edgellm.compile(given.model, **options, **CHOICES[name])) as model:
            seconds, tokens = time.perf_counter() - start, torch.tensor(model.tokenizer.encode(text, verbose=False))
            losses, costs = [], []
            for n, row in enumerate(tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)[: given.windows]):
                logits = torch.tensor(model.logits(row.tolist()))
                floats += [logits.to(getattr(torch, model.manifest.dtype))] if name == "float" else []
                losses.append(torch.nn.functional.cross_entropy(logits[:-1], row[1:]))
                costs.append(cost_of([(logits.numpy(), floats[n].float().numpy())]))
            megabytes, bits = (model.bundle.path / "weights.safetensors").stat().st_size / 1e6, bits_for_a_weight(model)
        print(
            f"{name}: {bits:.2f} bits, {megabytes:.0f} MB, perplexity {math.exp(torch.stack(losses).mean()):.3f}, "
            f"KL {sum(cost.kl_divergence for cost in costs) / len(costs):.4f}, "
            f"top-1 {sum(cost.top1_agreement for cost in costs) / len(costs):.1%}, compiled in {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
