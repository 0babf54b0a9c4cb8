"""Says what a long call is doing: in a spinner on a terminal, and to the logger `edgellm.progress`."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_shown = threading.local()  # this thread's `progress` block, and its spinner


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """The spinner starts at the first `tell`, and goes at the end. Only the main thread's outermost block has one."""
    if threading.current_thread() is not threading.main_thread() or vars(_shown):
        yield tell
        return
    with ExitStack() as _shown.block:
        _shown.block.callback(vars(_shown).clear)
        yield tell


def tell(step: str) -> None:
    logging.getLogger("edgellm.progress").debug(step)
    if vars(_shown) and sys.stderr and sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        status: Any = vars(_shown).get("status") or _shown.block.enter_context(Console(stderr=True).status(""))
        _shown.status = status
        status.update(Text(step))


def counting(kind: str, items: Sequence[_Item]) -> Iterator[_Item]:
    """For a load, which builds those that it does not find."""
    for n, item in enumerate(items, 1):
        tell(f"Preparing {kind} {n} of {len(items)}")
        yield item
