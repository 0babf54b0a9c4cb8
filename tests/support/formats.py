"""Writes a tiny model as a quantized checkpoint, in each maker's layout. Shares no code with edgellm's readers.

A matrix has N outputs and K inputs, in groups of G. test_makers.py holds these layouts to the makers' own code.
"""

import copy
import json
import re
import zlib
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.functional import pad

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
ROUTERS = ("*.mlp.gate", "*.router*", "*.shared_expert_gate")
SIBLINGS = r"\.([qkv]_proj|gate_proj|up_proj|in_proj_\w+)$"


def seeded(label):
    """numpy promises that this generator's numbers never change. Neither its newer ones nor torch's do."""
    return np.random.RandomState(zlib.crc32(label.encode()))


class Layer(NamedTuple):
    name: str
    weight: torch.Tensor  # [N, K]
    peak: torch.Tensor  # above any input's magnitude
    slack: float  # widens a global scale, differently for each sibling

    def random(self, shared=SIBLINGS):
        """Layers that read one input draw the same numbers, as calibration would give them."""
        return seeded(re.sub(shared, "", self.name))


class Format(NamedTuple):
    encode: Callable  # a Layer to its tensors by suffix and the weight that they mean, or None if it does not fit
    describe: Callable  # the quantized and the float layers' names to settings by file
    kv_scales: bool = False


def pack(codes, dtype, dim):
    """Neighbours along `dim` share a word, the first in its lowest four bits."""
    codes = codes.movedim(dim, -1).to(torch.uint8) & 15
    codes = pad(codes, (0, -codes.shape[-1] % (2 * dtype.itemsize)))
    return (codes[..., ::2] | codes[..., 1::2] << 4).flatten().view(dtype).view(len(codes), -1).movedim(-1, dim)


def round_fp4(layer, inverted=False):
    """With `inverted`, the global scale is one that divides."""
    blocks = layer.weight.unflatten(1, (-1, 16))
    overall = blocks.abs().max() * layer.slack / (6 * 448)
    scale = (blocks.abs().amax(2) / 6 / overall).to(E4M3)
    overall = 1 / overall if inverted else overall
    step = (torch.div if inverted else torch.mul)(scale.float()[..., None], overall)
    index = ((blocks.abs() / step)[..., None] - E2M1).abs().argmin(-1)
    codes, weight = index + 8 * (blocks < 0), blocks.sign() * E2M1[index] * step
    return pack(codes.flatten(1), torch.uint8, 1), scale, overall, weight.flatten(1)


def round_fp8(layer, rows, columns):
    n, k = layer.weight.shape
    tiles = pad(layer.weight, (0, -k % columns, 0, -n % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale = tiles.abs().amax((1, 3)) * layer.slack / 448
    step = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    codes = (layer.weight / step).to(E4M3)
    return codes, scale, codes.float() * step


def round_int4(layer, group, symmetric, dtype, shuffled=False):
    """Codes [N, K] and zeros [N, K/G] in 0 to 15, scales [N, K/G], each column's group, and the weight."""
    k = layer.weight.shape[1]
    groups = (torch.from_numpy(layer.random().permutation(k)) if shuffled else torch.arange(k)) // group
    low, high = layer.weight[:, groups.argsort()].unflatten(1, (-1, group)).aminmax(dim=2)
    scale = (torch.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15).to(dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scale).round().clamp(0, 15)
    if not symmetric:
        zeros[1, 0], zeros[4, -1] = 0, 15  # random weights never reach the ends, where GPTQ v1 wraps
    step, zero = scale.float()[:, groups], zeros[:, groups]
    codes = ((layer.weight / step).round() + zero).clamp(0, 15)
    return codes.int(), zeros.int(), scale, groups.int(), (codes - zero) * step


def modelopt_nvfp4(layer, inputs=True):
    codes, scale, overall, weight = round_fp4(layer)
    tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": overall}
    return tensors | ({"input_scale": layer.peak / (6 * 448)} if inputs else {}), weight


def modelopt_fp8(layer):
    codes, scale, weight = round_fp8(layer, *layer.weight.shape)
    return {"weight": codes, "weight_scale": scale.squeeze(), "input_scale": layer.peak / 448}, weight


def modelopt_awq(layer, group):
    n, k = layer.weight.shape
    if n % 2 or k % group:
        return None
    # The exporter folds the smoothing into the norm before dense siblings, and averages it over experts' inputs.
    folded = re.search(SIBLINGS, layer.name) and ".experts." not in layer.name
    noise = torch.from_numpy(layer.random(r"\.\d+\.(gate|up)_proj$").random_sample(k)).float()
    smooth = torch.ones(k) if folded else 0.5 + noise
    codes, _, scale, _, weight = round_int4(layer._replace(weight=layer.weight / smooth), group, True, torch.float32)
    tensors = {"weight": pack(codes - 8, torch.uint8, 0), "weight_scale": scale}
    return tensors | ({} if folded else {"pre_quant_scale": smooth}), weight * smooth


def mixed_algo(name):
    return {"quant_algo": "FP8"} if "attn." in name else {"quant_algo": "NVFP4", "group_size": 16}


def modelopt_mixed(layer):
    return modelopt_fp8(layer) if mixed_algo(layer.name)["quant_algo"] == "FP8" else modelopt_nvfp4(layer)


def ct_nvfp4(layer):
    codes, scale, overall, weight = round_fp4(layer, inverted=True)
    scales = {"weight_global_scale": overall[None], "input_global_scale": 6 * 448 / layer.peak[None]}
    return {"weight_packed": codes, "weight_scale": scale, **scales}, weight


def ct_fp8(layer):
    codes, scale, weight = round_fp8(layer, *layer.weight.shape)
    return {"weight": codes, "weight_scale": scale[0], "input_scale": layer.peak[None] / 448}, weight


def tiled_fp8(layer, rows, columns=None, suffix="weight_scale"):
    codes, scale, weight = round_fp8(layer, rows, columns or layer.weight.shape[1])
    return {"weight": codes, suffix: scale}, weight


def ct_int4(layer, group, symmetric, shuffled):
    if layer.weight.shape[1] % group:
        return None
    codes, zeros, scale, groups, weight = round_int4(layer, group, symmetric, torch.float32, shuffled)
    tensors = {"weight_packed": pack(codes, torch.int32, 1), "weight_scale": scale}
    tensors |= {"weight_shape": torch.tensor(weight.shape)} | ({"weight_g_idx": groups} if shuffled else {})
    return tensors | ({} if symmetric else {"weight_zero_point": pack(zeros, torch.int32, 0)}), weight


def ct_int8(layer, group, symmetric, packed):
    """A `group` of 0 is a whole row. Packed codes and zeros are stored with 128 added."""
    if layer.weight.shape[1] % (group := group or layer.weight.shape[1]):
        return None
    groups = layer.weight.unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scale = torch.maximum(-low, high) / 127.5 if symmetric else (high - low) / 255
    zeros = 0 * low if symmetric else (-128 - low / scale).round().clamp(-128, 127)
    codes = ((groups / scale).round() + zeros).clamp(-128, 127)
    weight, codes, zeros = ((codes - zeros) * scale).flatten(1), codes.flatten(1), zeros[..., 0]

    def words(numbers):
        octets = pad((numbers + 128).to(torch.uint8), (0, -numbers.shape[1] % 4))
        return octets.flatten().view(torch.int32).view(len(numbers), -1)

    if packed:
        tensors = {"weight_packed": words(codes), "weight_shape": torch.tensor(weight.shape)}
    else:
        tensors = {"weight": codes.to(torch.int8)}
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T).T if packed else zeros.to(torch.int8)
    return tensors | {"weight_scale": scale[..., 0]}, weight


def awq(layer, group):
    n, k = layer.weight.shape
    if n % 8 or k % group:
        return None
    codes, zeros, scale, _, weight = round_int4(layer, group, False, torch.float16)
    order = torch.arange(n).view(-1, 4, 2).mT.flatten()
    qweight, qzeros = (pack(each[order].T, torch.int32, 1) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, weight


def gptq(layer, group, symmetric, shuffled, version):
    n, k = layer.weight.shape
    if n % 8 or k % group:
        return None
    codes, zeros, scale, groups, weight = round_int4(layer, max(group, 0) or k, symmetric, torch.float16, shuffled)
    # Version 1 subtracts from the whole word, so a zero of 0 borrows from its neighbour.
    qzeros = pack(zeros.T, torch.int32, 1) - (0x11111111 if version == "gptq" else 0)
    return {"qweight": pack(codes.T, torch.int32, 0), "qzeros": qzeros, "scales": scale.T, "g_idx": groups}, weight


def modelopt_format(encode, algo, kv_scales=False, in_config=True, **more):
    """Older releases write hf_quant_config.json alone."""

    def describe(quantized, floats):
        producer = {"producer": {"name": "modelopt", "version": "0.49.0"}}
        modules = [re.sub(r"(?<=\.experts)\..*", "", name) for name in quantized]  # a layer's experts are one entry
        layers = {"quantized_layers": {n: mixed_algo(n) for n in modules}} if algo == "MIXED_PRECISION" else {}
        own = {"quant_algo": algo, "kv_cache_quant_algo": "FP8" if kv_scales else None, "exclude_modules": floats}
        files = {"hf_quant_config.json": producer | {"quantization": own | layers | more}}
        fp8 = {"dynamic": False, "num_bits": 8, "type": "float"}
        fp4 = fp8 | {"num_bits": 4, "group_size": 16}
        schemes = {"FP8": {"input_activations": fp8, "weights": fp8}, "W4A16_NVFP4": {"weights": fp4}}
        schemes["NVFP4"] = {"input_activations": fp4, "weights": fp4}
        targets = {} if layers else {algo: ["Linear"]}
        for name, each in layers.get("quantized_layers", {}).items():
            targets.setdefault(each["quant_algo"], []).append(name)
        if in_config:
            groups = {f"group_{n}": schemes[a] | {"targets": sorted(t)} for n, (a, t) in enumerate(targets.items())}
            settings = {"quant_method": "modelopt", "quant_algo": algo, "config_groups": groups, "ignore": floats}
            files["config.json"] = settings | producer | layers | more | ({"kv_cache_scheme": fp8} if kv_scales else {})
        return files

    return Format(encode, describe, kv_scales)


def ct_format(encode, layout, weights, inputs=None):
    usual = {"symmetric": True, "dynamic": False, "group_size": None, "block_structure": None, "actorder": None}
    scheme = {"targets": ["Linear"], "format": layout, "weights": usual | weights, "output_activations": None}
    scheme["input_activations"] = inputs and usual | inputs
    settings = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    settings |= {"config_groups": {"group_0": scheme}, "kv_cache_scheme": None}
    settings |= {"sparsity_config": {}, "transform_config": {}}
    return Format(encode, lambda _, floats: {"config.json": settings | {"ignore": floats}})


def ct_int4_format(group, symmetric=True, shuffled=False):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group, "symmetric": symmetric}
    encode = partial(ct_int4, group=group, symmetric=symmetric, shuffled=shuffled)
    return ct_format(encode, "pack-quantized", weights | {"actorder": "group" if shuffled else None})


def ct_int8_format(group=0, symmetric=True, inputs=None):
    weights = {"num_bits": 8, "type": "int", "strategy": "group" if group else "channel", "symmetric": symmetric}
    encode = partial(ct_int8, group=group, symmetric=symmetric, packed=not inputs)
    layout = "int-quantized" if inputs else "pack-quantized"
    return ct_format(encode, layout, weights | {"group_size": group or None}, inputs)


def plain_format(encode, **settings):
    return Format(encode, lambda _, floats: {"config.json": settings | {"modules_to_not_convert": floats}})


def gptq_format(group, symmetric=True, shuffled=False, version="gptq"):
    def describe(quantized, floats):
        settings = {"quant_method": "gptq", "checkpoint_format": version, "bits": 4, "group_size": group}
        settings |= {"sym": symmetric, "desc_act": shuffled, "lm_head": "lm_head" in quantized, "pack_dtype": "int32"}
        settings["dynamic"] = {f"-:{re.escape(name)}$": {} for name in floats}
        settings["meta"] = {"quantizer": ["gptqmodel:7.7.0"]}
        return {"config.json": settings, "quantize_config.json": settings}

    return Format(partial(gptq, group=group, symmetric=symmetric, shuffled=shuffled, version=version), describe)


FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
FORMATS = {
    "modelopt-nvfp4": modelopt_format(modelopt_nvfp4, "NVFP4", group_size=16),
    "modelopt-nvfp4-weights": modelopt_format(partial(modelopt_nvfp4, inputs=False), "W4A16_NVFP4", group_size=16),
    "modelopt-fp8": modelopt_format(modelopt_fp8, "FP8", kv_scales=True),
    "modelopt-awq": modelopt_format(
        partial(modelopt_awq, group=64),
        "W4A16_AWQ",
        in_config=False,
        group_size=64,
        has_zero_point=False,
        pre_quant_scale=True,
    ),
    "modelopt-mixed": modelopt_format(modelopt_mixed, "MIXED_PRECISION"),
    "ct-nvfp4": ct_format(ct_nvfp4, "nvfp4-pack-quantized", FP4, FP4 | {"dynamic": "local"}),
    "ct-fp8": ct_format(ct_fp8, "float-quantized", FP8, FP8),
    "ct-fp8-channel": ct_format(
        partial(tiled_fp8, rows=1),
        "float-quantized",
        FP8 | {"strategy": "channel"},
        FP8 | {"strategy": "token", "dynamic": True},
    ),
    "ct-fp8-block": ct_format(
        partial(tiled_fp8, rows=128, columns=128),
        "float-quantized",
        FP8 | {"strategy": "block", "block_structure": [128, 128]},
        FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "ct-w4a16": ct_int4_format(128),
    "ct-w4a16-asymmetric": ct_int4_format(32, symmetric=False),
    "ct-w4a16-actorder": ct_int4_format(64, shuffled=True),
    "ct-w8a8": ct_int8_format(inputs={"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}),
    "ct-w8a16": ct_int8_format(),
    "ct-w8a16-asymmetric": ct_int8_format(64, symmetric=False),
    "block-fp8": plain_format(
        partial(tiled_fp8, rows=128, columns=128, suffix="weight_scale_inv"),
        quant_method="fp8",
        activation_scheme="dynamic",
        weight_block_size=[128, 128],
    ),
    "awq": plain_format(
        partial(awq, group=64), quant_method="awq", bits=4, group_size=64, version="gemm", zero_point=True
    ),
    "gptq": gptq_format(128),
    "gptq-asymmetric": gptq_format(32, symmetric=False),
    "gptq-v2": gptq_format(64, symmetric=False, version="gptq_v2"),
    "gptq-actorder": gptq_format(32, shuffled=True),
    "gptq-channel": gptq_format(-1),
}


def stored(model):
    """Views of the model's tensors under a checkpoint's names: experts one by one, and no tied head."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        owner, _, last = name.rpartition(".")
        if owner.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for n, expert in enumerate(tensor):
                tensors |= {f"{owner}.{n}.{p}.weight": w for p, w in zip(parts, expert.chunk(len(parts)), strict=True)}
        elif name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors[name] = tensor
    return tensors


def calibration_tokens(model):
    return torch.from_numpy(seeded("calibration").randint(model.config.get_text_config().vocab_size, size=(4, 64)))


def calibrate(model):
    """For each matrix, a bound on its inputs: the largest seen on random tokens, and half as much again."""
    peaks = {}

    def record(name, module, inputs):
        x = inputs[0]
        if isinstance(module, torch.nn.Linear):
            peaks[name] = 1.5 * x.abs().max()
            return
        for n, both in enumerate(module.gate_up_proj):
            gate, up = (x @ both.T).chunk(2, -1)
            # Experts see different tokens, so their scales differ.
            peaks[f"{name}.{n}.gate_proj"] = peaks[f"{name}.{n}.up_proj"] = (1.5 + n % 4 / 8) * x.abs().max()
            peaks[f"{name}.{n}.down_proj"] = 1.5 * (module.act_fn(gate) * up).abs().max()

    watched = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) or n.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(partial(record, name)) for name, module in watched]
    model(calibration_tokens(model), use_cache=False)
    for hook in hooks:
        hook.remove()
    return peaks


@torch.no_grad()
def write(name, model, folder, keep=(), head=False):
    """Saves `model` in format `name`, and returns a copy that holds the weights that the checkpoint means.

    Layers that match a pattern in `keep`, or whose shape the format cannot hold, stay float. `head` unties the output
    head and quantizes it too.
    """
    form, model, folder = FORMATS[name], copy.deepcopy(model), Path(folder)
    if head:
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    keep, tensors, peaks = [*keep, *ROUTERS, *([] if head else ["lm_head"])], stored(model), calibrate(model)
    quantized = []
    for n, (layer, peak) in enumerate(peaks.items()):
        if any(fnmatch(layer, pattern) for pattern in keep):
            continue
        if encoded := form.encode(Layer(layer, tensors[f"{layer}.weight"], peak, 1.45 ** (n % 5))):
            tensors.pop(f"{layer}.weight").copy_(encoded[1])
            tensors |= {f"{layer}.{suffix}": tensor for suffix, tensor in encoded[0].items()}
            quantized.append(layer)
    assert not head or "lm_head" in quantized, f"{name} cannot hold this head: make vocab_size a multiple of 8"
    if form.kv_scales:
        for n, layer in enumerate(each for each in peaks if each.endswith((".k_proj", ".v_proj"))):
            tensors[f"{layer}.{layer[-6]}_scale"] = torch.tensor((12 + 7 * (n % 4)) / 448)

    routers = [n for n, _ in model.named_modules() if fnmatch(n, ROUTERS[0])]
    files = form.describe(quantized, sorted({*peaks, *routers} - {*quantized}))
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if "config.json" in files:
        config.quantization_config = files.pop("config.json")
    config.save_pretrained(folder)
    for file, settings in files.items():
        (folder / file).write_text(json.dumps(settings, indent=2))
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model
