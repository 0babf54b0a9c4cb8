"""Every GPU test also passes a canary, since each model there is loaded for the first time."""

import contextlib
import json
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import plans
import pytest
import tiny
from emulator.driver import Driver
from sessions import model_on

import edgellm
from edgellm.canary import check, trials
from edgellm.errors import BundleError, DeviceError
from edgellm.ir import Builder
from edgellm.kernels.launch import Kernel
from edgellm.lowering import converters
from edgellm.runtime.gpu import engine

KINDS = ("nvfp4", "vision", "whisper", "mtp", "tts", "rings", "hybrid-experts", "t5", "lora")
EMULATED = KINDS if os.environ.get("EDGELLM_TEST_SLOW") else KINDS[:4]


def outcomes_of(model):
    with model.turn() as session, session.exclusive():
        return check.compare(session.machine, model.bundle.canary)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    Driver().install(monkeypatch)
    monkeypatch.delenv(trials.SWITCH)
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))  # its engines are not real


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def saved(request, tmp_path, monkeypatch, no_builds):
    """A float16 bundle with no engines or kernels, so that `load` builds them."""
    options = {"dtype": "float16", "max_context": 48, "prefill_chunk": 16}
    model_on("reference", tiny.model("qwen3"), **options).save(tmp_path / "bundle")
    if request.param == "emulated":
        request.getfixturevalue("driver")
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "bundle"


@pytest.mark.parametrize(
    ("name", "where", "dtype"),
    [
        *((name, "emulated", None) for name in EMULATED),
        *(
            pytest.param(name, "gpu", dtype, marks=pytest.mark.gpu)
            for name in KINDS
            for dtype in ("float16", "bfloat16")
        ),
    ],
)
def test_a_right_model_passes_in_each_of_its_programs(name, where, dtype, tmp_path, no_builds, caplog):
    make, options = plans.MODELS[name]
    model = model_on(where, make(tmp_path), **options | ({"dtype": dtype} if dtype else {}))
    outcomes = outcomes_of(model)
    assert all(outcome.passed for outcome in outcomes), outcomes
    unchecked = model.start().machine.programs.keys() - {outcome.program for outcome in outcomes}
    assert all(name.startswith(("verify", "head_verify", "draft_first", "draft_follow")) for name in unchecked)
    assert "canary" not in caplog.text


def test_a_full_chunk_and_a_short_prompt_are_checked_too(no_builds, monkeypatch):
    monkeypatch.setattr("edgellm.passes.full_chunks.LEAST_WORK", 1)
    source = tiny.model("qwen3", hidden_size=288, num_hidden_layers=1)
    model = model_on("emulated", source, max_context=96, prefill_chunk=80)
    machine, enqueued = model.start().machine, set()
    enqueue = machine.device.enqueue
    machine.device.enqueue = lambda engine, *rest: (enqueued.add(engine.graph), enqueue(engine, *rest))
    assert all(outcome.passed for outcome in outcomes_of(model))
    assert enqueued == set(machine.plan.networks)
    assert any(network.name.endswith(".full") for network in enqueued)


def test_a_slightly_wrong_kernel_is_refused_by_name(saved, monkeypatch):
    def of(name, *arguments, make=Kernel.of, **defines):
        wrong = {"SCALE": 1.05 * defines["SCALE"]} if name == "attention" and defines["DECODE"] else {}
        return make(name, *arguments, **defines | wrong)

    monkeypatch.setattr(Kernel, "of", of)
    for _ in range(2):
        with pytest.raises(DeviceError, match=r'layers\.0 in the program decode .*kernel .*attention.*kernels="none"'):
            edgellm.load(saved)
    monkeypatch.setenv(trials.SWITCH, "0")
    edgellm.load(saved).close()


def test_a_slightly_wrong_engine_is_refused_by_name(saved, monkeypatch):
    def convert(network, node, operands):
        results = converters.convert(network, node, operands)
        if node.op != "linear":
            return results
        scale = network.constant(np.full((1,) * node.output.rank, 1.02, np.float16), node.output.dtype)
        return converters.convert(network, Builder().mul(node.output, node.output).node, [*results, scale])

    monkeypatch.setattr("edgellm.lowering.build.convert", convert)
    if engine.build_apart.__name__ == "build_apart":  # on a GPU. The builder's process would not see the fault
        monkeypatch.setattr(engine, "build_apart", edgellm.lowering.build.build_engine)
    with pytest.raises(DeviceError, match=r"layers\.0 in the program prefill .*TensorRT's engine for .*another dtype"):
        edgellm.load(saved)


def test_a_pass_is_remembered_until_the_code_or_the_gpu_changes_and_leaves_no_trace(saved, monkeypatch, tmp_path):
    checks, compare = [], check.compare
    monkeypatch.setattr(check, "compare", lambda *given: checks.append(1) or compare(*given))
    expected = edgellm.load(saved, "cpu").logits([5, 6, 7])

    def load():
        with contextlib.closing(edgellm.load(saved)) as model:
            assert tiny.error(model.logits([5, 6, 7]), expected) < 5e-3
        return len(checks)

    assert (load(), load()) == (1, 1)
    gpu = edgellm.api.model.require_gpu("")
    monkeypatch.setattr("edgellm.api.model.require_gpu", lambda _: replace(gpu, name="Another"))
    assert (load(), load()) == (2, 2)


def test_a_wrong_low_bit_gemm_names_the_option_that_avoids_it(no_builds, monkeypatch):
    make, options = plans.MODELS["nvfp4"]
    monkeypatch.setattr(sys.modules["edgellm.passes.quantize_activations"], "WEIGHT_SCALE", 2.0**-9)
    wrong = model_on("emulated", make(None), **options)
    with pytest.raises(DeviceError, match='activations="float"'):
        check.check_once(wrong.start().machine, wrong.bundle.canary, "an emulator")


def test_the_file_is_saved_with_the_bundle_and_has_a_digest(bundle, tmp_path):
    edgellm.load(bundle, "cpu").save(copy := tmp_path / "copy")
    data = (copy / "canary.safetensors").read_bytes()
    assert data == (bundle / "canary.safetensors").read_bytes()
    (copy / "canary.safetensors").write_bytes(data[:-4] + b"    ")
    with pytest.raises(BundleError, match=r"canary\.safetensors is damaged"):
        edgellm.load(copy, "cpu")


def test_a_bundle_with_none_replaces_one_that_has_one(bundle, checkpoint, tmp_path, no_builds):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    model_on("reference", checkpoint, random_weights=True, max_context=16).save(copy)
    assert "canary.safetensors" not in {*os.listdir(copy), *json.loads((copy / "manifest.json").read_text())["digests"]}


def test_a_changed_choice_of_experts_in_a_few_rows_is_no_fault_but_nan_is():
    expected = np.ones((8, 4), np.float32)
    found = expected * np.array([1.5] * 3 + [1.001] * 5, np.float32)[:, None]
    assert trials.error(found, expected, routed=True) == pytest.approx(1e-3, 1e-3)
    assert trials.error(found, expected, routed=False) > 0.3
    found[0, 0] = np.nan
    assert trials.error(found, expected, routed=True) == np.inf
