"""Reads a user's text."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from pathlib import Path

from edgellm.base.paths import user_path
from edgellm.errors import EdgeLLMError

MAX_BYTES = 2**26  # some 16 million tokens, and little enough to read in a moment
NUL_BYTES = "it has NUL bytes, as UTF-16 and binary files do"


def read_text(file: Path | None) -> str:
    """None stands for standard input. As in a shell's `$(cat FILE)`, the line ends at the very end are dropped."""
    name = file or "standard input"
    try:
        with user_path(file).open("rb") if file else nullcontext(sys.stdin.buffer) as stream:
            data = stream.read(MAX_BYTES + 1)
        if b"\0" in data:
            raise EdgeLLMError(f"The text in {name} is not UTF-8: {NUL_BYTES}. Save it as UTF-8.")
        if len(data) > MAX_BYTES:
            raise EdgeLLMError(f"There is over {MAX_BYTES >> 20} MiB in {name}, which no context holds. Shorten it.")
        text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    except OSError as error:
        raise EdgeLLMError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise EdgeLLMError(f"The text in {name} is not UTF-8, at byte {error.start:,}. Save it as UTF-8.") from error
    if not text.strip():
        raise EdgeLLMError(f"There is no text in {name}. Give some.")
    return text
