"""The makers' own code, as decoders and writers of the checkpoints that formats.py imitates.

record_makers.py runs `python makers.py PACKAGE WORK NAME:KIND ...`. For each case, PACKAGE decodes WORK/ours/CASE into
a float checkpoint in WORK/decoded/CASE, and writes its own in WORK/theirs/CASE. It needs a process of its own, as the
packages patch torch and transformers. makers.txt installs them.
"""

import copy
import importlib.util
import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import formats
import maker_cases as cases
import numpy as np
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config


def settings_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def tensors_of(folder):
    """With 16-bit floats widened, as the decoders round to their scales' type."""
    tensors = load_file(folder / "model.safetensors")
    return {k: t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for k, t in tensors.items()}


def by_layer(folder, marker, decode):
    """Replaces the tensors of each layer that has `marker` with the weight that `decode` makes of them."""
    tensors = tensors_of(folder)
    for layer in [key.removesuffix(marker) for key in tensors if key.endswith(f".{marker}")]:
        keys = [key for key in tensors if key.startswith(layer) and key != f"{layer}bias"]
        tensors[f"{layer}weight"] = decode(**{key.removeprefix(layer): tensors.pop(key) for key in keys})
    return tensors


def write_by_layer(name, model, folder, encode, describe=None):
    """For packages whose whole-model path needs a GPU or another transformers: they round and pack each layer."""
    form = formats.FORMATS[name]

    def both(layer):
        return form.encode(layer) and (encode(linear(layer.weight)), layer.weight)

    with patch.dict(formats.FORMATS, {name: formats.Format(both, describe or form.describe)}):
        formats.write(name, model, folder)


def linear(weight):
    made = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    made.weight.copy_(weight)
    return made


def calibrate(model):
    model(formats.calibration_tokens(model), use_cache=False)


def bare(*packages):
    """Skips __init__ files that import every supported model, and so need another version of transformers."""
    for package in packages:
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def decode_modelopt(folder):
    from modelopt.torch.export.quant_utils import from_quantized_weight, pack_int4_in_uint8
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    group = json.loads((folder / "hf_quant_config.json").read_text())["quantization"].get("group_size", 16)

    def decode(weight, weight_scale, weight_scale_2=None, pre_quant_scale=1, **_):
        n, k = weight.shape
        if weight.dtype == formats.E4M3:
            return from_quantized_weight(weight, weight_scale, "fp8", torch.float32)
        if weight_scale_2 is not None:
            packed = NVFP4QTensor((n, 2 * k), torch.float32, weight)
            return packed.dequantize(scale=weight_scale, double_scale=weight_scale_2, block_sizes={-1: group})
        # ModelOpt has no decoder for exported INT4, so invert its packer on all 256 pairs of codes.
        pairs = torch.cartesian_prod(*[torch.arange(-8.0, 8)] * 2)
        table = pairs[pack_int4_in_uint8(pairs.T, torch.ones(2, 1), 256)[0].argsort()]
        decoded = table[weight.long()].mT.flatten(0, 1) * weight_scale.repeat_interleave(group, 1)
        assert torch.equal(pack_int4_in_uint8(decoded, weight_scale, group), weight)
        return decoded * pre_quant_scale

    return by_layer(folder, "weight_scale", decode)


def quantize_modelopt(name, model):
    import modelopt.torch.quantization as mtq

    fp8 = {"num_bits": (4, 3), "axis": None}
    int4 = {"num_bits": 4, "block_sizes": {-1: 64, "type": "static"}}
    preset, changes = {
        "modelopt-nvfp4": (mtq.NVFP4_DEFAULT_CFG, {}),
        "modelopt-nvfp4-weights": (mtq.W4A16_NVFP4_CFG, {}),
        "modelopt-fp8": (mtq.FP8_DEFAULT_CFG, {"*[kv]_bmm_quantizer": fp8}),
        "modelopt-awq": (mtq.INT4_AWQ_CFG, {"*weight_quantizer": int4}),
        "modelopt-mixed": (mtq.NVFP4_DEFAULT_CFG, {"*attn.*weight_quantizer": fp8, "*attn.*input_quantizer": fp8}),
    }[name]
    recipe = copy.deepcopy(preset)
    rules = recipe["quant_cfg"]
    # Later rules win, and the last ones leave heads and routers alone.
    at = 1 + max(n for n, rule in enumerate(rules) if "cfg" in rule)
    rules[at:at] = [{"quantizer_name": pattern, "cfg": rule} for pattern, rule in changes.items()]
    mtq.quantize(model, recipe, calibrate)


def write_modelopt(name, model, folder):
    from modelopt.torch.export.unified_export_hf import export_hf_checkpoint

    quantize_modelopt(name, model)
    export_hf_checkpoint(model, export_dir=folder)


def simulate_modelopt_awq(model, folder):
    """Its simulation stands in for the decoder that it lacks. Saves its logits, and those of our decoder."""
    from modelopt.torch.export.unified_export_hf import export_hf_checkpoint, requantize_resmooth_fused_llm_layers

    quantize_modelopt("modelopt-awq", model)
    smoothed = copy.deepcopy(model)
    requantize_resmooth_fused_llm_layers(smoothed)
    simulated = tiny.logits(smoothed, cases.IDS)
    export_hf_checkpoint(model, export_dir=folder)
    decoded = tiny.logits(load(decode("modelopt", folder, folder / "decoded")), cases.IDS)
    np.savez(folder / "logits.npz", simulated=simulated, decoded=decoded)


def decode_ct(folder):
    from compressed_tensors.compressors.nvfp4 import base
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, FP8BlockDequantizer

    settings, tensors = settings_of(folder), tensors_of(folder)
    if settings["quant_method"] == "fp8":
        layers = [key.removesuffix(".weight_scale_inv") for key in tensors if key.endswith("_scale_inv")]
        block = settings["weight_block_size"]
        return FP8BlockDequantizer(targets=layers, weight_block_size=block, dtype=torch.float32).process(tensors)
    # Left alone, it decodes NVFP4 in bfloat16.
    with patch.object(base, "unpack_fp4_from_uint8", partial(base.unpack_fp4_from_uint8, dtype=torch.float32)):
        # It sees no model, so it takes every weight for a Linear's.
        others = ["re:.*(embed_tokens|conv1d|norm)$"]
        tensors = CompressedTensorsDequantizer(folder, others, torch.float32).process(tensors)
    return {k: t for k, t in tensors.items() if not k.endswith((".input_scale", ".input_global_scale"))}


def write_ct(name, model, folder):
    """The package leaves observing to llm-compressor, so the ranges here are plain minima and maxima."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    presets = {"ct-nvfp4": "NVFP4", "ct-fp8": "FP8", "ct-fp8-channel": "FP8_DYNAMIC", "ct-fp8-block": "FP8_BLOCK"}
    presets["ct-w8a8"] = "W8A8"
    scheme = preset_name_to_scheme(presets.get(name, "W4A16"), ["Linear"])
    layers, peaks = dict(model.named_modules()), formats.calibrate(model)
    ours = formats.FORMATS[name].describe([], [])["config.json"]["config_groups"]["group_0"]["weights"]
    if name not in presets:
        scheme.weights = type(scheme.weights)(**ours)
    ignore = ["lm_head", *(n for n in peaks if layers[n].in_features % (ours["group_size"] or 1))]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore))
    for layer, peak in peaks.items():
        if layer in ignore:
            continue
        module, peak, overall = layers[layer], (peak / 1.5)[None], None
        weight, (n, k) = module.weight, module.weight.shape
        if hasattr(module, "weight_g_idx"):
            module.weight_g_idx.copy_(torch.randperm(k) // ours["group_size"])
            weight = weight[:, module.weight_g_idx.argsort()]
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
            module.input_global_scale.copy_(generate_gparam(-peak, peak))
        if hasattr(module, "input_scale"):
            module.input_scale.copy_(calculate_qparams(-peak, peak, scheme.input_activations)[0])
        tile = ours["block_structure"] or (n if ours["strategy"] == "tensor" else 1, ours["group_size"] or k)
        high, low = (s * torch.max_pool2d(s * weight[None], tile, ceil_mode=True)[0] for s in (1, -1))
        for suffix, value in zip(
            ("scale", "zero_point"), calculate_qparams(low, high, scheme.weights, overall), strict=True
        ):
            if (parameter := getattr(module, f"weight_{suffix}", None)) is not None:
                parameter.copy_(value.view(parameter.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def decode_transformers(folder):
    loaded = load(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    return formats.stored(loaded)


def write_transformers(name, model, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    def encode(layer):
        quantizer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
        return {key.removeprefix("a."): t for key, t in quantizer.convert({"a.weight": [layer.weight]}).items()}

    def describe(_, floats):
        return {"config.json": FineGrainedFP8Config(modules_to_not_convert=floats).to_dict()}

    write_by_layer(name, model, folder, encode, describe)


def decode_awq(folder):
    bare("awq")
    from awq.utils.packing_utils import dequantize_gemm

    settings = {key: settings_of(folder)[key] for key in ("bits", "group_size")}
    return by_layer(folder, "qweight", lambda **tensors: dequantize_gemm(**tensors, **settings).T)


def write_awq(name, model, folder):
    bare("awq", "awq.models")
    # These serve the search for smoothing, which leaves no trace in the layout. They need datasets and transformers 4.
    sys.modules["awq.utils.calib_data"] = SimpleNamespace(get_calib_dataset=None)
    sys.modules["awq.quantize.scale"] = SimpleNamespace(apply_scale=None, apply_clip=None)
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer

    def encode(layer):
        rule = SimpleNamespace(group_size=64, zero_point=True, w_bit=4)
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(rule, layer.weight.half())
        return WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T).state_dict()

    def describe(_, floats):
        return {"config.json": AwqConfig(q_group_size=64, modules_to_not_convert=floats).to_transformers_dict()}

    write_by_layer(name, model, folder, encode, describe)


def import_gptq():
    bare("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False


def gptq_layer(config, n, k):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    return TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, k, n).eval()


def decode_gptq(folder):
    import_gptq()
    from gptqmodel.quantization.config import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    config = QuantizeConfig.from_pretrained(str(folder))

    def decode(**tensors):
        layer = gptq_layer(config, tensors["scales"].shape[1], len(tensors["g_idx"])).float()
        layer.load_state_dict(tensors)
        if config.format == FORMAT.GPTQ:
            convert_gptq_v1_to_v2_format_module(layer, config.bits, config.pack_dtype)
        return layer.dequantize_weight().T

    return by_layer(folder, "qweight", decode)


def write_gptq(name, model, folder):
    import_gptq()
    from gptqmodel.quantization.config import FORMAT, QuantizeConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    ours = formats.FORMATS[name].describe([], [])["config.json"]
    chosen = {key: ours[key] for key in ("bits", "group_size", "sym", "desc_act")}
    if ours["group_size"] < 0:
        chosen["act_group_aware"] = False
    config = QuantizeConfig(**chosen, format=FORMAT(ours["checkpoint_format"]), offload_to_disk=False)

    def encode(layer):
        n, k = layer.weight.shape
        layer.weight[1].abs_()  # a row whose asymmetric zeros are 0, where version 1 wraps
        solver = GPTQ(layer, config)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(torch.randn(1, 2 * k, k) * (0.5 + torch.rand(k)), None)
        layer.weight.data, scales, zeros, groups, *_ = solver.quantize()
        packed = gptq_layer(config, n, k)
        packed.pack_original(layer, scales, zeros, groups)
        if config.format == FORMAT.GPTQ:
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict()

    settings = json.loads(json.dumps(config.to_dict()))
    write_by_layer(name, model, folder, encode, lambda *_: {"config.json": settings, "quantize_config.json": settings})


PACKAGES = {
    "modelopt": (decode_modelopt, write_modelopt),
    "compressed_tensors": (decode_ct, write_ct),
    "transformers": (decode_transformers, write_transformers),
    "awq": (decode_awq, write_awq),
    "gptqmodel": (decode_gptq, write_gptq),
}


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def decode(package, folder, out):
    """Saves the float32 checkpoint that `package` takes `folder` to mean."""
    tensors = {key: tensor.contiguous().clone() for key, tensor in PACKAGES[package][0](folder).items()}
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    out.mkdir(parents=True)
    (out / "config.json").write_text(json.dumps(config))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return out


@torch.no_grad()
def main(package, work, *chosen):
    work, chosen = Path(work), [case.split(":") for case in chosen]
    for name, kind in chosen:  # all before any is written, which may leave a package's patches in place
        decode(package, work / "ours" / f"{name}-{kind}", work / "decoded" / f"{name}-{kind}")
    for name, kind in chosen:
        if cases.writes(name, kind):
            PACKAGES[package][1](name, cases.model(kind), work / "theirs" / f"{name}-{kind}")
        if name == "modelopt-awq" and kind in cases.SIMULATED:
            simulate_modelopt_awq(cases.model(kind, cases.SIMULATED[kind]), work / "simulated" / kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
