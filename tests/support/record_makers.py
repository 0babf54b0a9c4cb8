"""Runs the makers' packages on our seeded tiny models, and saves what test_makers.py needs in recorded_makers/.

    python tests/support/record_makers.py PACKAGES OLDER [--check]

PACKAGES and OLDER are the two folders that makers.txt installs. With --check nothing is saved: each result that differs
from the recording is listed, and the exit status is 1 if there is any.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import formats
import maker_cases as cases
import makers
import numpy as np

OLDER_FORMAT = "ct-w4a16-actorder"  # compressed-tensors 0.19 dropped groups in activation order


def run_makers(work, packages, older):
    """Fills `work` with ours/CASE, and the makers add decoded/CASE, theirs/CASE and simulated/KIND."""
    models, runs = {kind: cases.model(kind) for kind in cases.KINDS}, {}
    for name, kind in cases.CASES:
        cases.write_ours(name, kind, models[kind], work / "ours" / f"{name}-{kind}")
        folders = (older, packages) if name == OLDER_FORMAT else (packages,)
        runs.setdefault((cases.decoder(name, kind), folders), []).append(f"{name}:{kind}")
    for (package, folders), chosen in runs.items():
        path = os.pathsep.join(map(str, folders))
        command = [sys.executable, makers.__file__, package, work, *chosen]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def results_of(work, name, kind):
    ours, decoded, theirs = (work / part / f"{name}-{kind}" for part in ("ours", "decoded", "theirs"))
    results = {"given": cases.checkpoint_digest(ours), "decoded": cases.weights_digest(makers.load(decoded))}
    if cases.writes(name, kind):
        results |= {"settings": settings_beside(ours, theirs), "layout": cases.layout(theirs)}
    if name in cases.STATIC_INPUTS and kind == "qwen3":
        results["input_scales"] = cases.input_scales(theirs)
    return results


def settings_beside(ours, theirs):
    """Their files of settings. Of config.json, which is mostly transformers' work, only what the maker changes."""
    ours, theirs = cases.settings(ours), cases.settings(theirs)
    plain, config = ours["config.json"] | {"quantization_config": None}, theirs["config.json"]
    theirs["config.json"] = {key: config.get(key) for key in plain | config if plain.get(key) != config.get(key)}
    theirs.pop("generation_config.json", None)
    return theirs


def simulation_of(work, kind):
    """ModelOpt's checkpoint, less the tensors that it left as they were, and the logits of two readings of it."""
    folder, original = work / "simulated" / kind, cases.model(kind, cases.SIMULATED[kind]).state_dict()
    changed = {k: t for k, t in cases.tensors(folder).items() if k not in original or not t.equal(original[k])}
    settings = json.dumps(cases.settings(folder)["hf_quant_config.json"])
    return {key: tensor.numpy() for key, tensor in changed.items()} | dict(
        np.load(folder / "logits.npz"), settings=np.frombuffer(settings.encode(), np.uint8)
    )


def save(work, folder):
    folder.mkdir()
    for name in formats.FORMATS:
        results = {kind: results_of(work, name, kind) for kind in cases.KINDS}
        text = json.dumps(results, indent=1, sort_keys=True) + "\n"
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    for kind in cases.SIMULATED:
        np.savez_compressed(folder / f"modelopt-awq-{kind}.npz", **simulation_of(work, kind))


def alike(key, old, new):
    """What comes from a forward pass may differ in its last bits. All else is exact."""
    if old is None or new is None:
        return False
    if key == "input_scales":
        return old.keys() == new.keys() and all(abs(new[k] - old[k]) <= 1e-5 * old[k] for k in old)
    if isinstance(old, np.ndarray):
        slack = 1e-5 * np.abs(old).max() if old.dtype.kind == "f" else 0
        return old.shape == new.shape and np.allclose(old, new, rtol=0, atol=slack)
    return old == new


def differences(recorded, live):
    for old, new in zip(cases.read_recording(recorded), cases.read_recording(live), strict=True):
        for case in new:
            for key in old[case] | new[case]:
                if not alike(key, old[case].get(key), new[case].get(key)):
                    yield f"{case}: {key}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", type=Path)
    parser.add_argument("older", type=Path)
    parser.add_argument("--check", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        run_makers(work, given.packages, given.older)
        save(work, work / "live")
        if not given.check:
            shutil.copytree(work / "live", cases.RECORDING, dirs_exist_ok=True)
        elif found := list(differences(cases.RECORDING, work / "live")):
            sys.exit("\n".join(["The packages differ from the recording in:", *found]))
        else:
            print("The packages agree with the recording.")


if __name__ == "__main__":
    main()
