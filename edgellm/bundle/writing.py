"""Writes a new bundle's files, into a folder that `replacing` gave."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from edgellm.bundle import weights_file
from edgellm.bundle.layout import CANARY, IR, MANIFEST, TOKENIZER, WEIGHTS, files_under
from edgellm.bundle.manifest import Manifest, digest
from edgellm.ir import Module, Value
from edgellm.ir.serialize import to_json


def write_weights(folder: Path, weights: Sequence[Value], blocks: weights_file.Blocks) -> None:
    weights_file.write(folder / WEIGHTS, weights, blocks)


def write_description(folder: Path, manifest: Manifest, module: Module) -> None:
    """The IR and the manifest. It comes last, since it takes the digests of the other files."""
    (folder / IR).write_text(json.dumps(to_json(module), separators=(",", ":")))
    names = [IR, *files_under(folder, TOKENIZER), *[CANARY] * (folder / CANARY).exists()]
    digests = {name: digest((folder / name).read_bytes()) for name in names}
    digests[WEIGHTS] = digest(weights_file.WeightsFile(folder / WEIGHTS).header)
    (folder / MANIFEST).write_bytes(manifest.serialize(digests))
