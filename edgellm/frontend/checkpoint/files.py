"""Finds a checkpoint's files, on disk or on the hub."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from edgellm.base.folders import temporary_folder
from edgellm.base.paths import user_path
from edgellm.errors import CheckpointError, UnsupportedError, first_line

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# In the order of preference. A model's may be cut into shards, which an index lists.
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
INDEX = ".index.json"
_POINTER = b"version https://git-lfs"


def is_local(model: str) -> bool:
    return user_path(model).is_dir()


def locate(model: str, patterns: Sequence[str] = SMALL_FILES) -> Path:
    """The folder of a local checkpoint, or of a hub model once the files matching `patterns` are fetched.

    A hub id may end in `@` and a revision.
    """
    path = user_path(model)
    if not model.strip():
        raise CheckpointError("The model's name is empty. Give a hub id or a checkpoint folder.")
    if path.is_dir():
        return path.resolve()
    if path.name.lower().endswith((".gguf", "-gguf")):  # the second is how the hub's are named
        raise _gguf(model)
    if path.exists():
        raise CheckpointError(f"{path} is a file. Give the folder that holds {CONFIG} and the weights.")
    model, _, revision = model.partition("@")
    if model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1:  # no hub id looks so
        raise _no_folder(str(path) if revision else model)
    try:
        nested = None if any("/" in pattern for pattern in patterns) else ["*/*"]
        wanted = {"allow_patterns": list(patterns), "ignore_patterns": nested}
        return Path(snapshot_download(model, revision=revision or None, **wanted))  # type: ignore[call-overload]
    except RevisionNotFoundError as error:
        raise CheckpointError(f"{model} has no revision {revision!r}. Give a branch, a tag or a commit.") from error
    except HFValidationError as error:
        raise _no_folder(model) from error
    except GatedRepoError as error:
        raise CheckpointError(
            f"{model} is gated. Ask for access on its page on the Hugging Face hub, and run `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{model!r} is neither a folder nor a model on the Hugging Face hub. Check the name; "
            "a private model needs `hf auth login`."
        ) from error
    except Exception as error:
        raise CheckpointError(
            f"{model!r} is not a folder, and could not be fetched from the Hugging Face hub ({first_line(error)}). "
            "Check the name and the network, or give a folder that holds it."
        ) from error


def at_revision(model: object, revision: str) -> str:
    """The name that `locate` takes for it."""
    if not isinstance(model, str) or is_local(model) or "@" in model:
        raise CheckpointError("revision is for a model that is named by its hub id alone. Leave it out.")
    return f"{model}@{revision.strip()}"


def origin(model: str, folder: Path | None) -> tuple[str, str]:
    """The name without any revision, and for a hub model the commit that `locate` gave as `folder`."""
    return (model, "") if folder is None or is_local(model) else (model.partition("@")[0], folder.name)


def require_config(model: str, folder: Path) -> None:
    """Says what a folder without one seems to be."""
    if (folder / CONFIG).exists():
        return
    if gguf := next(folder.glob("*.gguf"), None):
        raise _gguf(gguf)
    if (folder / "manifest.json").exists() and (folder / "ir.json").exists():
        raise CheckpointError(f"{model} is a bundle, so it is compiled already. Load it, or give its checkpoint.")
    inside = [
        path
        for depth in ("*", "snapshots/*")
        for name in (CONFIG, ADAPTER_CONFIG)
        for path in folder.glob(f"{depth}/{name}")
    ]
    way_out = f"Did you mean {max(inside).parent}?" if inside else "Give a transformers checkpoint or a LoRA adapter."
    raise CheckpointError(f"{model} has no {CONFIG}. {way_out}")


def fetch_weights(model: str, names: Sequence[str] = WEIGHTS, under: str = "") -> None:
    """Of a hub model that has its weights in several formats, only the first is fetched."""
    for name in () if is_local(model) else names:
        folder = locate(model, [under + name, under + name + INDEX]) / under
        if paths := _files_of(folder, name):
            locate(model, [under + str(path.relative_to(folder)) for path in paths])
            return


def weight_files(folder: Path, names: Sequence[str] = WEIGHTS) -> list[Path]:
    for name in names:
        if paths := _files_of(folder, name):
            return paths
    if gguf := next(folder.glob("*.gguf"), None):
        raise _gguf(gguf)
    if shard := next(folder.glob("*-of-*"), None):
        raise CheckpointError(f"{folder} has {shard.name}, but no *{INDEX} that lists the shards. Download that too.")
    raise CheckpointError(f"{folder} has neither {' nor '.join(names)}. Download the weights, or ask for random ones.")


def has_weights(folder: Path) -> bool:
    """Whether a hub model's snapshot holds every file of its weights."""
    paths = next(filter(None, (_files_of(folder, name) for name in WEIGHTS)), [])
    return bool(paths) and all(path.exists() for path in paths)


def _files_of(folder: Path, name: str) -> list[Path]:
    if (folder / name).exists() or (folder / name).is_symlink():
        return [folder / name]
    if not (index := folder / (name + INDEX)).exists():
        return []
    try:
        shards = [Path(shard) for shard in sorted(set(read_json(index)["weight_map"].values()))]
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} has no proper weight_map. Download it again.") from error
    for shard in (shard for shard in shards if shard.is_absolute() or ".." in shard.parts):
        raise CheckpointError(f"{index} names {shard}, which is outside its folder. Put the shards beside the index.")
    return [folder / shard for shard in shards]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise unreadable(path, error, "Mend it or download it again.") from error


def unreadable(path: Path, error: Exception, way_out: str) -> CheckpointError:
    """Names the two things that a clone or a copy leaves in place of a file."""
    if path.is_symlink() and not path.exists():
        return CheckpointError(
            f"{path} links to {path.readlink()}, which is missing. Copy a hub cache's folder with `cp -rL`."
        )
    if is_pointer(path):
        return CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return CheckpointError(f"Cannot read {path}: {first_line(error)}. {way_out}")


def is_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_POINTER)) == _POINTER
    except OSError:
        return False


@contextmanager
def tidied(folder: Path) -> Iterator[str]:
    """`folder` as links, with the files that people edit written again: transformers takes no byte order mark."""
    with temporary_folder() as view:
        for path in (path for path in folder.iterdir() if not path.name.startswith(".")):  # macOS leaves ._config.json
            link = view / path.name
            try:
                if path.name.endswith(("config.json", "tokens_map.json", "added_tokens.json", INDEX)):
                    link.write_text(json.dumps(read_json(path)))
                elif path.suffix == ".jinja":
                    link.write_bytes(path.read_text("utf-8-sig").encode())
                else:
                    link.symlink_to(path)
            except (OSError, ValueError) as error:
                raise unreadable(path, error, "Mend it or download it again.") from error
        yield str(view)


def _no_folder(model: str) -> CheckpointError:
    return CheckpointError(f"There is no folder {model!r}, and it is not a hub id. Check the path.")


def _gguf(path: object) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is GGUF, which is not read. Give the checkpoint that it was made from; quantize can round that."
    )
