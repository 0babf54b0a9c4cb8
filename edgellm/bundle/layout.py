"""The names of the files in a bundle and in a standalone export."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

MANIFEST, IR, WEIGHTS, TOKENIZER = "manifest.json", "ir.json", "weights.safetensors", "tokenizer"
CANARY = "canary.safetensors"
ENGINE, DESCRIPTION = "model.engine", "model.json"  # of a standalone export
ARTIFACT_FOLDERS = ("engines", "cubins")

_TOKENIZER_FILES = (  # of every tokenizer class in transformers
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("chat_template.jinja", "chat_template.json", "vocab.json", "vocab.txt", "merges.txt", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("spm_char.model", "source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("entity_vocab.json", "word_shape.json", "word_pronunciation.json", "emoji.json", "byte_maps.json"),
    *("bpe.codes", "dict.txt", "prophetnet.tokenizer"),
)


def is_tokenizer_file(name: str) -> bool:
    """Whether transformers would read the file that a bundle has under this name."""
    folder, _, file = name.rpartition("/")
    if folder == f"{TOKENIZER}/additional_chat_templates":
        return file.endswith(".jinja")
    return folder == TOKENIZER and file in _TOKENIZER_FILES


def files_under(folder: Path, part: str) -> list[str]:
    """The regular files in `folder / part`, and links to such, by their names from `folder`."""
    return sorted(file.relative_to(folder).as_posix() for file in (folder / part).rglob("*") if file.is_file())


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Into a folder that nobody reads yet."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
