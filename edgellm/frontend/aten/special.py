"""Functions that are written out in plain ops, each with care for where the plain formula loses its digits."""

from __future__ import annotations

import math
from typing import Any

from edgellm.frontend.aten.translator import TRANSLATIONS, Translator, translates
from edgellm.ir import Value

TRANSLATIONS["log2"] = lambda t, x: t.mul(t.op("log", t.widen(x)), 1 / math.log(2))
TRANSLATIONS["log10"] = lambda t, x: t.mul(t.op("log", t.widen(x)), 1 / math.log(10))
TRANSLATIONS["exp2"] = lambda t, x: t.binary("pow", 2, t.widen(x))


@translates("hardtanh")
def _hardtanh(t: Translator, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return t.binary("minimum", t.binary("maximum", x, min_val), max_val)


@translates("leaky_relu")
def _leaky_relu(t: Translator, x: Value, negative_slope: float = 0.01) -> Value:
    return t.where(t.binary("gt", x, 0), t.widen(x), t.mul(t.widen(x), negative_slope))


@translates("elu")
def _elu(t: Translator, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    x = t.widen(x)
    return t.mul(t.where(t.binary("gt", x, 0), x, t.mul(_expm1(t, t.mul(x, input_scale)), alpha)), scale)


@translates("atan2")
def _atan2(t: Translator, y: Value, x: Value, **_: Any) -> Value:
    y, x = t.widen(y), t.widen(x)
    angle = t.where(t.binary("eq", y, 0), 0.0, t.op("atan", t.op("div", y, x)))
    half_turn = t.where(t.binary("lt", y, 0), t.constant(-math.pi, y.dtype), math.pi)
    return t.where(t.binary("lt", x, 0), t.add(angle, half_turn), angle)


@translates("softplus")
def _softplus(t: Translator, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if (beta, threshold) == (1, 20):
        return t.op("softplus", x)
    scaled = t.mul(t.widen(x), beta)
    return t.mul(t.where(t.binary("gt", scaled, threshold), scaled, t.op("softplus", scaled)), 1 / beta)


@translates("expm1")
def _expm1(t: Translator, x: Value) -> Value:
    """exp(x) - 1 cancels near 0, where two terms of the series are exact to float32."""
    x = t.widen(x)
    series = t.mul(x, t.add(t.mul(x, t.add(t.mul(x, 1 / 6), 0.5)), 1))
    return t.where(t.binary("lt", t.op("abs", x), 0.01), series, t.sub(t.op("exp", x), 1))


@translates("log1p")
def _log1p(t: Translator, x: Value) -> Value:
    x = t.widen(x)
    series = t.mul(x, t.add(t.mul(x, t.sub(t.mul(x, 1 / 3), 0.5)), 1))
    return t.where(t.binary("lt", t.op("abs", x), 0.01), series, t.op("log", t.add(x, 1)))


@translates("erfinv")
def _erfinv(t: Translator, x: Value) -> Value:
    """Winitzki's estimate, good to 2e-3, and then Newton's method."""
    x, a = t.widen(x), 0.147
    log = t.op("log", t.mul(t.sub(1, x), t.add(1, x)))
    half = t.add(t.mul(log, 0.5), 2 / (math.pi * a))
    square = t.sub(t.op("sqrt", t.sub(t.mul(half, half), t.mul(log, 1 / a))), half)
    y = guess = t.mul(t.op("sign", x), t.op("sqrt", t.op("abs", square)))
    for _ in range(2):
        y = t.sub(y, t.mul(t.sub(t.op("erf", y), x), t.mul(t.op("exp", t.mul(y, y)), math.sqrt(math.pi) / 2)))
    return t.where(t.binary("eq", t.op("abs", x), 1), t.mul(x, math.inf), t.where(t.op("isnan", y), guess, y))
