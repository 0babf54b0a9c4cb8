"""LoRA adapters for tests, and what PEFT itself made of two of them.

`python tests/support/lora.py` records that again, with PEFT installed. No weights are stored, since they are seeded.
"""

import copy
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tiny
import torch
from formats import seeded
from safetensors.torch import load_file, save_file

import edgellm

RECORDING = Path(__file__).with_name("recorded_peft.npz")
CONFIGS = {
    "all": {"r": 12, "lora_alpha": 5, "target_modules": "all-linear"},
    "some": {
        **{"r": 4, "use_rslora": True, "target_modules": ["k_proj", "v_proj", "up_proj"], "layers_to_transform": [1]},
        **{"rank_pattern": {"v_proj": 9}, "alpha_pattern": {r"1\.mlp.up_proj": 3}},
    },
}
NAMES = ["all", None, "some"]
TEXTS = [tiny.prompt(length, length) for length in (19, 5, 11)]
KEPT = np.s_[-3:, ::16]  # of each text's logits
SHAPE = {"dtype": "float32", "max_context": 96, "prefill_chunk": 16}
_FOLDER = tempfile.TemporaryDirectory()


def noise(label, shape):
    return torch.tensor(seeded(label).standard_normal(shape) * shape[-1] ** -0.5, dtype=torch.float32)


@torch.no_grad()
def base():
    model = tiny.model("qwen3", vocab_size=256)
    for name, parameter in model.named_parameters():
        parameter.copy_(noise(name, parameter.shape) + (parameter.ndim == 1))
    return model


def compiled(source, **options):
    """Its engines and kernels are built when it is loaded."""
    with mock.patch("edgellm.api.pipeline._build"):
        return edgellm.compile(source, "sm110", device="cpu", **SHAPE | options)


def recorded_logits():
    """PEFT's, for each of NAMES and TEXTS."""
    return np.load(RECORDING)["logits"]


@functools.cache
def files():
    """A folder with the "base", its "bundle", and each of CONFIGS as PEFT wrote it. Change none of them."""
    folder = Path(_FOLDER.name)
    base().save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    compiled(folder / "base", max_batch=3, lora_rank=12, max_adapters=2).save(folder / "bundle")
    for name, (settings, shapes) in json.loads(np.load(RECORDING)["adapters"].item()).items():
        (folder / name).mkdir()
        (folder / name / "adapter_config.json").write_text(json.dumps(settings))
        tensors = {key: noise(name + key, shape) for key, shape in shapes.items()}
        save_file(tensors, folder / name / "adapter_model.safetensors")
    return folder


@torch.no_grad()
def with_peft(model, folder, **settings):
    """A copy of `model` in which PEFT applies a seeded adapter, which it has saved to `folder`."""
    import peft

    made = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    for key, parameter in made.named_parameters():
        if ".lora_" in key:
            parameter.copy_(noise(folder.name + key.replace(".default", ""), parameter.shape))
    made.save_pretrained(folder, save_embedding_layers=False)
    return made.eval()


def record(folder):
    model, adapters = base(), {}
    models = {None: model} | {name: with_peft(model, folder / name, **own) for name, own in CONFIGS.items()}
    for name in CONFIGS:
        shapes = {key: x.shape for key, x in load_file(folder / name / "adapter_model.safetensors").items()}
        adapters[name] = json.loads((folder / name / "adapter_config.json").read_text()), shapes
    logits = [tiny.logits(models[name], text)[KEPT] for name, text in zip(NAMES, TEXTS, strict=True)]
    np.savez_compressed(RECORDING, adapters=json.dumps(adapters).encode(), logits=logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(temporary))
