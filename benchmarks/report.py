"""Turns the benchmarks' results into tables and a chart: `python benchmarks/report.py RESULTS.json... --chart FILE`.

Where two files hold the same benchmark, the later one counts.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

Records = dict[str, dict[str, Any]]
PEERS = {
    "test_no_kernels[{name}]": '`kernels="none"`',
    "test_peer[bare_graph-{shape}]": "Bare CUDA graph",
    "test_peer[transformers_generate-{shape}]": "transformers",
}


def cases(records: Records, test: str) -> Records:
    return {name[len(test) + 1 : -1]: record for name, record in records.items() if name.startswith(f"{test}[")}


def milliseconds(record: dict[str, Any] | None, key: str = "step_seconds") -> str:
    if record is None:
        return "not run"
    return f"{1e3 * record[key]:#.3g}".rstrip(".") if record[key] < 0.1 else f"{1e3 * record[key]:,.0f}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def tables(records: Records) -> Iterator[str]:
    decoders = cases(records, "test_edgellm")
    yield row("Shape", "ms a token", "Of the ceiling", "First token, ms", *PEERS.values())
    yield "|---" * (4 + len(PEERS)) + "|"
    for name, own in decoders.items():
        ours = milliseconds(own), f"{own['share_of_ceiling']:.1%}", milliseconds(own, "first_token_seconds")
        keys = {"name": name, "shape": Path(own["source"]).name}
        yield row(name, *ours, *(milliseconds(records.get(peer.format(**keys))) for peer in PEERS))
    yield "\n| Case | Result |\n|---|---|"
    for size, own in cases(records, "test_attention").items():
        found = f"{1e6 * own['step_seconds']:.0f} µs, {own['share_of_ceiling']:.0%} of the ceiling"
        yield row(f"Decode attention alone, 32,768 tokens, heads of {size}", found)
    for test, title, key in (
        ("test_torch_tensorrt_prefill", "qwen3-0.6b in Torch-TensorRT, first token", "median"),
        ("test_whisper", "whisper-large-v3, 30 s and 100 tokens", "median"),
        ("test_whisper_in_transformers", "The same in transformers", "median"),
        ("test_image_to_first_token", "qwen2.5-vl-7b, from a 720p image to the first token", "median"),
        ("test_image_to_first_token_in_transformers[eager]", "The same in transformers", "median"),
        ("test_image_to_first_token_in_transformers[compiled]", "The same with torch.compile", "median"),
        ("test_tts", "Qwen3-TTS 0.6B, a frame of the talker and the predictor", "step_seconds"),
        ("test_compile_and_load", "qwen3-0.6b, `export`", "compile_seconds"),
        ("test_compile_and_load", "qwen3-0.6b, from a new process to the first token", "median"),
    ):
        yield row(title, milliseconds(records.get(test), key) + " ms" * (test in records))


def chart(records: Records, gpu: str) -> str:
    shares = {name: own["share_of_ceiling"] for name, own in cases(records, "test_edgellm").items()}
    left, full, height = 150, 440, 50 + 28 * len(shares)
    marks = [
        f'<rect y="{36 + 28 * n}" x="{left}" width="{full}" height="20" fill="#e6e6e6"/>'
        f'<rect y="{36 + 28 * n}" x="{left}" width="{share * full:.0f}" height="20" fill="#2f6f9f"/>'
        f'<text y="{51 + 28 * n}" x="{left - 8}" text-anchor="end">{escape(name)}</text>'
        f'<text y="{51 + 28 * n}" x="{left + share * full + 6:.0f}">{share:.0%}</text>\n'
        for n, (name, share) in enumerate(shares.items())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="610" height="{height}" font-family="sans-serif" '
        'font-size="13"><rect width="100%" height="100%" fill="white"/>\n'
        f'<text x="10" y="22" font-weight="bold">Decode, as a share of the read ceiling: {escape(gpu)}</text>\n'
        f"{''.join(marks)}</svg>\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="from pytest's --benchmark-json")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    given = parser.parse_args()
    runs = [json.loads(path.read_bytes()) for path in given.results]
    records = {each["name"]: each["stats"] | each["extra_info"] for run in runs for each in run["benchmarks"]}
    print(*tables(records), sep="\n")
    if given.chart:
        given.chart.write_text(chart(records, runs[-1]["machine_info"]["gpu"]), "utf-8")


if __name__ == "__main__":
    main()
