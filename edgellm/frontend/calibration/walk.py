"""Takes calibration text through the IR a node at a time, and rounds each matrix with GPTQ as its inputs arrive.

A rounded matrix gives the next nodes their inputs. Only the values that a later node reads are held.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from edgellm.base.options import SELF
from edgellm.base.text_files import read_text
from edgellm.errors import EdgeLLMError
from edgellm.frontend.calibration.float_model import LENGTH, FloatModel
from edgellm.frontend.calibration.gptq import Curvature, compensated
from edgellm.frontend.calibration.samples import excerpts, overflow, sampled
from edgellm.frontend.quantized.choice import LowBits
from edgellm.frontend.source import Source
from edgellm.ir import Graph, Node, Value
from edgellm.ir.graph import ancestors
from edgellm.ir.packing import PARTS, Packing
from edgellm.ops.dequantize import dense
from edgellm.passes.pack import GEMMS
from edgellm.runtime.cpu import torch_dtype

log = logging.getLogger("edgellm")
TOKENS_PER_COLUMN, MOST_TOKENS = 8, 2**15  # for the widest matrix; and in all, which bounds the memory
LEAST_ROWS = 8
BATCH_TOKENS = 2048  # that go through a node together
ELEMENTS = 2**25  # of the rows that are rounded together, and of the experts' Hessians that are held together
Batches = list[Tensor]


class Calibration:
    def __init__(self, source: Source) -> None:
        """Refuses what it can before any weight is read."""
        given, self.source, self.texts = source.options.calibration, source, tuple[str, ...]()
        if source.model.config.is_encoder_decoder:
            raise EdgeLLMError("calibration is for decoder-only models, and this one has an encoder. Leave it out.")
        if given and given != SELF:
            self.texts = given if isinstance(given, tuple) else (read_text(Path(given)),)
            if (tokenizer := source.tokenizer()) is None:
                raise EdgeLLMError(f'The model has no tokenizer for the calibration text. Pass calibration="{SELF}".')
            least = min(LENGTH, source.context)
            if (found := sum(map(len, excerpts(self.texts, tokenizer, LEAST_ROWS, least)))) < least:
                raise EdgeLLMError(
                    f"The calibration text has {found} tokens, and needs at least {least}. Give more, or pass "
                    f'calibration="{SELF}".'
                )

    def run(self, low_bits: LowBits, folder: Path, progress: Callable[[str], None]) -> list[str]:
        """Writes the parts to `folder`, from which `low_bits` then takes them. Returns the matrices' names."""
        progress("Tracing the model for calibration")
        model, tokenizer = FloatModel(self.source), self.source.tokenizer()
        nodes = [node for node in (*model.body.nodes, *model.head.nodes) if node.op in GEMMS]
        # A tied head is read as an embedding too, where errors that cancel in a GEMM would not.
        packings = {name: packing for name, packing in low_bits.rounded.items() if name not in low_bits.tables}
        gemms = [node for node in nodes if node[1].name in packings]
        if not gemms:
            raise EdgeLLMError("calibration has nothing to do, since no matrix of a layer is rounded. Leave it out.")
        wanted = min(TOKENS_PER_COLUMN * max(map(_columns_per_token, gemms)), MOST_TOKENS)
        rows = max(LEAST_ROWS, wanted // model.length)
        with torch.no_grad():
            if self.texts:
                tokens = torch.tensor(excerpts(self.texts, tokenizer, rows, model.length), dtype=torch.int32)
            else:
                tokens = sampled(model, tokenizer, rows, progress)
            if len(tokens) < rows:
                message = "The calibration text gives %d tokens, and this model could use %d."
                log.warning(message, tokens.numel(), rows * model.length)
            walk = Walk(model, tokens, {node[1].name: packings[node[1].name] for node in gemms}, folder, progress)
            hidden = walk.through(model.body, gemms, {}, keep=any(node in model.head.nodes for node in gemms))
            walk.through(model.head, gemms, {model.head.inputs[0]: hidden}, keep=False)
        for name, files in walk.files.items():
            low_bits.take_from(name, partial(_read, files))
        return list(walk.files)


def _columns_per_token(gemm: Node) -> int:
    """An expert sees only its share of the tokens."""
    return gemm[1].dim(-1) * (gemm[1].dim(0) // gemm[2].dim(1) if gemm.op == "expert_linear" else 1)


def _read(files: Sequence[Path], part: str) -> Iterator[Tensor | None]:
    for path in files:
        with safe_open(path, "pt") as file:
            yield file.get_tensor(part) if part in file.keys() else None  # noqa: SIM118 (not a container)


class Walk:
    def __init__(
        self, model: FloatModel, tokens: Tensor, packings: dict[str, Packing], folder: Path, tell: Callable[[str], None]
    ) -> None:
        self.model, self.packings, self.folder, self.tell = model, packings, folder, tell
        self.batches = tokens.to(model.device).split(min(model.most_rows, BATCH_TOKENS // model.length))
        self.files: dict[str, list[Path]] = {}  # of each matrix, one for each block of its first axis
        self._last: tuple[Value, Curvature] | None = None  # siblings share it

    def through(self, graph: Graph, gemms: list[Node], values: dict[Value, Batches], keep: bool) -> Batches:
        """Rounds those of `gemms` that are in `graph`. With `keep`, returns its first output."""
        needed = set(ancestors([node.output for node in gemms] + graph.outputs[:keep]))
        nodes = [node for node in graph.nodes if node in needed]
        last_use = {value: node for node in nodes for value in (*node.outputs, *node.inputs)}
        for node in nodes:
            for value in (v for v in node.inputs if v not in values and v.role != "weight"):
                values[value] = [self.model.given(value, batch) for batch in self.batches]
            weights = {v: self._weight(v, node, values) for v in node.inputs if v.role == "weight"}
            spent = {v for v in (*node.inputs, *node.outputs) if last_use[v] is node} - set(graph.outputs[:keep])
            values.update((value, []) for value in node.outputs)
            for n, batch in enumerate(self.batches):
                operands = [v and (weights[v] if v in weights else values[v][n]) for v in node.operands]
                results = self.model.run(node, operands, {"batch": len(batch), "tokens": batch.shape[1]})
                for value, result in zip(node.outputs, results, strict=True):
                    values[value].append(result)
                for value in spent - weights.keys():
                    values[value][n] = batch[:0]
            if self._last and self._last[0] in spent:
                self._last = None
        return values[graph.outputs[0]] if keep else []

    def _weight(self, weight: Value, node: Node, values: dict[Value, Batches]) -> Tensor:
        if node.op not in GEMMS or weight is not node[1] or (packing := self.packings.get(weight.name)) is None:
            return self.model.weight(weight)
        if weight.name not in self.files:
            self.tell(f"Calibrating matrix {len(self.files) + 1} of {len(self.packings)}")
            self._round(node, values, packing)
        whole, start = torch.empty(weight.type.concrete(), dtype=torch_dtype(weight.dtype), device=self.model.device), 0
        for parts in zip(*(_read(self.files[weight.name], part) for part in PARTS), strict=True):
            rows = dense([part if part is None else part.to(whole.device) for part in parts], packing, weight.dim(-1))
            whole[start : start + len(rows)] = rows
            start += len(rows)
        return whole

    def _round(self, gemm: Node, values: dict[Value, Batches], packing: Packing) -> None:
        matrix, files = self.model.weights.whole(gemm[1]), self.files.setdefault(gemm[1].name, [])
        inner, by_expert = matrix.shape[-1], gemm.op == "expert_linear"
        elements = ELEMENTS * (2 if self.model.device.type == "cuda" else 1)  # there each column's launches cost most
        step = max(1, elements // (inner * max(inner, matrix.shape[1]) if by_expert else inner))
        for start in range(0, len(matrix), step):
            rows = matrix[start : start + step].to(self.model.device, torch.float32)
            if by_expert:
                curvature = self._of_experts(gemm, values, range(start, start + len(rows)))
            elif self._last and self._last[0] is gemm[0]:
                curvature = self._last[1]
            else:
                self._last = None
                curvature = _curvature(gemm, [[x.reshape(-1, inner) for x in values[gemm[0]]]])
                self._last = gemm[0], curvature
            parts = compensated(rows if by_expert else rows[None], curvature, packing)
            files.append(self.folder / f"{len(self.files)}-{start}.safetensors")
            present = {name: part if by_expert else part[0] for name, part in parts.items() if part is not None}
            save_file({name: part.cpu().contiguous() for name, part in present.items()}, files[-1])

    def _of_experts(self, gemm: Node, values: dict[Value, Batches], experts: range) -> Curvature:
        pairs = list(zip(values[gemm[0]], values[gemm[2]], strict=True))
        return _curvature(gemm, [[x.expand(*at.shape, -1)[at == expert] for x, at in pairs] for expert in experts])


def _curvature(gemm: Node, inputs: Sequence[Batches]) -> Curvature:
    """`inputs` has the rows that each matrix multiplies."""
    inner = gemm[1].dim(-1)
    hessian = inputs[0][0].new_zeros(len(inputs), inner, inner, dtype=torch.float32)
    for total, batches in zip(hessian, inputs, strict=True):
        for x in map(Tensor.float, batches):
            total.addmm_(x.mT, x)
    if not hessian.diagonal(dim1=1, dim2=2).isfinite().all():
        raise overflow(f"the inputs of {gemm.module}")
    return Curvature.of(hessian, hessian.new_tensor([sum(map(len, batches)) for batches in inputs]))
