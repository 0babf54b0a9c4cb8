"""Decides how each matrix and cache is held, and remembers where the values of its parts come from."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from edgellm.errors import CheckpointError, EdgeLLMError
from edgellm.frontend.checkpoint.formats import Layer
from edgellm.frontend.quantized.rounding import packing_for, round_part
from edgellm.frontend.source import Source
from edgellm.ir import DType, Value
from edgellm.ir.packing import FORMATS, PARTS, Packing
from edgellm.passes.fp8_caches import Factors
from edgellm.passes.pack import Chooser, Place, part_name

log = logging.getLogger("edgellm")
Blocks = Callable[[Value], Iterable[Tensor]]  # a weight in whole rows
LARGE_HEAD = 16  # tokens for each element of the hidden state, from which a head outweighs a layer
WIDE_TABLE = 2048  # columns, from which a head or an embedding that is not tied takes 4 bits
# The root mean square of what `weight_noise` leaves.
RANDOM_SIZE = {"int4": 6.5, "int8": 74, "fp8": 0.55, "nvfp4": 1.4, "mxfp4": 1.4}


@dataclass(frozen=True)
class Part:
    matrix: Value | None  # that it is made from
    pieces: Callable[[Blocks], Iterable[Tensor | None]] | None  # None if it is random


class LowBits:
    def __init__(self, source: Source) -> None:
        self.source, self.options = source, source.options
        self.packings: dict[str, Packing] = {}  # by matrix
        self.rounded: dict[str, Packing] = {}  # those that are made from float weights
        self.tables: list[str] = []  # those that are looked up in low bits
        self.kept_wider: list[str] = []  # those that have 8 bits, though 4 were asked for
        self.parts: dict[str, Part] = {}
        self.scales_used: set[str] = set()  # keys of the cache's stored scales
        self._vectors: dict[bytes, str] = {}

    @property
    def wanted(self) -> bool:
        checkpoint = self.source.checkpoint
        stored = checkpoint.layers if checkpoint else self.source.scheme.method
        return bool(self.options.quantize or self.options.head_format or self.tables or stored)

    @property
    def choosers(self) -> tuple[Chooser | None, Factors | None]:
        """The arguments of `portable_passes`."""
        return self.choose if self.wanted else None, self.cache_factor if self.options.kv_cache else None

    def choose(self, matrix: Value, place: Place) -> Packing | None:
        if place == "lookup":
            return self._table(matrix)
        if matrix.name not in self.packings:
            if place == "shared":
                return self._for_drafts(matrix)
            if not (packing := self._stored(matrix, place) or self._rounded(matrix, place)):
                return None
            asked = self.options.activations
            quantized = packing.format in ("fp8", "nvfp4") and (
                packing.quantize_inputs if asked == "auto" else asked == "rounded"
            )
            self.packings[matrix.name] = replace(packing, quantize_inputs=quantized)
        return self.packings[matrix.name]

    def share_table(self, name: str, packing: Packing) -> None:
        """Says that another model holds this embedding, and how."""
        self.packings[name] = packing
        self.tables.append(name)

    def take_from(self, name: str, pieces: Callable[[str], Iterable[Tensor | None]]) -> None:
        """Gives a matrix other values than its nearest. `pieces` has those of each part."""
        matrix = self.parts[part_name(name, "codes")].matrix
        assert matrix is not None
        self._register(matrix, self.packings[name], lambda part, _: pieces(part))

    def require_tables(self) -> None:
        if self.options.quantize_embeddings and not self.tables:
            raise EdgeLLMError("quantize_embeddings found no float table of tokens in this model. Leave it out.")

    def cache_factor(self, attention: str, which: str) -> str:
        """The checkpoint's scale for these keys or values. Without one, they are held as they are, up to 448."""
        checkpoint, factor = self.source.checkpoint, torch.ones(1)
        if checkpoint and (stored := checkpoint.stored_path(attention)):
            keys = [f"{stored}.{end}" for end in (f"{which}_proj.{which}_scale", f"{which}_scale", "kv_scale")]
            for key in (key for key in keys if key in checkpoint.files):
                factor = checkpoint.read(key).float().max().reshape(1)
                if not 0 < factor < torch.inf:
                    raise CheckpointError(
                        f"The scale {key} is {factor.item()}. Leave kv_cache out, or mend the checkpoint."
                    )
                self.scales_used.add(key)
        self.parts[name := part_name(attention, which)] = Part(None, lambda _: [factor])
        return name

    def report_wide(self, names: Iterable[str]) -> None:
        """`names` are the tensors that the bundle holds in a float type."""
        checkpoint = self.source.checkpoint
        if checkpoint and (dequantized := sorted(name for name in names if checkpoint.is_low_bit(name))):
            message = "%d low-bit tensors, such as %s, are not used as plain matrices, so they are held in %s."
            log.warning(message, len(dequantized), dequantized[0], self.source.dtype)

    def report_kept(self) -> None:
        if self.kept_wider:
            message = (
                "%s is held in int8, since 4 bits cost a tied or narrow table much accuracy. "
                'To round it all the same, pass head_format="%s".'
            )
            log.warning(message, self.kept_wider[0], self.options.quantize)

    def _rounded(self, matrix: Value, place: Place) -> Packing | None:
        options, head = self.options, self.source.model.get_output_embeddings()
        if (weight := self._float_weight(matrix)) is None:
            return None
        if place == "layer" and options.quantize:
            packing = packing_for(options.quantize, matrix.dim(-1), matrix.dtype, options.group_size)
        elif options.quantize_head and head is not None and weight is head.weight:
            packing = self._of_vocabulary(matrix, weight)
        else:
            return None
        self.rounded[matrix.name] = packing
        return self._round(matrix, replace(packing, quantize_inputs=True))

    def _table(self, table: Value) -> Packing | None:
        """The embedding of tokens, and any table as large. A tied head finds it packed, and shares it."""
        if self.options.quantize_embeddings and table.name not in self.packings and "#" not in table.name:
            model, weight = self.source.model, self._float_weight(table)
            is_table = any(isinstance(each, nn.Embedding) and each.weight is weight for each in model.modules())
            if weight is not None and is_table and weight.numel() >= model.get_input_embeddings().weight.numel():
                self.rounded[table.name] = packing = self._round(table, self._of_vocabulary(table, weight))
                self.share_table(table.name, packing)
        return self.packings[table.name] if table.name in self.tables else None

    def _float_weight(self, matrix: Value) -> Tensor | None:
        """The text model's own tensor, if the matrix is that or its transpose, and has never been rounded."""
        source, (name, _, recipe) = self.source, matrix.name.partition("#")
        if name in source.constants or name in source.tower_weights or recipe not in ("", "permute"):
            return None
        low_bit = source.checkpoint and source.checkpoint.is_low_bit(name)
        return None if low_bit else source.model.get_parameter_or_buffer(name)

    def _of_vocabulary(self, matrix: Value, weight: Tensor) -> Packing:
        """For a head or an embedding. 4 bits can cost a narrow or a tied one nearly as much as all the layers."""
        options, model = self.options, self.source.model
        format, head = options.head_format or options.quantize, model.get_output_embeddings()
        assert format is not None
        tied = head is not None and weight is head.weight is model.get_input_embeddings().weight
        if not options.head_format and FORMATS[format].bits < 8 and (tied or matrix.dim(-1) < WIDE_TABLE):
            self.kept_wider.append(matrix.name)
            format = "int8"
        group = options.group_size if format == options.quantize else None
        return packing_for(format, matrix.dim(-1), matrix.dtype, group)

    def _for_drafts(self, head: Value) -> Packing | None:
        """A float head would be most of a draft's time, so drafts get an INT4 copy. The model's picks never use it."""
        if head.dim(0) < LARGE_HEAD * head.dim(1) or "#" in head.name:
            return None
        return self._round(head, packing_for("int4", head.dim(1), head.dtype))

    def _round(self, matrix: Value, packing: Packing) -> Packing:
        def pieces(part: str, blocks: Blocks) -> Iterable[Tensor | None]:
            return (round_part(rows, packing, part) for rows in blocks(matrix))

        return self._register(matrix, packing, pieces)

    def _stored(self, matrix: Value, place: Place) -> Packing | None:
        if (checkpoint := self.source.checkpoint) is None:
            in_tower = matrix.name.partition("#")[0] in self.source.tower_weights
            expected = place == "layer" and not in_tower and not matrix.name.startswith("mtp.")
            packing = self.source.scheme.guess(matrix.name) if expected else None
            if packing and packing.format == "fp8" and packing.group >= matrix.dim(-1):
                packing = replace(packing, group=0)
            return packing and self._register(matrix, packing, lambda *_: ())
        if not (groups := checkpoint.low_bit_layers(matrix.name)):
            return None
        packings = {layer.packing for group in groups for layer in group}
        order, smoothing = (self._vector(matrix, groups, kind) for kind in ("order", "smoothing"))
        if len(packings) > 1 or order is None or smoothing is None:
            return None
        packing = replace(packings.pop(), order=order, smoothing=smoothing)
        return self._register(matrix, packing, lambda part, _: checkpoint.pieces(matrix.name.partition("#")[0], part))

    def _vector(self, matrix: Value, groups: list[list[Layer]], kind: str) -> str | None:
        """The name of the matrix's order or smoothing; empty if it has none, and None if its rows disagree."""
        given = [[getattr(layer, kind) for layer in group] for group in groups]
        if all(vector is None for group in given for vector in group):
            return ""
        neutral = torch.arange(matrix.dim(-1), dtype=torch.int32) if kind == "order" else torch.ones(matrix.dim(-1))
        table = torch.stack([torch.stack([neutral if v is None else v for v in group]) for group in given])
        if not torch.equal(table, table[:, :1].expand_as(table)):
            return None
        digest = hashlib.sha256(table[:, 0].numpy().tobytes() + repr(matrix.shape[:-2]).encode()).digest()
        name = self._vectors.setdefault(digest, part_name(matrix.name, kind))
        self.parts.setdefault(name, Part(matrix, lambda _: [table[:, 0]]))
        return name

    def _register(self, matrix: Value, packing: Packing, pieces: Callable[..., Iterable[Tensor | None]]) -> Packing:
        random = self.options.random_weights
        for part in PARTS:
            self.parts[part_name(matrix.name, part)] = Part(matrix, None if random else partial(pieces, part))
        if random:  # these factors make a GEMM keep the size of its input
            terms = packing.group if packing.group and packing.scale_dtype is not DType.I32 else matrix.dim(-1)
            factors = torch.full(matrix.type.concrete()[:-1], terms**-0.5 / RANDOM_SIZE[packing.format])
            self.parts[part_name(matrix.name, "factors")] = Part(matrix, lambda _: [factors])
        return packing
