"""Rehearsals of a Jetson: what differs there from the cards that have run edgellm."""

import contextlib
import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny
from emulator.board import ORIN, Board, cached_bytes, can_leave_the_cache
from harness import BF16, I32, I64, TOKENS, Case, check

import edgellm
from edgellm.base.artifacts import Artifacts
from edgellm.base.targets import parse_target
from edgellm.errors import DeviceError, EdgeLLMError, OutOfMemoryError
from edgellm.lowering import build, worker
from edgellm.lowering.library import find_tensorrt
from edgellm.passes.plan import Plan
from edgellm.runtime.gpu.device import UPLOADING_BYTES, Device
from edgellm.tools.bench.timing import READ
from edgellm.tools.environment import examine

KIB = 1024


@pytest.fixture
def on(monkeypatch, tmp_path):
    """Installs a board. What is entered into the result is closed before it goes."""
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))  # its engines are not real
    with contextlib.ExitStack() as stack:
        yield lambda board: board.install(monkeypatch) or stack


def test_a_load_on_shared_memory(on, bundle, tmp_path, monkeypatch, caplog):
    """With no dependent launch, too. Every size is scaled down to the tiny model's."""
    weights = shutil.copytree(bundle, tmp_path / "bundle") / "weights.safetensors"
    expected = edgellm.load(bundle, "cpu").generate("Hello", 3, temperature=0).tokens
    stack = on(board := Board(160 * KIB, weights))
    with pytest.raises(OutOfMemoryError):
        edgellm.load(weights.parent)
    monkeypatch.setattr("edgellm.runtime.gpu.machine.BOARD_ALLOCATION", 128 * KIB)
    monkeypatch.setattr("edgellm.bundle.weights_file.BLOCK_BYTES", 4 * KIB)
    monkeypatch.setattr("edgellm.bundle.weights_file._READERS", 1)
    monkeypatch.setattr(worker, "_workers", {os.getpid(): (builder := worker._Worker())})
    builder.process = lingering = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    board.cached.clear()
    droppable = can_leave_the_cache(weights)
    with caplog.at_level(logging.DEBUG, "edgellm.progress"):
        model = stack.enter_context(contextlib.closing(edgellm.load(weights.parent)))
    assert lingering.poll() is not None
    assert "Preparing engine 1 of " in caplog.text
    assert model.generate("Hello", 3, temperature=0).tokens == expected
    if droppable:
        assert board.cached[0] == cached_bytes(weights) == 0


def test_an_array_may_be_changed_once_it_is_queued(on):
    device = on(Board()).enter_context(contextlib.closing(Device(ORIN, Artifacts([]))))
    with device.current():
        for size in (100, UPLOADING_BYTES):
            address, array = device.allocate(size), np.ones(size, np.uint8)
            device.upload(address, array)
            array[:] = 2
            assert device.download(address, (size,), array.dtype).max() == 1


def test_an_nvrtc_that_is_newer_than_the_driver_is_named(on, tmp_path, monkeypatch):
    device = on(Board()).enter_context(contextlib.closing(Device(ORIN, Artifacts([tmp_path]))))
    monkeypatch.setattr("edgellm.kernels.nvrtc.version", lambda: "13.0")
    monkeypatch.setattr("edgellm.runtime.gpu.device.compile_kernel", lambda *_: b"of CUDA 13")
    with device.current(), pytest.raises(DeviceError, match=r'NVRTC is 13\.0.*"cuda-bindings==12\.\*"'):
        device.load_kernel(READ)
    monkeypatch.setattr("edgellm.base.driver.find_gpu", lambda: ORIN)
    assert "only up to CUDA 12" in examine()["nvrtc"]["detail"]


def test_a_scipy_for_another_numpy_is_named(tmp_path, monkeypatch):
    (tmp_path / "scipy.py").write_text("from numpy import Inf, no_such_name")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "scipy", raising=False)
    monkeypatch.setattr("edgellm.api.loading.compile_model", lambda *_: __import__("scipy"))
    with pytest.raises(EdgeLLMError, match=rf'scipy cannot be imported from {tmp_path}.*"numpy<2"'):
        edgellm.compile("unread", "orin")


@pytest.mark.parametrize("index", [I32, I64], ids=str)
def test_a_table_too_large_for_an_engine_gets_a_kernel(device, monkeypatch, index):
    c = Case(tokens=9)
    rows = c.input(index, 1, TOKENS, values=lambda rng, shape: rng.integers(0, 50, shape))
    out = c.op("index_select", c.weight(BF16, 50, 2056), rows, axis=0)
    monkeypatch.setattr("edgellm.base.targets.OLD_TENSOR_LIMIT", 50 * 2056 - 1)
    check(device, c, out, at=[{"tokens": 1}, {"tokens": 9}], expect=["lookup"])


def test_any_other_such_tensor_is_refused_where_tensorrt_would(tmp_path, monkeypatch):
    tiny.config("qwen3", vocab_size=2**21, hidden_size=1024, num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr("edgellm.lowering.destination.build_apart", lambda *_: b"an engine")
    monkeypatch.setattr("edgellm.api.pipeline.compile_kernel", lambda *_: b"a cubin")
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
    options = {"random_weights": True, "max_context": 32}
    with pytest.raises(EdgeLLMError, match=r"embed_tokens .* has a tensor of 2,147,483,648 elements"):
        edgellm.compile(tmp_path, "orin", kernels="none", **options)
    assert edgellm.compile(tmp_path, "orin", **options).manifest.engines == "trial"


def test_the_small_boards_have_their_own_memory(cli_json, checkpoint):
    assert cli_json("check", checkpoint, "--target", "Orin Nano")["available_memory"] == 7620 * KIB**2
    assert (parse_target("orin_nx").name, parse_target("orin-nx").memory) == ("sm87", 15656 * KIB**2)


def test_the_builder_gets_a_quarter_of_a_boards_memory(monkeypatch):
    c, limits, tensorrt = Case(), [], find_tensorrt(gpu_present=False)
    monkeypatch.setattr(tensorrt.api.IBuilderConfig, "set_memory_pool_limit", lambda *given: limits.append(given[2]))
    graph = c.module_of(c.op("cumsum", c.input(BF16, 4), axis=0)).graphs["main"]
    for target in ("orin-nano", "sm120"):
        build.build_engine(graph, tensorrt, parse_target(target), on_gpu=False)
    assert limits == [1905 * KIB**2]


@pytest.mark.parametrize("quantize", [None, "fp8", "nvfp4"])
def test_thors_tensorrt_gets_no_sibling_gemms_to_fuse(quantize, no_builds):
    """Its fusions of them are reported to miscompile there. A layer's seven projections are four GEMMs."""
    model = edgellm.compile(tiny.model("qwen3", intermediate_size=128).bfloat16(), "thor", quantize=quantize)
    prefill = Plan.of(model.module, parse_target("thor"), model.manifest).programs["prefill"]
    networks = {node.attrs["graph"] for node in prefill.nodes if node.op == "engine"}
    assert sum(node.op.endswith("linear") for graph in networks for node in graph.nodes) == 4
