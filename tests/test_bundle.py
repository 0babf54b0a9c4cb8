"""A bundle is whole or absent, and a damaged one says so."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import edgellm
from edgellm import EdgeLLMError
from edgellm.artifacts import Artifacts
from edgellm.destination import find_destination
from edgellm.options import Options
from edgellm.pipeline import export
from edgellm.plan import Plan
from edgellm.targets import TARGETS


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


def test_it_holds_engines_kernels_and_standard_safetensors(bundle):
    assert {".engine", ".cubin"} <= {path.suffix for path in contents(bundle)}
    assert load_file(bundle / "weights.safetensors")["model.layers.0.mlp.down_proj.weight"].shape == (64, 96)


def test_a_jetson_bundle_made_elsewhere_has_kernels_and_says_that_engines_are_to_come(checkpoint):
    model = edgellm.compile(checkpoint, "orin", max_context=16)
    assert {path.parent.name for path in contents(model.bundle.path) if "sm87" in path.name} == {"cubins"}
    assert "first load on the device builds its engines" in model.manifest.engine_note


def test_saving_over_itself_keeps_it(copy):
    model, before = edgellm.load(copy, "cpu"), contents(copy)
    logits = model.logits([1, 2])
    model.save(copy)
    assert contents(copy) == before
    assert np.array_equal(model.logits([1, 2]), logits)


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_export_keeps_the_old_bundle(checkpoint, copy, monkeypatch, no_builds, fault):
    def fail(*_):
        raise fault

    before = contents(copy)
    monkeypatch.setattr("edgellm.bundle.write_description", fail)
    with pytest.raises((EdgeLLMError, KeyboardInterrupt)):
        export(checkpoint, find_destination("sm110"), Options(), copy)
    assert contents(copy) == before
    assert list(copy.parent.iterdir()) == [copy]


def test_a_folder_of_other_files_is_never_replaced(bundle, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(EdgeLLMError, match="is not a bundle"):
        edgellm.load(bundle, "cpu").save(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_a_users_own_files_in_a_bundle_outlive_a_new_export(bundle, copy):
    (copy / "notes.txt").write_text("mine")
    edgellm.load(bundle, "cpu").save(copy)
    assert (copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["manifest.json", "ir.json", "weights.safetensors"])
def test_a_file_that_was_cut_off_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(EdgeLLMError, match=f"{name} is damaged"):
        edgellm.load(copy, "cpu")


def test_a_newer_format_asks_for_an_upgrade(copy):
    (copy / "manifest.json").write_text(json.dumps({"edgellm_format": 99}))
    with pytest.raises(EdgeLLMError, match=r"format 99.*Upgrade"):
        edgellm.load(copy, "cpu")


def test_a_damaged_engine_is_built_again(tmp_path):
    artifacts = Artifacts([tmp_path])
    artifacts.get("key", "engine", lambda: b"first")
    assert artifacts.get("key", "engine", lambda: b"second") == b"first"
    next(tmp_path.glob("engines/*")).write_bytes(b"fir")
    assert artifacts.get("key", "engine", lambda: b"third") == b"third"


def test_planning_a_bundle_for_a_board_needs_no_torch(bundle):
    script = "import sys; sys.modules['torch'] = None; import edgellm.model, edgellm.cli; edgellm.cli.main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", bundle], capture_output=True, text=True)
    assert "1 group of layers" in done.stdout, done.stderr


def test_a_bundle_of_format_1_still_opens():
    """The fixture is a tiny Qwen3.5 with seeded random weights. It is never made again."""
    model = edgellm.load(Path(__file__).parent / "bundles" / "format-1", "cpu")
    assert model.generate([1, 2, 3], 8).tokens == [209, 130, 16, 49, 206, 122, 49, 136]
    assert Plan(model.module, TARGETS["sm87"], "auto", 32).launches
