"""`edgellm doctor`."""

from __future__ import annotations

import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from edgellm.base.outputs import replace_file
from edgellm.cli import flags
from edgellm.cli.output import emit

REPORT = Path("edgellm-report.json")


def doctor(
    as_json: flags.Json = False,
    self_test: Annotated[
        bool,
        Option("--self-test", help="Check every kernel and link mode on this GPU. Exits with 1 if one fails."),
    ] = False,
    report: Annotated[
        bool, Option("--report", help=f"Write all that, and a short benchmark, to {REPORT} for a bug report.")
    ] = False,
) -> None:
    """Show the GPU, driver, TensorRT and NVRTC, and what to install."""
    from edgellm.base.driver import find_gpu
    from edgellm.tools.environment import examine

    found = examine()
    lines = [f"{name:15}{'ok' if each['ok'] else 'missing':9}{each['detail']}" for name, each in found.items()]
    if report:
        _save(found)
        lines.append(f"The report is in {REPORT}.")
    if self_test or (report and find_gpu()):
        _self_test(found, lines, as_json, report)
    else:
        emit(found, as_json, lines)


def _self_test(found: dict[str, Any], lines: list[str], as_json: bool, report: bool) -> None:
    """Each result is printed and saved as it comes, so that a crash or a hang still leaves a report."""
    from edgellm.base.driver import require_gpu
    from edgellm.tools import selftest
    from edgellm.tools.selftest.speed import TIMINGS

    def show(*lines: str) -> None:
        print(*lines, sep="\n", file=sys.stderr if as_json else sys.stdout, flush=True)

    gpu = require_gpu("The self-test checks the kernels on one, so run it on the board or the card itself.")
    show(*lines, "")
    counts = Counter[str]()
    for part, checks in {"self_test": selftest.CHECKS, **({"benchmark": TIMINGS} if report else {})}.items():
        found[part] = {"passed": None, "checks": []}
        for result in selftest.run(gpu, checks):
            counts[result.status] += 1
            found[part]["checks"].append(asdict(result))
            show(f"{result.name:40}{result.status:13}{result.seconds:5.1f} s  {result.detail}")
            if report:
                _save(found)
        found[part]["passed"] = all(each["status"] != "failed" for each in found[part]["checks"])
    if report:
        _save(found)
    show("", f"Self-test: {', '.join(f'{count} {status}' for status, count in counts.items())}.")
    if as_json:
        emit(found, True, ())
    if counts["failed"]:
        raise Exit(1)


def _save(found: dict[str, Any]) -> None:
    """An error's message may hold a path, and so the user's name."""
    home = json.dumps(f"{Path.home()}/")[1:-1]
    replace_file(REPORT, (json.dumps(found, indent=1).replace(home, "~/") + "\n").encode())
