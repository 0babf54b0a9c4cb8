"""One stored low-bit matrix of N rows and K columns, in each maker's layout, repacked with no change to any value.

A layer's format is told from its tensors, not from the config's list of layers, which is often incomplete.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from edgellm.errors import CheckpointError
from edgellm.frontend.checkpoint.scheme import FP8, MXFP4, NVFP4, Scheme, refuse
from edgellm.ir import DType
from edgellm.ir.packing import FORMATS, MXFP4_GROUP, NVFP4_GROUP, PARTS, Packing
from edgellm.ir.sizes import ceil_div
from edgellm.ops.dequantize import dense
from edgellm.ops.low_bit import encode, from_words, to_words

FLOATS = {"F32": DType.F32, "F16": DType.F16, "BF16": DType.BF16, "F64": DType.F32}
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight rows lies


class Header(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class Layer:
    shape: tuple[int, ...]  # as a float checkpoint has it
    packing: Packing
    transposed = False  # whether that ends in [K, N]

    def __init__(self, name: str, headers: Mapping[str, Header], read: Callable[[str], Tensor], scheme: Scheme) -> None:
        self.name, self.headers, self.scheme, self._read = name, headers, scheme, read
        self.keys: list[str] = []  # of the tensors that it is made from
        self._describe()
        rounds = scheme.dynamic_inputs or bool(headers.keys() & {"input_scale", "input_global_scale"})
        self.packing = replace(self.packing, quantize_inputs=rounds and not FORMATS[self.packing.format].is_integer)
        self.smoothed = "pre_quant_scale" in headers and self.take("pre_quant_scale", self.shape[1:])

    def part(self, name: str) -> Tensor | None:
        """One of PARTS. Its columns are in `order`."""
        raise NotImplementedError

    @property
    def order(self) -> Tensor | None:
        """The input that each packed column multiplies, unless that is its own number."""
        return None

    @property
    def smoothing(self) -> Tensor | None:
        """What the input is multiplied by, unless that is 1."""
        vector = self.read("pre_quant_scale").float() if self.smoothed else None
        return None if vector is None or bool((vector == 1).all()) else vector

    def dense(self) -> Tensor:
        """The float32 matrix that it means."""
        weight = dense([self.part(name) for name in PARTS], self.packing, self.shape[1])
        weight = weight.mT if self.transposed else weight
        weight = weight if self.order is None else weight[:, self.order.argsort()]
        return weight if self.smoothing is None else weight * self.smoothing

    @property
    def is_blank(self) -> bool:
        """Whether every row has the same codes, as in a matrix that was never used."""
        codes = self.part("codes")
        return codes is None or bool((codes == codes[:1]).all())

    def read(self, suffix: str) -> Tensor:
        return self._read(self.key(suffix))

    def key(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    def take(self, suffix: str, *allowed: tuple[int, ...], rank: int | None = None) -> tuple[int, ...]:
        """Counts the tensor as used, and returns its shape."""
        if suffix not in self.headers:
            raise CheckpointError(f"The checkpoint lacks the tensor {self.key(suffix)}. Is the download complete?")
        shape = self.headers[suffix].shape
        if (allowed and shape not in allowed) or rank not in (None, len(shape)) or 0 in shape:
            self.misshapen(suffix)
        self.keys.append(self.key(suffix))
        return shape

    def misshapen(self, suffix: str) -> None:
        dtype, shape = self.headers[suffix]
        raise CheckpointError(
            f"{self.key(suffix)} is {dtype} {list(shape)}, which does not fit the layer's other tensors or the "
            "quantization settings. Use the config that came with these weights."
        )

    def _describe(self) -> None:
        """Sets `shape` and `packing`."""
        raise NotImplementedError


def _poisoned(factors: Tensor, fp8: Tensor) -> Tensor:
    """The kernels would read FP8's NaN as 480, so a row that has one gets a factor of NaN."""
    return factors.masked_fill((fp8.view(torch.uint8) & 0x7F).amax(1, keepdim=True) == 0x7F, torch.nan)


class Nvfp4(Layer):
    def _describe(self) -> None:
        self.divides = "weight_packed" in self.headers
        self.codes, self.overall = (
            ("weight_packed", "weight_global_scale") if self.divides else ("weight", "weight_scale_2")
        )
        rows, octets = self.take(self.codes, rank=2)
        self.shape, self.packing = (rows, 2 * octets), NVFP4
        self.take("weight_scale", (rows, ceil_div(2 * octets, NVFP4_GROUP)))
        self.take(self.overall, (), (1,), (1, 1))
        if self.headers["weight_scale"].dtype != "F8_E4M3":
            self.misshapen("weight_scale")

    def part(self, name: str) -> Tensor | None:
        if name != "factors":
            suffix = {"codes": self.codes, "scales": "weight_scale"}.get(name)
            return to_words(self.read(suffix).view(torch.uint8), 8) if suffix else None
        overall = self.read(self.overall).float().reshape(1, 1).expand(self.shape[0], 1)
        return _poisoned(1 / overall if self.divides else overall, self.read("weight_scale"))


class Mxfp4(Layer):
    """All of a layer's experts, as gpt-oss has them. A row's greatest scale goes into its factor.

    The others become FP8, which holds 18 powers of two. A block that lies further below the greatest becomes zeros.
    """

    transposed = True
    TOP, BIAS = 8, 127  # FP8's greatest exponent, and that of a stored scale of 1

    def key(self, suffix: str) -> str:
        return f"{self.name}_{suffix}"

    def _describe(self) -> None:
        experts, rows, blocks, _ = self.take("blocks", rank=4)
        for suffix, last in (("blocks", [MXFP4_GROUP // 2]), ("scales", [])):
            if self.take(suffix, (experts, rows, blocks, *last)) and self.headers[suffix].dtype != "U8":
                self.misshapen(suffix)
        self.shape, self.packing = (experts, blocks * MXFP4_GROUP, rows), MXFP4

    def part(self, name: str) -> Tensor | None:
        if name in ("codes", "zeros"):
            return self.read("blocks").flatten(-2).view(torch.int32) if name == "codes" else None
        # A block of zeros may have any scale.
        used = torch.stack([(each.view(torch.int64) & 0x7777777777777777).any(-1) for each in self.read("blocks")])
        stored = self.read("scales")
        exponents = (stored * used).float() - self.BIAS
        factor = (exponents.amax(-1, keepdim=True) - self.TOP).clamp_min(1 - self.BIAS)
        if name == "scales":
            return to_words(encode((exponents - factor).exp2(), "fp8"), 8)
        return factor.exp2().masked_fill(stored.amax(-1, keepdim=True) == 255, torch.nan)


class Fp8(Layer):
    def _describe(self) -> None:
        rows, inner = self.take("weight", rank=2)
        self.shape, self.suffix = (
            (rows, inner),
            "weight_scale_inv" if "weight_scale_inv" in self.headers else "weight_scale",
        )
        blocks = [(rows, inner), (1, inner), self.scheme.block or (1, inner), (1, max(self.scheme.group, 0) or inner)]
        by_shape = {(ceil_div(rows, block[0]), ceil_div(inner, block[1])): block for block in blocks}
        down, across = (*self.take(self.suffix, (), (1,), (rows,), *by_shape), 1, 1)[:2]
        self.block = by_shape[down, across]
        self.packing = FP8 if across == 1 else Packing("fp8", self.block[1], DType.F32)
        if self.headers[self.suffix].dtype not in FLOATS:
            refuse(f"FP8 with {self.headers[self.suffix].dtype} scales")

    def part(self, name: str) -> Tensor | None:
        if name == "codes":
            return to_words(self.read("weight").view(torch.uint8), 8)
        rows = self.shape[0]
        scales = self.read(self.suffix).float().reshape(ceil_div(rows, self.block[0]), -1)
        scales = scales.repeat_interleave(self.block[0], 0)[:rows]
        if name == "factors":
            return _poisoned(torch.ones(rows, 1) if self.packing.group else scales, self.read("weight"))
        return scales if name == "scales" and self.packing.group else None


class Integer(Layer):
    """A subclass gives `codes` [N, K], and `scales` and `zeros` [N, groups]. Codes and zeros are unsigned."""

    bits = 4
    grouping = ""  # the tensor that gives each column's group

    def codes(self) -> Tensor:
        raise NotImplementedError

    def scales(self) -> Tensor:
        return self.read("weight_scale")

    def zeros(self) -> Tensor:
        raise NotImplementedError

    def part(self, name: str) -> Tensor | None:
        if name == "codes":
            return to_words(self.codes() if self.order is None else self.codes()[:, self.order], self.bits)
        if name == "zeros":
            return to_words(self.zeros(), 8) if self.packing.zeros else None
        if not self.packing.group:
            return self.scales().float() if name == "factors" else None
        return self.scales() if name == "scales" else torch.ones(self.shape[0], 1)

    @cached_property
    def order(self) -> Tensor | None:
        if not self.grouping:
            return None
        groups, order = self.read(self.grouping).sort(stable=True)
        columns = torch.arange(len(order))
        if not torch.equal(groups.long(), columns // self.packing.group):
            raise CheckpointError(
                f"{self.name}.{self.grouping} does not make groups of {self.packing.group} columns. Download it again."
            )
        return None if torch.equal(order, columns) else order.int()

    def settle(self, rows: int, inner: int, scales: str, groups: int, zeros: bool, grouping: str = "") -> None:
        """A last group may be short, which only the config can tell."""
        stated = self.scheme.group
        group = stated if stated > 0 and ceil_div(inner, stated) == groups else inner // groups
        if ceil_div(inner, max(group, 1)) != groups or self.headers[scales].dtype not in FLOATS:
            self.misshapen(scales)
        self.shape, format = (rows, inner), f"int{self.bits}"
        self.packing = Packing(format, group, FLOATS[self.headers[scales].dtype], zeros)
        if self.bits == 8 and groups == 1 and not zeros:  # in 16 bits, code * scale would be rounded
            self.packing = Packing(format)
        elif self.has(grouping):
            self.grouping = grouping
            self.take(grouping, (inner,))

    def has(self, suffix: str) -> bool:
        return suffix in self.headers and 0 not in self.headers[suffix].shape


class ModelOptAwq(Integer):
    def _describe(self) -> None:
        (pairs, inner), (rows, groups) = self.take("weight", rank=2), self.take("weight_scale", rank=2)
        if rows != 2 * pairs:
            self.misshapen("weight_scale")
        self.settle(rows, inner, "weight_scale", groups, False)

    def codes(self) -> Tensor:
        return from_words(self.read("weight").T, 4).T ^ 8  # from two's complement


class Packed(Integer):
    def _describe(self) -> None:
        self.take("weight_shape", (2,))
        rows, inner = self.read("weight_shape").tolist()
        by_shape: dict[tuple[int, ...], int] = {(rows, ceil_div(inner * bits, 32)): bits for bits in (8, 4)}
        self.bits = by_shape[self.take("weight_packed", *by_shape)]
        groups = self.take("weight_scale", rank=2)[1]
        self.take("weight_scale", (rows, groups))
        if zeros := self.has("weight_zero_point"):
            self.take("weight_zero_point", (ceil_div(rows * self.bits, 32), groups))
        self.settle(rows, inner, "weight_scale", groups, zeros, "weight_g_idx")

    def codes(self) -> Tensor:
        return from_words(self.read("weight_packed"), self.bits, self.shape[1])

    def zeros(self) -> Tensor:
        return from_words(self.read("weight_zero_point").T, self.bits, self.shape[0]).T


class SignedBytes(Integer):
    """compressed-tensors' `int-quantized`, with a scale for the tensor, each row or each group."""

    bits = 8

    def _describe(self) -> None:
        rows, inner = self.take("weight", rank=2)
        groups = ceil_div(inner, max(self.scheme.group, 0) or inner)
        shape = self.take("weight_scale", (), (1,), (1, 1), (rows, 1), (rows, groups))
        if zeros := self.has("weight_zero_point"):
            self.take("weight_zero_point", shape)
        self.settle(rows, inner, "weight_scale", (*shape, 1, 1)[1], zeros)

    def codes(self) -> Tensor:
        return self.read("weight").view(torch.uint8) ^ 128

    def scales(self) -> Tensor:
        return self._by_row("weight_scale")

    def zeros(self) -> Tensor:
        return (self._by_row("weight_zero_point").int() + 128).byte()

    def _by_row(self, suffix: str) -> Tensor:
        stored = self.read(suffix)
        return stored.expand(self.shape[0], stored.shape[1] if stored.ndim == 2 else 1)


class Gptq(Integer):
    def _describe(self) -> None:
        (groups, rows), packed = self.take("scales", rank=2), self.take("qweight", rank=2)
        inner = self.columns(packed)
        if 8 * packed[0] * packed[1] != rows * inner or self.headers["qweight"].dtype != "I32":
            self.misshapen("qweight")
        if zeros := self.has("qzeros"):
            self.take("qzeros", (groups, ceil_div(rows, 8)))
        self.settle(rows, inner, "scales", groups, zeros, "g_idx")

    def columns(self, packed: tuple[int, ...]) -> int:
        return 8 * packed[0]

    def codes(self) -> Tensor:
        return from_words(self.read("qweight").T, 4)

    def scales(self) -> Tensor:
        return self.read("scales").T

    def zeros(self) -> Tensor:
        # The first version took 1 from each nibble by one subtraction, so a zero of 0 borrowed from its neighbour.
        words = self.read("qzeros").add(0x11111111 * self.scheme.lowered_zeros)
        return from_words(words, 4, self.shape[0]).T


class Awq(Gptq):
    def columns(self, packed: tuple[int, ...]) -> int:
        return packed[0]

    def codes(self) -> Tensor:
        return self._rows("qweight")

    def zeros(self) -> Tensor:
        return self._rows("qzeros")

    def _rows(self, suffix: str) -> Tensor:
        nibbles: Tensor = from_words(self.read(suffix), 4).unflatten(1, (-1, 8))
        return nibbles[..., AWQ_NIBBLES].flatten(1).T


def find_layers(headers: Mapping[str, Header], read: Callable[[str], Tensor], scheme: Scheme) -> dict[str, Layer]:
    """By the key that each would have in a float checkpoint."""
    owners: dict[str, dict[str, Header]] = defaultdict(dict)
    for key, header in headers.items():
        owner, _, suffix = key.rpartition(".")
        owners[owner][suffix] = header
    kinds = {name: _kind(name, own, scheme) for name, own in owners.items()}
    layers = {f"{name}.weight": kind(name, owners[name], read, scheme) for name, kind in kinds.items() if kind}
    stacks = [key.removesuffix("_blocks") for key in headers if key.endswith("_blocks")]
    for name in stacks if scheme.method == "mxfp4" else ():
        own = {suffix: headers[key] for suffix in ("blocks", "scales") if (key := f"{name}_{suffix}") in headers}
        layers[name] = Mxfp4(name, own, read, scheme)
    return layers


def _kind(name: str, own: Mapping[str, Header], scheme: Scheme) -> type[Layer] | None:
    if "qweight" in own:
        return {"awq": Awq, "gptq": Gptq}.get(scheme.method) or refuse(f"AWQ or GPTQ with no settings ({name}.qweight)")
    if "weight_packed" in own:
        return Nvfp4 if own["weight_packed"].dtype == "U8" else Packed
    dtype = own["weight"].dtype if "weight" in own else ""
    if dtype == "U8" and scheme.method == "modelopt":
        scales = own.get("weight_scale")
        return Nvfp4 if "weight_scale_2" in own or (scales and scales.dtype == "F8_E4M3") else ModelOptAwq
    if dtype == "I8" and scheme.method == "compressed-tensors" and "weight_scale" in own:
        return SignedBytes
    return Fp8 if dtype == "F8_E4M3" else None
