"""Translations from ATen ops to IR, by family. torch's own decompositions cover ops that have none."""

from edgellm.frontend.aten import elementwise, hooked, indexing, layers, reductions, shapes, special, windows  # noqa: F401 (they register themselves)
from edgellm.frontend.aten.translator import Translator, find_translation

__all__ = ["Translator", "find_translation"]
