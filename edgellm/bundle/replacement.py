"""Puts a new bundle or standalone export in the place of an earlier one in one step, and keeps the user's files."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgellm.base.artifacts import is_artifact
from edgellm.base.folders import exclusive, flush, scratch, swap
from edgellm.base.outputs import way_out
from edgellm.base.paths import user_path
from edgellm.bundle.layout import (
    ARTIFACT_FOLDERS,
    CANARY,
    DESCRIPTION,
    ENGINE,
    IR,
    MANIFEST,
    TOKENIZER,
    WEIGHTS,
    is_tokenizer_file,
)
from edgellm.bundle.manifest import FORMAT_KEY
from edgellm.errors import BundleError, EdgeLLMError

# The file that marks a bundle or a standalone export, its key that says so, and the files that go with it.
_MARKS = ((MANIFEST, FORMAT_KEY, (IR, WEIGHTS, CANARY)), (DESCRIPTION, "edgellm_engine", (ENGINE,)))
_FOLDERS = (TOKENIZER, f"{TOKENIZER}/additional_chat_templates", *ARTIFACT_FOLDERS)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty folder that becomes `path` if the block ends well. Otherwise `path` stays as it was."""
    path = Path(os.path.realpath(user_path(path)))
    try:
        _check(path)
        with scratch(path.parent, f".{path.name}.new-", path) as staging:
            staging.mkdir()
            yield staging
            with exclusive(path):
                _check(path)
                if path.exists():
                    flush(staging)
                    _carry_over(path, staging, _own_files(path))
                swap(staging, path)
    except EdgeLLMError:
        raise
    except Exception as error:
        if not isinstance(error, OSError) and "(os error " not in str(error):  # as the tokenizers library words one
            raise
        raise BundleError(f"Cannot write {path}: {error}. {way_out(error, 'folder')}") from error


def _check(path: Path) -> None:
    # The mark is looked for last, since another save may fill an empty folder at any moment.
    if path.exists() and not (path.is_dir() and (not any(path.iterdir()) or _own_files(path))):
        raise BundleError(f"{path} exists and is not a bundle, so it will not be replaced. Choose another folder.")
    if path.is_mount():
        raise BundleError(f"{path} is a mount point, which cannot be replaced. Choose a folder inside it.")


def _own_files(path: Path) -> set[str]:
    """The files that an export is known to have written here. Empty if this is neither kind of export."""
    names: set[str] = set()
    for mark, key, parts in _MARKS:
        text = (path / mark).read_bytes() if (path / mark).is_file() else b""
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):  # one that was cut off is still ours to replace
            data = {key: None} if re.match(rb'{\s*"%s":' % key.encode(), text) else None
        if isinstance(data, dict) and key in data:
            listed = data["digests"] if isinstance(data.get("digests"), dict) else {}
            names |= {mark, *parts, *(name for name in listed if name.startswith(f"{TOKENIZER}/"))}
    return names


def _carry_over(old: Path, new: Path, own: set[str], under: str = "") -> None:
    """Gives `new` the user's files in `old`, at any depth."""
    for entry in (old / under).iterdir():
        name = entry.relative_to(old).as_posix()
        if name in _FOLDERS and entry.is_dir():
            if not entry.is_symlink():  # what a link leads to stays where it is
                _carry_over(old, new, own, name)
        elif not (name in own or is_tokenizer_file(name) or (under in ARTIFACT_FOLDERS and is_artifact(name))):
            if os.path.lexists(new / name):
                raise BundleError(f"{entry} is not edgellm's, and the export would overwrite it. Move it away.")
            (new / under).mkdir(parents=True, exist_ok=True)
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, new / name, symlinks=True, copy_function=_link)
            else:
                _link(entry, new / name)
    if not under:
        shutil.copymode(old, new)


def _link(source: str | Path, to: str | Path) -> None:
    """A hard link takes no room, and a program that has the file open goes on writing to it."""
    try:
        os.link(source, to, follow_symlinks=False)
    except OSError:  # not every file system has them
        shutil.copy2(source, to, follow_symlinks=False)
        flush(Path(to))
