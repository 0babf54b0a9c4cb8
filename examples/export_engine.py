"""Writes standalone engines for this GPU, or with no GPU for an RTX 50: a language model, and a plain module.

examples/run_engine.py runs the first with TensorRT alone.
"""

import sys

import torch

import edgellm
from edgellm.driver import find_gpu

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = sys.argv[2] if len(sys.argv) > 2 else "build"
target = "auto" if find_gpu() else "sm120"

description = edgellm.export_engine(model, f"{folder}/language-engine", target, dtype="float16", max_context=512)
print(f"{folder}/language-engine has {len(description['state'])} state tensors, and gives {description['outputs'][0]}")

module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()).eval()
shapes = ({0: torch.export.Dim("batch", min=1, max=16)},)
compiled = edgellm.compile(module, target, example_inputs=(torch.randn(4, 3, 32, 32),), dynamic_shapes=shapes)
description = edgellm.export_engine(compiled, f"{folder}/module-engine", target)
print(f"{folder}/module-engine takes {description['inputs'][0]}")
