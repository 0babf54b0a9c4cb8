"""What a checkpoint's config says of its quantization. Formats that are not read are refused here."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NoReturn

from edgellm.errors import CheckpointError, UnsupportedError, first_line
from edgellm.frontend.checkpoint.files import CONFIG, read_json
from edgellm.ir import DType
from edgellm.ir.packing import MXFP4_GROUP, NVFP4_GROUP, Packing

# Where a maker keeps its settings if config.json has none, and the method that the file implies.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
NVFP4, MXFP4, FP8 = Packing("nvfp4", NVFP4_GROUP), Packing("mxfp4", MXFP4_GROUP), Packing("fp8")
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    method: str = ""  # empty for a float checkpoint
    block: tuple[int, ...] = ()  # the rows and columns that share an FP8 scale
    group: int = 0  # as the config gives it
    lowered_zeros: bool = False  # each is stored less one
    dynamic_inputs: bool = False  # inputs are meant to be rounded, though no tensor says so
    # These stand in for the tensors' headers until there are any.
    usual: Packing | None = None
    by_layer: Mapping[str, Packing] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    experts_only: bool = False

    def guess(self, weight: str) -> Packing | None:
        layer = weight.removesuffix(".weight")
        names = [layer, re.sub(r"(?<=\.experts\.)(gate_)?", "0.", layer)]  # a config may name experts one by one
        for name in (*names, *(name.replace("model.", "model.language_model.", 1) for name in names)):
            if packing := self.by_layer.get(_entry(name)):
                return packing
            if any(re.match(p[3:], name) if p[:3] == "re:" else fnmatch(name, p) or p in name for p in self.ignored):
                return None
        return None if self.experts_only and ".experts." not in weight else self.usual


def _entry(layer: str) -> str:
    """A layer's experts are held alike. A config may list them as one or one by one, and the model stacks them."""
    return re.sub(r"(?<=\.experts)\..*", "", layer)


def read_scheme(folder: Path) -> Scheme:
    raw = read_json(path := folder / CONFIG)
    try:
        settings = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config")
        settings = dict(settings or raw.get("compression_config") or {})
        for name, method in SIDE_FILES.items():
            if (folder / name).exists() and settings.get("quant_method", method) == method:
                side = read_json(path := folder / name)
                settings = {"quant_method": method} | side.get("quantization", side) | settings
        if not settings:
            return Scheme()
        method = str(settings.get("quant_method") or "modelopt" * ("quant_algo" in settings) or "unnamed").lower()
        method = "modelopt" if method.startswith("modelopt") else method.replace("_", "-")
        if method not in READERS:
            refuse(method)
        ignored = (settings.get(key) or () for key in ("ignore", "exclude_modules", "modules_to_not_convert"))
        scheme = READERS[method](settings)
        return replace(scheme, method=method, ignored=(*scheme.ignored, *(x for each in ignored for x in each)))
    except (ValueError, LookupError, TypeError, AttributeError, re.error) as error:
        raise CheckpointError(f"Cannot read the quantization settings in {path} ({first_line(error)}).") from error


def refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"The checkpoint is quantized as {name}, which is not read. docs/quantization.md lists the formats that are; "
        "or give the float checkpoint, and round it with quantize."
    )


def _int4(group: Any, zeros: bool, scale_dtype: DType = DType.F16) -> Packing:
    return Packing("int4", max(int(group or 128), 0), scale_dtype, zeros and group != -1)


def _modelopt(settings: Settings) -> Scheme:
    def packing(own: Settings) -> Packing:
        algorithm = str(own["quant_algo"]).upper()
        if algorithm in ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ") and (own.get("group_size") or 16) == NVFP4_GROUP:
            return replace(NVFP4, quantize_inputs=algorithm != "W4A16_NVFP4")
        if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            return replace(FP8, quantize_inputs=True)
        if algorithm != "W4A16_AWQ" or own.get("has_zero_point"):
            refuse(f"ModelOpt {algorithm}")
        return _int4(own.get("group_size"), False, DType.F32)

    if settings.get("quant_algo") is None:  # only the cache is
        return Scheme()
    if settings["quant_algo"] == "MIXED_PRECISION":
        layers = settings.get("quantized_layers") or {}
        return Scheme(by_layer={_entry(name): packing(own) for name, own in layers.items()})
    return Scheme(usual=packing(settings), dynamic_inputs="PER_TOKEN" in settings["quant_algo"].upper())


def _compressed(settings: Settings) -> Scheme:
    if settings.get("transform_config"):
        refuse("compressed-tensors with transforms")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors {sparsity}")
    schemes = []
    for group in (group for group in (settings.get("config_groups") or {}).values() if group.get("weights")):
        weights, inputs = group["weights"], group.get("input_activations")
        layout, kind = group.get("format") or settings.get("format") or "", f"{weights['type']}{weights['num_bits']}"
        block, size = tuple(weights.get("block_structure") or ()), weights.get("group_size") or 0
        if kind == "float4" and size == NVFP4_GROUP:
            packing = replace(NVFP4, quantize_inputs=bool(inputs))
        elif kind == "float8" and "mx" not in layout:
            packing = Packing("fp8", block[1] if block else max(size, 0), DType.F32, quantize_inputs=bool(inputs))
        elif kind == "int4" and layout in ("pack-quantized", "mixed-precision"):
            packing = _int4(size or -1, not weights.get("symmetric", True))
        elif kind == "int8" and layout in ("pack-quantized", "int-quantized", "mixed-precision") and not block:
            packing = Packing("int8", max(size, 0), DType.F16, size > 0 and not weights.get("symmetric", True))
        else:
            refuse(f"compressed-tensors {layout} ({kind})")
        schemes.append(Scheme(block=block, group=size, dynamic_inputs=bool(inputs), usual=packing))
    block = next((scheme.block for scheme in schemes if scheme.block), ())
    return replace(schemes[0], block=block) if schemes else Scheme()


def _block_fp8(settings: Settings) -> Scheme:
    if (kind := settings.get("fmt") or "e4m3") != "e4m3":
        refuse(f"FP8 {kind}")
    block = tuple(settings.get("weight_block_size") or ())
    return Scheme(block=block, dynamic_inputs=True, usual=Packing("fp8", block[1] if block else 0, DType.F32))


def _four_bits(method: str, settings: Settings) -> int:
    """Returns the group size."""
    own = [settings, *(each for each in (settings.get("dynamic") or {}).values() if each)]
    if other := {each.get("bits", each.get("w_bit", 4)) for each in own} - {4}:
        refuse(f"{other.pop()}-bit {method}")
    if extra := next((key for key in ("rotation", "adapter") if settings.get(key)), None):
        refuse(f"{method} with {extra}")
    return int(settings.get("group_size", settings.get("q_group_size", 128)))


def _awq(settings: Settings) -> Scheme:
    if (version := str(settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm":
        refuse(f"AWQ {version}")
    return Scheme(group=(group := _four_bits("AWQ", settings)), usual=_int4(group, True))


def _gptq(settings: Settings) -> Scheme:
    layout = (
        "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format") or settings.get("format")
    )
    if (layout := str(layout or "gptq").lower()) not in ("gptq", "gptq_v2"):
        refuse(f"GPTQ {layout}")
    group = _four_bits("GPTQ", settings)
    left_out = tuple(f"re:{re.compile(key[2:]).pattern}" for key in settings.get("dynamic") or () if key[:2] == "-:")
    return Scheme(group=group, lowered_zeros=layout == "gptq", usual=_int4(group, True), ignored=left_out)


READERS: dict[str, Callable[[Settings], Scheme]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed,
    "fp8": _block_fp8,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda _: Scheme(usual=MXFP4, experts_only=True),
}
