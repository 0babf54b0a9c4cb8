"""A bundle is whole or absent, and a damaged one says so."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
from damage import contents, disk_with, flip_a_bit, lines
from kinds import bundle_of
from safetensors.numpy import load_file, save_file

import edgellm
from edgellm import EdgeLLMError
from edgellm.api.pipeline import export
from edgellm.base.artifacts import Artifacts, private_folder
from edgellm.base.options import Options
from edgellm.base.targets import TARGETS
from edgellm.bundle import FORMAT, Bundle
from edgellm.lowering.destination import find_destination
from edgellm.passes.plan import Plan

FIXTURES = Path(__file__).parent / "released"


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


@pytest.mark.parametrize("room", [2_000, 100_000], ids=["in the tokenizer", "in the weights"])
def test_a_disk_that_fills_keeps_the_old_bundle(checkpoint, copy, no_builds, room):
    before = contents(copy)
    with disk_with(room), pytest.raises(EdgeLLMError, match=r"Cannot write .*File too large.*Free some space"):
        export(checkpoint, find_destination("sm110"), Options(), copy)
    assert contents(copy) == before
    assert list(copy.parent.iterdir()) == [copy]


def test_a_kill_or_an_interrupt_at_any_moment_leaves_a_whole_bundle_and_no_litter(tmp_path):
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support/killer.py", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_unsaved_bundle_of_a_killed_process_is_swept_and_that_of_a_live_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    script = (
        "import os, edgellm.base.artifacts as a\nwith a.private_folder() as path: path.mkdir(); os.kill(os.getpid(), 9)"
    )
    with private_folder() as live:
        live.mkdir()
        assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
        assert len(os.listdir(tmp_path / "unsaved")) == 2
        with private_folder() as new:
            assert set((tmp_path / "unsaved").iterdir()) == {live.parent, new.parent}
    assert os.listdir(tmp_path / "unsaved") == []


@pytest.mark.parametrize("text", ["{}", '{"about": "edgellm_format"}', '["edgellm_format"]', 'See "edgellm_format": 2'])
def test_a_folder_of_other_files_is_never_replaced(bundle, tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(EdgeLLMError, match="is not a bundle"):
            edgellm.load(bundle, "cpu").save(path)
    assert contents(tmp_path) == {Path("manifest.json"): text.encode()}


def test_a_mount_point_is_refused_before_any_work(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", lambda path: path == tmp_path)
    with pytest.raises(EdgeLLMError, match=r"mount point.*a folder inside it"):
        export(checkpoint, find_destination("sm110"), Options(), tmp_path, progress=pytest.fail)


def test_a_users_own_files_in_a_bundle_outlive_a_new_export(bundle, copy):
    for name in ("notes.txt", "model.json"):
        (copy / name).write_text("mine")
    before = contents(copy)
    (copy / "manifest.json").write_bytes(before[Path("manifest.json")][:40])  # a damaged one is replaced too
    edgellm.load(bundle, "cpu").save(copy)
    assert contents(copy) == before


@pytest.mark.parametrize("name", ["manifest.json", "ir.json", "weights.safetensors"])
def test_a_file_that_was_cut_off_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(EdgeLLMError, match=f"{name} is damaged"):
        edgellm.load(copy, "cpu")


def test_one_wrong_bit_in_any_weight_is_refused_by_name(tmp_path):
    stored = Bundle(shutil.copytree(FIXTURES / "format-2", tmp_path / "bundle"))
    file, weights = stored.path / "weights.safetensors", stored.module().inputs("weight")
    start = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    header = json.loads(file.read_bytes()[8:start])
    for name in weights:
        flip_a_bit(file, at := start + header[name]["data_offsets"][1] - 1)
        with pytest.raises(EdgeLLMError, match=rf"weights.safetensors is damaged.*{re.escape(name)} does not match"):
            stored.weights(weights.values())
        flip_a_bit(file, at)
    flip_a_bit(file, -1)
    with pytest.raises(EdgeLLMError, match="checksum"):
        edgellm.load(stored.path, "cpu")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("ir.json", '"eps":1e-06', '"eps":1e-07'),
        ("manifest.json", '"context": 96', '"context": 97'),
        ("manifest.json", '"kernels": "auto"', '"kernels": ["auto"]'),
        ("manifest.json", f'"edgellm_format": {FORMAT}', f'"edgellm_format": "{FORMAT}"'),
    ],
)
def test_a_description_that_parses_but_has_changed_is_refused(copy, name, old, new):
    (copy / name).write_text((copy / name).read_text().replace(old, new))
    with pytest.raises(EdgeLLMError, match=f"{name} is damaged"):
        edgellm.load(copy, "cpu")


def with_defaults(folder, **generation):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"generation": generation}))
    return edgellm.load(folder, "cpu")


def test_the_defaults_in_a_manifest_may_be_edited(copy):
    greedy = edgellm.load(copy, "cpu").generate([1, 2], 3, temperature=0).tokens
    assert with_defaults(copy).generate([1, 2], 3).tokens == greedy
    assert with_defaults(copy, stop_tokens=greedy[0]).generate([1, 2], 3).tokens == greedy[:1]
    with pytest.raises(EdgeLLMError, match=r"Unknown setting 'do_sample'.*Mend .*manifest\.json"):
        with_defaults(copy, do_sample=True).generate([1, 2], 3)
    with pytest.raises(EdgeLLMError, match="takes token ids, not '</s>'"):
        with_defaults(copy, stop_tokens=["</s>"]).generate([1, 2], 3)


@pytest.mark.xdist_group("tiny-speech")
def test_so_may_those_of_a_model_that_speaks(tmp_path):
    folder = shutil.copytree(bundle_of("speech"), tmp_path / "bundle")
    greedy = edgellm.load(folder, "cpu").speak("Hi.", temperature=0, repetition_penalty=1, max_frames=2).codes
    assert np.array_equal(with_defaults(folder, max_frames=2).speak("Hi.").codes, greedy)
    with pytest.raises(EdgeLLMError, match=r"Unknown setting 'speed'.*Mend .*manifest\.json"):
        with_defaults(folder, speed=2).speak("Hi.")


def test_an_engine_of_a_read_only_bundle_can_be_replaced(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("edgellm.api.standalone.build_apart", lambda *_: b"engine")
    for path in copy.rglob("*"):
        path.chmod(0o555 if path.is_dir() else 0o444)
    edgellm.export_engine(copy, tmp_path / "out", "sm120")
    assert contents(tmp_path / "out/tokenizer") == contents(copy / "tokenizer")
    assert all(path.stat().st_mode & 0o200 for path in (tmp_path / "out").rglob("*"))


def test_options_that_come_too_late_for_an_engine_are_reported(bundle, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("edgellm.api.standalone.build_apart", lambda *_: b"engine")
    with pytest.raises(EdgeLLMError, match="compiled already"):
        edgellm.export_engine(bundle, tmp_path, "sm120", max_context=8)
    assert edgellm.export_engine(edgellm.load(bundle, "cpu"), tmp_path, "sm120", max_context=8)["context"] == 96
    assert ["compiled already" in line for line in lines(caplog)] == [True]


def test_weights_that_another_program_wrote_are_taken_with_a_warning_if_they_fit(copy, caplog):
    file, name = copy / "weights.safetensors", "model.layers.0.mlp.down_proj.weight"
    weights = {name: array.copy() for name, array in load_file(file).items()}
    save_file(weights, file)
    edgellm.load(copy, "cpu")
    assert ["no checksums" in line for line in lines(caplog)] == [True]
    save_file(weights | {name: weights[name].reshape(96, 64)}, file)
    with pytest.raises(EdgeLLMError, match=f"does not hold {name}"):
        edgellm.load(copy, "cpu")


def test_no_string_in_a_manifest_leads_out_of_the_bundle(tmp_path):
    """Each string that it can hold becomes the path of a folder that the loader must not touch."""
    folder, outside = shutil.copytree(FIXTURES / "format-1", tmp_path / "bundle"), "../outside"
    shutil.copytree(folder, tmp_path / "outside")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest |= {name: outside for name, value in manifest.items() if isinstance(value, str)}
    manifest |= {"unused_tensors": [outside], "random_weights": [*manifest["random_weights"], outside]}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    touched = []
    with mock.patch("io.open", lambda file, *a, real=open, **k: (touched.append(file), real(file, *a, **k))[1]):
        model = edgellm.load(folder, "cpu")
        assert model.generate([1, 2, 3], 1).tokens == [209]
        model.save(tmp_path / "saved")
    assert folder / "ir.json" in touched
    assert not [file for file in touched if "outside" in str(file)]
    assert contents(tmp_path / "saved") == contents(folder)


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
    script = "import sys; sys.modules['torch'] = None; import edgellm.api.model, edgellm.cli; edgellm.cli.main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", bundle], capture_output=True, text=True)
    assert "1 group of layers" in done.stdout, done.stderr


def test_a_bundle_of_format_1_still_opens():
    """The fixture is a tiny Qwen3.5 with seeded random weights. It is never made again."""
    model = edgellm.load(FIXTURES / "format-1", "cpu")
    assert model.generate([1, 2, 3], 8).tokens == [209, 130, 16, 49, 206, 122, 49, 136]
    assert Plan(model.module, TARGETS["sm87"], "auto", 32).launches


def test_a_bundle_of_format_2_still_opens():
    """The fixture is a tiny Qwen3.5 in int4 with an MTP head, and seeded random weights. It is never made again."""
    model, recorded = edgellm.load(FIXTURES / "format-2", "cpu"), json.loads((FIXTURES / "format-2.json").read_text())
    answer = model.generate(recorded["prompt"], len(recorded["tokens"]), speculate=model.manifest.speculate)
    assert (answer.tokens, answer.stats.accepted_drafts) == (recorded["tokens"], recorded["accepted_drafts"])
    assert tiny.error(model.logits(recorded["prompt"])[-1], recorded["last_logits"]) <= 1e-4
    assert "verify" in Plan.of(model.module, TARGETS["sm110"], model.manifest).programs


def test_a_bundle_of_format_3_still_opens():
    """The fixture is a tiny Gemma 4 with a ring buffer and a tokenizer. The tokens are those of transformers."""
    model = edgellm.load(FIXTURES / "format-3", "cpu")
    assert model.generate("Hi", 8).tokens == [154, 150, 199, 197, 30, 178, 237, 103]
    assert Plan.of(model.module, TARGETS["sm87"], model.manifest).launches


def test_a_bundle_of_format_4_still_opens():
    """The fixture is a tiny Qwen3 that a Qwen2 drafts for. The greedy tokens are those of transformers."""
    model = edgellm.load(FIXTURES / "format-4", "cpu")
    assert model.generate([1, 2, 3], 4).tokens == [17, 22, 5, 5]
    stats = model.generate([1, 2, 3], 24, temperature=1, seed=0, speculate=2).stats
    assert (stats.rounds, stats.accepted_drafts) == (15, 10)
    assert "draft_first" in Plan.of(model.module, TARGETS["sm87"], model.manifest).programs


def test_every_format_has_a_fixture():
    manifests = [json.loads(path.read_text()) for path in FIXTURES.glob("*/manifest.json")]
    assert sorted(manifest["edgellm_format"] for manifest in manifests) == list(range(1, FORMAT + 1))
