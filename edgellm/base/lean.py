"""Explains what an install lacks. A lean one has no torch, and a board's may see packages that suit another NumPy."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from edgellm.errors import EdgeLLMError, first_line

OPTIONAL = ("scipy", "sklearn", "pandas")  # transformers and torch import these if they are there
TORCH_ON_A_JETSON = " On a Jetson, PyPI's may bring the wrong CUDA: see docs/jetson.md."


@contextmanager
def explaining_install() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise EdgeLLMError(
                "torch is not installed. A bundle runs on the GPU without it, but compiling, verify and the CPU "
                "reference need it. Export on another machine and copy the bundle here, or run `pip install torch`."
                + TORCH_ON_A_JETSON
            ) from error
        if broken := _broken_import(error):
            from importlib.metadata import version  # at the top, it would slow every `import edgellm`

            raise EdgeLLMError(
                f"{broken} It may be the system's, built for an older NumPy than {version('numpy')}. Run "
                '`pip install "numpy<2"`, or upgrade that package in this environment.'
            ) from error
        raise


def _broken_import(error: BaseException | None) -> str:
    """Says which optional package failed as it was imported, in the error or behind it. Empty if none did."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in OPTIONAL and frame.f_code.co_name == "<module>":
                return f"{package} cannot be imported from {frame.f_code.co_filename} ({first_line(error)})."
        error = error.__cause__
    return ""
