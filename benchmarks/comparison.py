"""Turns the lines of `conversations.py measure --llama-cpp FOLDER` into a table and a chart.

python benchmarks/comparison.py RESULTS.jsonl --chart docs/llama-cpp.svg
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from report import row

CASES = {
    "decode": "Decode",
    "prefill_32": "Prefill of 32",
    "prefill_512": "Prefill of 512",
    "prefill_2048": "Prefill of 2,048",
    "rows_8": "Step of 8 rows",
    "rows_32": "Step of 32 rows",
}
LEFT, PANEL, LINE = 150, 125, 22  # pixels


def table(results: list[dict[str, Any]]) -> Iterator[str]:
    yield row("edgellm / llama.cpp, ms", *CASES.values())
    yield "|---" * (1 + len(CASES)) + "|"
    for each in results:
        pairs = ([times[case] for times in (each, each.get("llama_cpp", {})) if case in times] for case in CASES)
        yield row(each["model"], *(" / ".join(f"{time:#.3g}".rstrip(".") for time in pair) for pair in pairs))


def chart(results: list[dict[str, Any]]) -> str:
    """A panel for each case, with a bar for each model. The grey part of a bar is llama.cpp's speed."""
    ratios = {
        (panel, line): each["llama_cpp"][case] / each[case]
        for line, each in enumerate(results)
        for panel, case in enumerate(CASES)
        if case in each["llama_cpp"]
    }
    unit, title = (PANEL - 38) / max(ratios.values()), f"Times the speed of llama.cpp (grey): {results[0]['gpu']}"
    marks = [f'<text x="10" y="20" font-weight="bold">{escape(title)}</text>']
    marks += [f'<text x="{LEFT + PANEL * n}" y="44">{name}</text>' for n, name in enumerate(CASES.values())]
    marks += [f'<text x="10" y="{66 + LINE * n}">{escape(each["model"])}</text>' for n, each in enumerate(results)]
    for (panel, line), ratio in ratios.items():
        x, y = LEFT + PANEL * panel, 54 + LINE * line
        marks.append(
            f'<path d="M{x} {y}h{ratio * unit:.0f}v12H{x}" fill="#2f6f9f"/><path d="M{x} {y + 12}h{unit:.0f}v4H{x}" '
            f'fill="#aaa"/><text x="{x + max(ratio, 1) * unit + 4:.0f}" y="{y + 12}">{ratio:.1f}</text>'
        )
    size = f'width="{LEFT + PANEL * len(CASES)}" height="{62 + LINE * len(results)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *marks, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    given = parser.parse_args()
    results = list(map(json.loads, given.results.read_bytes().splitlines()))
    print(*table([each for each in results if "prefill_32" in each]), sep="\n")
    if given.chart:
        given.chart.write_text(chart([each for each in results if "llama_cpp" in each]), "utf-8")


if __name__ == "__main__":
    main()
