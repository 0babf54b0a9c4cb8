"""The bundle: a folder with a manifest, the IR, the weights, and the tokenizer. docs/bundle.md gives the format."""

from edgellm.bundle.layout import CANARY, DESCRIPTION, ENGINE, MANIFEST, TOKENIZER, WEIGHTS
from edgellm.bundle.manifest import FORMAT, Manifest
from edgellm.bundle.reading import Bundle
from edgellm.bundle.replacement import replacing
from edgellm.bundle.writing import write_description, write_weights

__all__ = [
    "CANARY",
    "DESCRIPTION",
    "ENGINE",
    "FORMAT",
    "MANIFEST",
    "TOKENIZER",
    "WEIGHTS",
    "Bundle",
    "Manifest",
    "replacing",
    "write_description",
    "write_weights",
]
