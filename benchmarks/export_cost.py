"""The time and host memory that an export takes: `python benchmarks/export_cost.py FOLDER [export's flags]`.

With `--layers N`, FOLDER's config is cut to that depth and given random weights on disk first.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

from edgellm.base.targets import GIB

LOGGED = """
import logging, sys, edgellm.cli
(file := logging.FileHandler(sys.argv[1])).setFormatter(logging.Formatter("%(created)f %(message)s"))
log = logging.getLogger("edgellm.progress")
log.addHandler(file), log.setLevel("DEBUG")
log.propagate = False
edgellm.cli.main(sys.argv[2:])
"""


def write_checkpoint(source: Path, layers: int, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = json.loads((source / "config.json").read_bytes()) | {"num_hidden_layers": layers}
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][:layers]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.02, 0.02)
    model.save_pretrained(folder, max_shard_size="2GB")


def memory_of(pid: int) -> Counter[str]:
    """In bytes, with its children, among which is TensorRT's builder."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = [int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()]
    except OSError:  # it has just ended
        return Counter()
    own = Counter({name: 1024 * int(kib) for name, kib in re.findall(r"(RssAnon|VmRSS):\s+(\d+)", status)})
    return sum(map(memory_of, children), own)


def stages(lines: list[str]) -> str:
    """The seconds of each stage that took one or more. A line has the time and the name of a stage that begins."""
    seconds, begun = Counter[str](), [line.split(maxsplit=1) for line in lines]
    for (start, name), (end, _) in pairwise(begun):
        seconds[re.split(r"[:\d]", name)[0].strip()] += float(end) - float(start)
    return "".join(f"\n  {name}: {spent:.0f} s" for name, spent in seconds.items() if spent >= 1)


def watch(command: list[str]) -> str:
    """Private memory leaves out the checkpoint's mapped pages, which the kernel may drop at will."""
    start, peaks = time.perf_counter(), Counter[str]()
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peaks |= memory_of(process.pid)
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(process.returncode)
    private, resident = peaks["RssAnon"] / GIB, peaks["VmRSS"] / GIB
    return f"{time.perf_counter() - start:.0f} s, {private:.2f} GiB private, {resident:.2f} GiB resident"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "checkpoint" if arguments.layers else arguments.folder
        if arguments.layers:
            write_checkpoint(arguments.folder, arguments.layers, source)
        stored = sum(path.stat().st_size for path in source.glob("*.safetensors"))
        log = Path(scratch) / "log"
        cost = watch([sys.executable, "-c", LOGGED, str(log), "export", str(source), "-o", f"{scratch}/bundle", *flags])
        cost += stages([*log.read_text().splitlines(), f"{time.time()} end"])
    print(f"{stored / 1e9:.1f} GB on disk: {cost}")


if __name__ == "__main__":
    main()
