"""What commands print: reports on stdout, progress on stderr."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from edgellm.base.progress import progress
from edgellm.base.targets import amount

__all__ = ["emit", "progress", "runs", "size", "summary"]

size = amount


def emit(report: Mapping[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    print(json.dumps(report, indent=1) if as_json else "\n".join(lines))


def summary(report: Mapping[str, Any]) -> Iterator[str]:
    """The head of `describe`'s report: the model, its groups and its memory."""
    yield (
        f"{report['architecture']} for {report['target']}: {report['dtype']}, "
        f"{report['context']:,} tokens, batch {report['max_batch']}"
    )
    if report["speculate"]:
        yield f"Speculation: up to {report['speculate']} drafts a round, from {report['draft'] or 'its MTP head'}"
    yield f"{len(report['groups'])} group{'s' * (len(report['groups']) != 1)} of layers:"
    for group in report["groups"]:
        yield f"  {group['name']}: {len(group['layers'])} like {group['layers'][0]}"
        yield from (f"    {line}" for line in group["mixers"])
        yield f"    state: {', '.join(group['state']) or 'none of its own'}"
    parts = ", ".join(f"{part} {size(count)}" for part, count in report["memory"].items() if count and part != "total")
    yield f"Memory: {size(report['memory']['total'])} ({parts})"


def runs(steps: Iterable[str]) -> str:
    counted = ((step, len(list(same))) for step, same in groupby(steps))
    return ", ".join(step if n == 1 else f"{step} x{n}" for step, n in counted)
