"""Text from an argument, a file or standard input."""

from __future__ import annotations

from pathlib import Path

from edgellm.base.text_files import read_text
from edgellm.errors import EdgeLLMError


def given_text(argument: str | None, file: Path | None = None) -> str | None:
    """A dash stands for standard input."""
    if file is None and argument != "-":
        return argument
    if file is not None and argument is not None:
        raise EdgeLLMError("There is both a prompt and --prompt-file. Give one of them.")
    return read_text(None if str(file) == "-" else file)
