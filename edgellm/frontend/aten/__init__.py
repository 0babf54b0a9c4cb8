"""Translations from ATen ops to IR, by family. torch's own decompositions cover ops that have none."""

from edgellm.frontend.aten import (  # noqa: F401 (they register themselves)
    division,
    elementwise,
    hooked,
    indexing,
    layers,
    reductions,
    sampling,
    shapes,
    special,
    transformer,
    windows,
)
from edgellm.frontend.aten.translator import Translator, find_translation

__all__ = ["Translator", "find_translation"]
