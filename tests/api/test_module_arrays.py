"""numpy and other libraries' arrays in place of tensors, with torch and without it."""

import copy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from emulator import driver
from ledger import Ledger
from numpy.testing import assert_allclose
from torch import nn

import edgellm
from edgellm import EdgeLLMError
from edgellm.api.modules.lean import LeanModule
from edgellm.base.driver import find_gpu
from edgellm.bundle import Bundle
from edgellm.bundle.signature import plain_leaves
from edgellm.frontend.trees import leaves_by_path
from edgellm.ir import DType
from edgellm.runtime.gpu import interchange
from edgellm.runtime.gpu.arrays import Pool


class Tracker(nn.Module):
    """It changes a buffer and an input."""

    def __init__(self):
        super().__init__()
        self.linear, self.total = nn.Linear(4, 4).requires_grad_(False), nn.Buffer(torch.zeros(4))

    def forward(self, frame, state):
        state["seen"] += 1
        self.total += self.linear(frame / 255).sum(0)
        return {"total": self.total * state["seen"], "rows": frame.shape[0]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, path = Tracker(), tmp_path_factory.mktemp("tracker")
    examples = torch.zeros(2, 4, dtype=torch.uint8), {"seen": torch.zeros(4)}
    shapes = {0: torch.export.Dim("rows", min=1, max=8)}, {"seen": None}
    edgellm.compile(module, "auto" if find_gpu() else "sm120", example_inputs=examples, dynamic_shapes=shapes).save(
        path
    )
    return module, path


class Checker:
    def __init__(self, module):
        self.module, self.seen, self.random = copy.deepcopy(module), torch.zeros(4), np.random.default_rng(0)

    def frame(self, rows=2):
        return self.random.integers(0, 256, (rows, 4), np.uint8)

    def check(self, frame, total, seen):
        expected = self.module(torch.tensor(frame.copy()), {"seen": self.seen})["total"]
        assert_allclose(total, expected.numpy(), rtol=1e-4, atol=1e-5)
        assert_allclose(seen, self.seen.numpy())


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def lean(request, saved, monkeypatch, tmp_path):
    """Loads a bundle as a machine with no torch does."""
    if request.param == "emulated":
        monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
        driver.Driver().install(monkeypatch)
    monkeypatch.setattr("edgellm.api.modules.stored._torch_has_cuda", lambda: False)
    ledger, loaded = Ledger(monkeypatch), []

    def load(path=saved[1], **options):
        loaded.append(edgellm.load(path, **options))
        return loaded[-1]

    yield SimpleNamespace(load=load, ledger=ledger, gpu=driver.GPU if request.param == "emulated" else find_gpu())
    for each in loaded:
        each.close()
        each._weights.clear()
    assert not any(ledger.held().values())


@pytest.mark.parametrize("freeze", [False, True])
def test_numpy_in_and_out(lean, saved, freeze, tmp_path):
    call, checker, seen = lean.load(freeze=freeze), Checker(saved[0]), np.zeros(4, np.float32)
    for step, rows in enumerate((2, 5, 2, 2, 2)):
        result = call(frame := checker.frame(rows)[::-1], {"seen": seen})
        assert (type(result.total), result.rows) == (np.ndarray, rows)
        checker.check(frame, result.total, seen)
        if step == 2:
            call.close()
        if step == 3:
            call.save(tmp_path / "saved")
            call = lean.load(tmp_path / "saved")


def test_a_steady_loop_allocates_and_captures_nothing(lean):
    call, frame, state = lean.load(), np.ones((2, 4), np.uint8), {"seen": np.zeros(4, np.float32)}
    for _ in range(3):
        before = lean.ledger.calls.copy()
        call(frame, state)
    assert lean.ledger.calls - before == {"cuMemcpyHtoDAsync": 2, "cuGraphLaunch": 1}


def test_arrays_on_the_gpu_are_read_in_place_and_results_outlive_the_module(lean, saved):
    call, checker, pool, results = lean.load(), Checker(saved[0]), Pool(lean.gpu), []
    with pool.device.current():
        seen, frame = pool.upload(np.zeros(4, np.float32)), pool.upload(pixels := checker.frame(3))
    interface = frame.__cuda_array_interface__
    shifted = interface | {"data": (frame.address + 4, True), "shape": (2, 4)}
    uploads = lean.ledger.calls["cuMemcpyHtoDAsync"]
    for given, rows in [(frame, pixels), (interface, pixels), (shifted, pixels[1:])]:
        given = SimpleNamespace(__cuda_array_interface__=given) if isinstance(given, dict) else given
        results.append((rows, call(given, {"seen": seen}).total, seen.numpy()))
    assert lean.ledger.calls["cuMemcpyHtoDAsync"] == uploads
    strided = SimpleNamespace(__cuda_array_interface__=interface | {"shape": (2, 4), "strides": (8, 1)})
    with pytest.raises(EdgeLLMError, match="frame is not contiguous"):
        call(strided, {"seen": seen})
    call.close()
    for rows, total, count in results:
        checker.check(rows, total.numpy(), count)


def test_refusals(lean):
    call, frame, seen = lean.load(), np.zeros((2, 4), np.uint8), np.zeros(4, np.float32)
    for cause, arguments in {
        r"frame is float64 \[2, 4\], and was compiled as uint8": (frame / 1, {"seen": seen}),
        "frame must be a tensor or an array, not str": ("frame", {"seen": seen}),
        r"changes state\['seen'\] in place, and that array is read-only": (frame, {"seen": np.broadcast_to(seen, 4)}),
    }.items():
        with pytest.raises(EdgeLLMError, match=cause):
            call(*arguments)


def test_bench_and_verify(lean, saved, cli, cli_json, monkeypatch):
    monkeypatch.setattr("edgellm.tools.bench.module.require_gpu", lambda _: lean.gpu)
    report = cli_json("bench", saved[1], "--repeats", 1)
    assert report["inputs"] == {"frame": "uint8 [2, 4]", "state['seen']": "float32 [4]"}
    assert lean.ledger.calls["cuGraphLaunch"] == 40
    assert "Give only --repeats" in cli("bench", saved[1], "--batch", 2, status=2).err
    assert "agrees" in cli("verify", saved[1]).out
    assert "Leave out --model" in cli("verify", saved[1], "--device", "cpu", status=2).err
    monkeypatch.setattr(Pool, "upload", lambda pool, x, upload=Pool.upload: upload(pool, x * 2))
    assert "differs in result 0" in cli("verify", saved[1], status=1).out


def test_a_bundle_runs_where_torch_cannot_be_imported(saved, tmp_path):
    script = f"""
import sys
sys.modules["torch"] = None
sys.path.insert(0, {str(Path(driver.__file__).parents[1])!r})
import numpy as np, pytest, edgellm
from emulator import driver
(patch := pytest.MonkeyPatch()).setenv("EDGELLM_CACHE", {str(tmp_path)!r})
driver.Driver().install(patch)
print(*edgellm.load({str(saved[1])!r})(np.ones((2, 4), np.uint8), {{"seen": np.zeros(4, np.float32)}}).total)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    Checker(saved[0]).check(np.ones((2, 4), np.uint8), list(map(float, done.stdout.split())), 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_torch_too_numpy_goes_in_and_comes_out(saved, device):
    call, checker, seen = edgellm.load(saved[1], device), Checker(saved[0]), np.zeros(4, np.float32)
    total = call(frame := checker.frame()[::-1], {"seen": seen}).total
    assert type(total) is np.ndarray
    checker.check(frame, total, seen)
    with pytest.raises(EdgeLLMError, match="read-only or reversed"):
        call(frame, {"seen": seen[::-1]})


class Corner(nn.Module):
    def forward(self, x):
        return x.as_strided((2,), (1,)) + 1


def by_dlpack(x):
    return SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)


def test_as_strided_refuses_every_kind_of_strided_array(lean, tmp_path):
    x = torch.arange(9.0).view(3, 3)
    call = edgellm.compile(Corner(), lean.gpu.target.name, example_inputs=x, device="cpu", dtype="float16")
    call.save(tmp_path / "corner")
    gaps, read_only = np.zeros((3, 6), np.float32)[:, ::2], np.broadcast_to(x.numpy().T, (3, 3))
    for each in (call, lean.load(tmp_path / "corner")):
        assert each(by_dlpack(x)).tolist() == each(np.broadcast_to(x.numpy(), (3, 3))).tolist() == [1, 2]
        for strided in (x.T, x.numpy().T, x.numpy()[::-1], gaps, read_only, by_dlpack(x.T), by_dlpack(gaps)):
            with pytest.raises(EdgeLLMError, match="x is not contiguous"):
                each(strided)


@pytest.mark.gpu
def test_as_strided_refuses_strided_arrays_on_the_gpu():
    x = torch.arange(9.0, device="cuda").view(3, 3)
    call = edgellm.compile(Corner(), example_inputs=x)
    for wrap in (by_dlpack, lambda x: SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)):
        assert call(wrap(x)).tolist() == [1, 2]
        with pytest.raises(EdgeLLMError, match="x is not contiguous"):
            call(wrap(x.T))


@pytest.mark.parametrize("dtype", DType)
def test_dlpack_agrees_with_torchs(dtype, monkeypatch):
    """Both ways, with the host's memory standing for the GPU's."""
    monkeypatch.setattr(interchange, "_CUDA", 1)
    x = torch.arange(12).to(getattr(torch, dtype.value)).view(3, 4)[1:]
    assert interchange.view_of(SimpleNamespace(__dlpack__=lambda stream: x[0, 0].__dlpack__()), "x").shape == ()
    view = interchange.view_of(SimpleNamespace(__dlpack__=lambda stream: x.__dlpack__()), "x")
    assert (view.address, view.shape, view.dtype) == (x.data_ptr(), (2, 4), dtype.value)
    y = torch.from_dlpack(interchange.to_dlpack(view.address, view.shape, dtype, view))
    assert (y.data_ptr(), y.dtype, y.tolist()) == (x.data_ptr(), x.dtype, x.tolist())


def test_paths_are_the_same_without_torch():
    class Pair(NamedTuple):
        first: object
        second: object

    arguments = {"x": {"a": [1, (2, None)], 3: Pair(4, {})}, "y": 5}
    assert plain_leaves(arguments) == leaves_by_path(arguments)


@pytest.mark.gpu
def test_torch_and_a_lean_module_share_memory_on_the_gpu(saved):
    stored, checker, seen = Bundle(saved[1]), Checker(saved[0]), torch.zeros(4, device="cuda")
    call, frame = LeanModule(stored, stored.manifest), torch.tensor(pixels := checker.frame(), device="cuda")
    total = call(frame, {"seen": seen}).total
    views = torch.from_dlpack(total), torch.as_tensor(total, device="cuda")
    assert [view.data_ptr() for view in views] == [total.address] * 2
    checker.check(pixels, views[0].cpu().numpy(), seen.cpu().numpy())
    other = SimpleNamespace(__cuda_array_interface__=frame.__cuda_array_interface__)
    assert edgellm.load(saved[1])(other, {"seen": total}).total.is_cuda
