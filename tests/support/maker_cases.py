"""The cases that hold formats.py to each format's makers, and the form in which their results are recorded."""

import gzip
import hashlib
import json
import math
import re
from pathlib import Path

import formats
import numpy as np
import tiny
import torch
from safetensors.torch import load_file

RECORDING = Path(__file__).with_name("recorded_makers")
PREFIXES = {
    "modelopt": "modelopt-",
    "compressed_tensors": "ct-",
    "transformers": "block-fp8",
    "awq": "awq",
    "gptqmodel": "gptq",
}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
SMALL = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32}  # for checkpoints that are recorded whole
KINDS = {
    "qwen3": {},
    "qwen3.5": {},  # has sides of 6 and 192, which end inside a block
    "qwen3-moe": {"num_experts": 4, "moe_intermediate_size": 128},
}
CASES = [(name, kind) for name in formats.FORMATS for kind in KINDS]
STATIC_INPUTS = ["modelopt-nvfp4", "modelopt-fp8", "modelopt-mixed", "ct-nvfp4", "ct-fp8"]
SIMULATED = {  # in modelopt-awq, with one layer of each kind
    "qwen3": SMALL | {"num_hidden_layers": 1},
    "qwen3.5": SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}
IDS = formats.seeded("prompt").randint(3, 211, 24).tolist()
INPUT_SCALES = (".input_scale", ".input_global_scale")


def maker(name):
    return next(package for package, prefix in PREFIXES.items() if name.startswith(prefix))


def decoder(name, kind):
    """transformers spreads a side's blocks evenly, which misreads a last block that is short."""
    return "compressed_tensors" if (name, kind) == ("block-fp8", "qwen3.5") else maker(name)


def writes(name, kind):
    """transformers leaves short blocks float. ModelOpt's AWQ and compressed-tensors cannot take stacked experts."""
    if kind == "qwen3-moe":
        return name != "modelopt-awq" and maker(name) != "compressed_tensors"
    return decoder(name, kind) == maker(name)


@torch.no_grad()
def model(kind, sizes=WIDE):
    """Its weights are the same to the bit everywhere. Those that torch draws depend on its release and the CPU."""
    made = tiny.model(kind, **sizes, **KINDS[kind])
    for name, parameter in made.named_parameters():
        a, b, c = formats.seeded(name).random_sample((3, *parameter.shape))
        if parameter.ndim > 1:  # a bell curve, made without libm
            values = (a + b + c - 1.5) * 2 / math.sqrt(parameter.shape[-1])
        else:
            values = -4 * a if name.endswith("A_log") else 0.5 + a / 2
        parameter.copy_(torch.from_numpy(values))
    made.config.architectures, made.config.dtype = [type(made).__name__], made.dtype
    return made


def write_ours(name, kind, made, folder):
    """Has formats.py save `made`, and returns the model that the checkpoint means."""
    left_float = (maker(name), kind) == ("modelopt", "qwen3.5")  # by ModelOpt's default
    return formats.write(name, made, folder, ["*.in_proj_a", "*.in_proj_b"] if left_float else ())


def text_only(names):
    """transformers saves a text-only Qwen3.5 under the names of the multimodal one."""
    return names.replace(".language_model.", ".")


def tensors(folder):
    return {text_only(key): tensor for key, tensor in load_file(folder / "model.safetensors").items()}


def settings(folder):
    return {file.name: json.loads(text_only(file.read_text())) for file in sorted(folder.glob("*.json"))}


def input_scales(folder):
    return {key: tensor.item() for key, tensor in tensors(folder).items() if key.endswith(INPUT_SCALES)}


def layout(folder):
    """Each tensor's name, type and shape, with those that differ only in their layer or expert on one line."""
    lines = {}
    for key, tensor in sorted(tensors(folder).items()):
        line = re.sub(r"\.\d+\.", ".*.", key) + f" {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        lines.setdefault(line, []).append(".".join(re.findall(r"\.(\d+)\.", key)))
    return sorted(" ".join([line, *places]).strip() for line, places in lines.items())


def digest(named, *more):
    hashed = hashlib.sha256(json.dumps(more, sort_keys=True).encode())
    for key, tensor in sorted(named.items()):
        hashed.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.contiguous().flatten().view(torch.uint8).numpy())
    return hashed.hexdigest()[:32]


def weights_digest(made):
    return digest({key: tensor + 0.0 for key, tensor in made.state_dict().items()})  # the sum turns -0 into 0


def checkpoint_digest(folder):
    """Of all that a decoder reads. Input scales do not bear on the weights, and their last bits depend on the CPU."""
    files = settings(folder)
    files["config.json"] = files["config.json"].get("quantization_config")
    return digest(
        {k: torch.zeros_like(t) if k.endswith(INPUT_SCALES) else t for k, t in tensors(folder).items()}, files
    )


def read_recording(folder=RECORDING):
    """Each case's results by (name, kind), and ModelOpt's AWQ checkpoints and logits by kind."""
    files = {name: json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes())) for name in formats.FORMATS}
    simulated = {kind: dict(np.load(folder / f"modelopt-awq-{kind}.npz")) for kind in SIMULATED}
    return {(name, kind): files[name][kind] for name, kind in CASES}, simulated
