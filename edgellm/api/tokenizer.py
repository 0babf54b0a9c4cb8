"""Makes a tokenizer from the files that a bundle held when it was opened."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from edgellm.base.folders import temporary_folder
from edgellm.bundle import TOKENIZER, Bundle
from edgellm.bundle.layout import write_files
from edgellm.errors import BundleError, EdgeLLMError, first_line


def load_tokenizer(bundle: Bundle) -> Any:
    """A transformers tokenizer, or None if the bundle has none."""
    if not bundle.tokenizer_files:
        return None
    from transformers import AutoTokenizer  # slow to import

    with temporary_folder() as folder:  # transformers reads only from folders
        try:
            write_files(folder, bundle.tokenizer_files)
        except OSError as error:
            raise EdgeLLMError(f"Cannot write {folder}: {error.strerror}. Free some space, or set TMPDIR.") from error
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder / TOKENIZER, trust_remote_code=False)
            _restore_stages(tokenizer, folder / TOKENIZER / "tokenizer.json")
        except Exception as error:
            raise BundleError(
                f"{bundle.path / TOKENIZER} is damaged ({first_line(error)}). Export the bundle again."
            ) from error
    return tokenizer


def _restore_stages(tokenizer: Any, path: Path) -> None:
    """A model's own tokenizer class builds these anew, by the installed release's code. The bundle's must hold."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    if (
        path.exists()
        and isinstance(tokenizer, PreTrainedTokenizerFast)
        and type(tokenizer) is not PreTrainedTokenizerFast
    ):
        saved = Tokenizer.from_file(str(path))
        for stage in ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder"):
            setattr(tokenizer.backend_tokenizer, stage, getattr(saved, stage))
