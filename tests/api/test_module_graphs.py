"""The CUDA graphs that a plain module keeps, and a module inside its caller's own."""

import numpy as np
import pytest
import tiny
import torch
from emulator import driver
from ledger import Ledger
from torch import nn
from torch.export import Dim

import edgellm
from edgellm import EdgeLLMError
from edgellm.api.modules.weights import LiveWeights
from edgellm.runtime.gpu import launcher

ROWS = ({0: Dim("rows", min=1, max=64)},)
F32 = np.dtype(np.float32)


@pytest.fixture(scope="module")
def linear():
    module = nn.Linear(4, 4).requires_grad_(False)
    return module, edgellm.compile(module, "sm120", example_inputs=torch.ones(2, 4), dynamic_shapes=ROWS, device="cpu")


class Rig:
    """The real launcher on the emulated driver."""

    def __init__(self, module, executable, patch):
        self.fake, self.module, self.executable = driver.Driver(), module, executable
        self.fake.install(patch)
        self.ledger = Ledger(patch)
        executable.start()
        self.weights = tuple(self.put(getattr(module, name).numpy()) for name in executable.read_weights)

    def put(self, array):
        self.fake.device.upload(address := self.fake.device.allocate(array.nbytes), array)
        return address

    def buffer(self):
        return self.fake.device.allocate(64 * 4 * 4)

    def check(self, rows, source, result, stream=0):
        x = torch.randn(rows, 4)
        self.fake.device.upload(source, x.numpy())
        self.launch(rows, source, result, stream)
        assert tiny.error(torch.tensor(self.fake.device.download(result, (rows, 4), F32)), self.module(x)) <= 1e-4

    def launch(self, rows, source, result, stream=0):
        shapes = self.executable.shapes_of((("float32", (rows, 4)),))
        self.executable.launch(stream, shapes, (source,), self.weights, (result,))


@pytest.fixture
def rig(linear, monkeypatch, tmp_path):
    module, compiled = linear
    monkeypatch.setattr(compiled.program.executable.artifacts, "folders", [tmp_path])
    yield (made := Rig(module, compiled.program.executable, monkeypatch))
    made.executable.close()
    assert not any(made.ledger.held().values())


def test_a_repeated_call_is_one_launch_and_binds_nothing(rig, monkeypatch):
    source, result = rig.buffer(), rig.buffer()
    rig.check(2, source, result)
    before = rig.ledger.calls.copy()
    monkeypatch.delattr(driver.Context, "set_tensor_address")
    for _ in range(5):
        rig.check(2, source, result)
    assert rig.ledger.calls - before == {"cuGraphLaunch": 5}


def test_only_a_tensor_that_keeps_moving_is_staged(rig):
    source = rig.buffer()
    for _ in range(launcher.MAX_PLACEMENTS + 1):
        rig.check(2, source, rig.buffer())
    before = rig.ledger.calls.copy()
    rig.check(2, source, rig.buffer())
    assert rig.ledger.calls - before == {"cuGraphLaunch": 1}
    assert rig.ledger.held()["cuMemAlloc"] == 2  # the workspace, and the result's staging buffer
    for _ in range(launcher.MAX_PLACEMENTS + 3):
        rig.check(2, rig.buffer(), rig.buffer())
    assert (rig.ledger.held()["cuMemAlloc"], rig.ledger.held()["cuGraphInstantiate"]) == (3, 1)


def test_graphs_and_contexts_are_bounded(rig, monkeypatch):
    for name, limit in {"FIRST_SHAPES": 2, "MAX_SHAPES": 4, "MAX_GRAPHS": 3}.items():
        monkeypatch.setattr(launcher, name, limit)
    source, result, contexts = rig.buffer(), rig.buffer(), []
    for _ in range(4):
        for rows in range(1, 7):
            rig.check(rows, source, result)
        contexts.append(rig.ledger.held()["engines and contexts"] - 2)  # but for the engine and the shared context
    assert contexts == [2, 2, 4, 4]
    assert rig.ledger.held()["cuGraphInstantiate"] == 3


def test_a_call_on_another_stream_waits_for_the_last(rig):
    source, result = rig.buffer(), rig.buffer()
    for stream in (0, 0, 7, 7, 0):
        rig.check(2, source, result, stream)
    assert rig.fake.waited == [0, 7, 0]


def test_in_a_callers_capture_the_graph_is_added_and_not_run(rig, monkeypatch):
    source, result, added = rig.buffer(), rig.buffer(), []
    monkeypatch.setattr(launcher, "append_to_capture", lambda _, graph: added.append(rig.fake.objects[graph]))
    rig.check(2, source, result)
    rig.fake.capturing.add(7)
    rig.launch(2, zeros := rig.buffer(), result := rig.buffer(), 7)
    assert not rig.fake.device.download(result, (2, 4), F32).any()
    rig.fake.device.launch_graph(*added)
    assert (rig.fake.device.download(result, (2, 4), F32) == rig.module.bias.numpy()).all()
    with pytest.raises(EdgeLLMError, match="not been warmed up"):
        rig.launch(3, zeros, result, 7)


def test_an_engine_with_a_loop_of_any_length_is_never_captured(monkeypatch):
    class Recurrent(nn.RNN):
        def forward(self, x):
            return super().forward(x)[0]

    module, lengths = Recurrent(4, 4).requires_grad_(False), ({0: Dim("length", min=2, max=64)},)
    call = edgellm.compile(module, "sm120", example_inputs=torch.ones(3, 4), dynamic_shapes=lengths, device="cpu")
    rig = Rig(module, call.program.executable, monkeypatch)
    source, result = rig.buffer(), rig.buffer()
    for rows in (3, 3, 5):
        rig.check(rows, source, result)
    assert not rig.ledger.calls["cuGraphInstantiate"]
    rig.fake.capturing.add(7)
    with pytest.raises(EdgeLLMError, match="recurrent layer whose length varies"):
        rig.launch(3, source, result, 7)
    rig.executable.close()


def test_unchanged_weights_are_not_visited_one_by_one(linear, monkeypatch):
    module, compiled = linear
    compiled(x := torch.randn(2, 4))
    monkeypatch.delattr(LiveWeights, "_place")
    assert tiny.error(compiled(x), module(x)) <= 1e-4


@pytest.fixture(params=["compile", "torch.compile"])
def on_gpu(request):
    def make(**options):
        torch.compiler.reset()
        module = nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 4)).cuda().requires_grad_(False)
        if request.param == "torch.compile":
            return module, torch.compile(module, backend="edgellm", options=options)
        x = torch.ones(2, 4, device="cuda")
        return module, edgellm.compile(module, example_inputs=x, dynamic_shapes=ROWS, **options)

    return make


@pytest.mark.gpu
def test_results_are_the_callers_own_however_many_are_kept(on_gpu, monkeypatch):
    (module, call), inputs = on_gpu(), [torch.randn(2, 4, device="cuda") for _ in range(40)]
    ledger = Ledger(monkeypatch)
    results = [call(x) for x in inputs]
    assert all(tiny.error(y.cpu(), module(x).cpu()) <= 1e-4 for x, y in zip(inputs, results, strict=True))
    assert ledger.calls["cuGraphInstantiate"] == launcher.MAX_PLACEMENTS + 1


@pytest.mark.gpu
def test_many_shapes_on_two_streams(on_gpu, monkeypatch):
    monkeypatch.setattr(launcher, "FIRST_SHAPES", 1)
    monkeypatch.setattr(launcher, "MAX_SHAPES", 2)
    (module, call), streams, pairs = on_gpu(), [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for n, rows in enumerate([2, 3, 4, 5, 5, 6] * 4):
        with torch.cuda.stream(streams[n % 2]):
            pairs.append((x := torch.randn(rows, 4, device="cuda"), call(x)))
    torch.cuda.synchronize()
    assert all(tiny.error(y.cpu(), module(x).cpu()) <= 1e-4 for x, y in pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
def test_inside_the_callers_own_cuda_graph(on_gpu, freeze):
    (module, call), x = on_gpu(freeze=freeze), torch.randn(2, 4, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call(x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        y = call(call(x) * 2) + 1
    for _ in range(3):
        x.normal_()
        if not freeze:
            module[0].weight.neg_()
        graph.replay()
        assert tiny.error(y.cpu(), (module(module(x) * 2) + 1).cpu()) <= 1e-4
        assert tiny.error(call(x).cpu(), module(x).cpu()) <= 1e-4
