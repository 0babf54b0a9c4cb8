"""The manifest: what a model is, how it was compiled, and the digests of its files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, get_args, get_origin, get_type_hints

from edgellm.bundle.layout import IR, MANIFEST, WEIGHTS

FORMAT = 4
FORMAT_KEY = "edgellm_format"
_EDITABLE = ("generation", "source", "revision")


@dataclass
class Manifest:
    source: str  # hub id or folder; empty for a model that was never saved
    architecture: str
    target: str
    dtype: str  # empty for a plain module that kept its own types
    context: int = 0
    max_batch: int = 0
    kernels: str = "none"
    generation: dict[str, Any] = field(default_factory=dict)
    link: str = "split"
    signature: dict[str, Any] = field(default_factory=dict)  # of a plain module; empty for a language model
    engines: str = "trial"  # "built" if the bundle holds them
    random_weights: list[str] = field(default_factory=list)  # made at load, and not stored
    unused_tensors: list[str] = field(default_factory=list)
    passes: list[dict[str, Any]] = field(default_factory=list)
    speculate: int = 0
    quantize: str = ""  # the format that a float checkpoint was rounded to
    packed: dict[str, str] = field(default_factory=dict)  # the format of each low-bit matrix
    rounded_inputs: list[str] = field(default_factory=list)  # those whose prefill may round its input too
    task: dict[str, Any] = field(default_factory=dict)  # its "kind" and settings, where that is not plain generation
    prefix_cache: bool = True  # whether prefixes are reused, and snapshots allocated
    frozen: bool = False  # whether a plain module's weights are constants of its engine
    digests: dict[str, str] = field(default_factory=dict)  # by file name; of the weights, only the header
    draft: str = ""  # "ngram", or where the drafter came from. Empty for an MTP head, and with no speculation
    rounded: dict[str, int] = field(default_factory=dict)  # the group size of each matrix that was rounded from floats
    tables: list[str] = field(default_factory=list)  # those that are looked up in low bits, as embeddings
    calibration: str = ""  # "self", or "text" for the user's
    calibrated: dict[str, list[Any]] = field(default_factory=dict)  # each one's tensor of codes, and first row there
    revision: str = ""  # the commit of a `source` that is a hub id
    lora_rank: int = 0  # the most that an adapter may have

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Manifest).items():
            if not _is_of(getattr(self, name), hint):
                raise TypeError(f"{name} is not of type {hint if get_origin(hint) else hint.__name__}")
        for report in self.passes:
            if not report.keys() >= {"name", "matched"}:
                raise TypeError("each of passes needs a name and what it matched")

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Manifest:
        """From the JSON of any format up to `FORMAT`. Damage is a ValueError, a LookupError or a TypeError."""
        version, manifest = data[FORMAT_KEY], cls(**{key: data[key] for key in data.keys() - {FORMAT_KEY}})
        if version not in range(1, FORMAT + 1) or (version == 1 and manifest.digests):
            raise ValueError(f"it is not of format {version}")
        if version >= 3 and not manifest.digests:
            raise ValueError("it has no digests")
        if version >= 3:
            manifest.check(MANIFEST, _fixed_part(data))
        elif manifest.digests:
            old = manifest.digests
            manifest.digests = {MANIFEST: old["layout"], IR: old["ir"], WEIGHTS: old["weights"]}
            covered = ("context", "max_batch", "speculate", "random_weights", "signature", "task")
            manifest.check(MANIFEST, _canonical([getattr(manifest, name) for name in covered]))
        return manifest

    def serialize(self, digests: Mapping[str, str]) -> bytes:
        """In the current format. `digests` are those of the other files."""
        data = {FORMAT_KEY: FORMAT, **asdict(self), "digests": dict(digests)}
        data["digests"] = {MANIFEST: digest(_fixed_part(data)), **digests}
        return json.dumps(data, indent=1).encode()

    def check(self, name: str, data: bytes) -> None:
        if self.digests and self.digests[name] != digest(data):  # format 1 has none
            raise ValueError("it does not match its digest in the manifest")

    @property
    def engine_note(self) -> str:
        if self.engines == "built":
            return f"The engines and kernels for {self.target} are built."
        return (
            f"The kernels for {self.target} are compiled, and every network passed a trial build with TensorRT-RTX. "
            "The first load on the device builds its engines and caches them."
        )


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _fixed_part(data: Mapping[str, Any]) -> bytes:
    """What the manifest's own digest covers: all but that digest and the fields that its owner may edit."""
    others = {name: value for name, value in data.get("digests", {}).items() if name != MANIFEST}
    return _canonical({key: value for key, value in data.items() if key not in _EDITABLE} | {"digests": others})


def _canonical(data: Any) -> bytes:
    return json.dumps(json.loads(json.dumps(data)), sort_keys=True).encode()  # reading makes every key a string


def _is_of(value: Any, hint: Any) -> bool:
    if hint is Any:
        return True
    if not isinstance(value, get_origin(hint) or hint):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not get_args(hint) or all(_is_of(item, get_args(hint)[-1]) for item in items)
