"""What a canary holds, its file, and the seeded inputs and the error that both sides work out alike.

Only the first layer of each group is checked. Every layer's float results are replaced by seeded noise before anything
reads them, so the reference can leave the other layers out, and no layer inherits another's error.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from edgellm.ir import Value

SWITCH = "EDGELLM_CANARY"
RESULT = -1  # in place of a layer's number: the program's own result
LAYER_SCALE = 1 / 16  # of a layer's noise. It is small, so that the residual stream does not hide what a layer adds
KEPT_NUMBERS = 2**17  # about the most that are stored of one result

Rows = NDArray[np.float32]
Noise = Callable[[int, tuple[int, ...], float], Rows]  # of a seed, a shape and a scale


@dataclass
class Check:
    """One result, with the rows of all its run's steps."""

    layer: int  # counts the program's calls
    output: int
    name: str
    shape: list[int]
    routed: bool  # whether rounding can change a discrete choice, such as of experts, and so spoil some rows
    limit: float
    low_bit_limit: float  # where TensorRT multiplies in FP8 or FP4
    expected: Rows


@dataclass
class Run:
    program: str
    sizes: dict[str, int]
    steps: list[dict[str, Any]]  # the inputs that are not floats, as nested lists
    replaced: list[list[list[int] | None]]  # for each output of each layer, the shape of its noise, if it gets any
    checks: list[Check]


Trial = list[Run]  # they share their state, which starts at zero


def is_enabled() -> bool:
    return os.environ.get(SWITCH) != "0"


def serialize(trials: Sequence[Trial]) -> bytes:
    described = [[asdict(run) for run in trial] for trial in trials]
    tensors = {str(n): check.pop("expected") for n, check in enumerate(_checks(described))}
    return save(tensors | {"trials": np.frombuffer(json.dumps(described).encode(), np.uint8)})


def parse(data: bytes) -> list[Trial]:
    tensors = load(data)
    described = json.loads(tensors["trials"].tobytes())
    for n, check in enumerate(_checks(described)):
        check["expected"] = tensors[str(n)]
    return [[Run(**run | {"checks": [Check(**x) for x in run["checks"]]}) for run in trial] for trial in described]


def _checks(described: Any) -> Iterator[dict[str, Any]]:
    return (check for trial in described for run in trial for check in run["checks"])


def noise_source() -> Noise:
    """Its numbers are exact in every float type, and `RandomState` gives the same in every release of numpy."""

    @cache
    def noise(seed: int, shape: tuple[int, ...], scale: float) -> Rows:
        codes = np.random.RandomState(seed).randint(-127, 128, shape, np.int8)
        return codes.astype(np.float32) * np.float32(scale / 64)

    return noise


def input_scale(value: Value) -> float:
    """Of its noise; 0 for an input that gets none."""
    if not value.dtype.is_float or not (value.role == "input" or value.kind == "cross"):
        return 0
    return LAYER_SCALE if value.kind == "lora" else 1


def sampled(result: NDArray[Any]) -> Rows:
    rows = result.reshape(-1, result.shape[-1] if result.ndim else 1)
    return rows[:: math.ceil(rows.size / KEPT_NUMBERS) | 1].astype(np.float32, "C")


def error(found: Rows, expected: Rows, routed: bool) -> float:
    """Relative, over the numbers that should be finite. If `routed`, it is that of the row at the lower quartile."""
    finite = np.isfinite(expected)
    ours, theirs = (np.where(finite, rows, 0).astype(np.float64) for rows in (found, expected))
    if not np.isfinite(ours).all():
        return math.inf
    axis = -1 if routed else None
    errors = np.linalg.norm(ours - theirs, axis=axis) / np.maximum(np.linalg.norm(theirs, axis=axis), 1e-30)
    return float(np.quantile(errors, 0.25, method="lower"))
