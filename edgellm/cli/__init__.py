"""The command line, one module for each command. Each imports the compiler only when it runs, so help is quick."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from edgellm.base.lean import explaining_install
from edgellm.cli.bench import bench
from edgellm.cli.check import check
from edgellm.cli.doctor import doctor
from edgellm.cli.export import export
from edgellm.cli.inspect import inspect
from edgellm.cli.run import run
from edgellm.cli.serve import serve
from edgellm.cli.speak import speak
from edgellm.cli.stdout import guarded_stdout
from edgellm.cli.transcribe import transcribe
from edgellm.cli.verify import verify
from edgellm.errors import EdgeLLMError

app = typer.Typer(
    help="Compile stock PyTorch models straight to TensorRT, for Jetson and RTX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (export, run, serve, transcribe, speak, check, verify, inspect, bench, doctor):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with explaining_install(), guarded_stdout():
            app(arguments, prog_name="edgellm")
    except EdgeLLMError as error:
        _refuse(str(error))
    except OSError as error:  # even asking whether a path exists can fail
        if error.filename is None:
            raise
        _refuse(f"Cannot use {error.filename}: {error.strerror}. Check the path.")


def _refuse(message: str) -> NoReturn:
    print(f"edgellm: {message}", file=sys.stderr)
    sys.exit(2)
