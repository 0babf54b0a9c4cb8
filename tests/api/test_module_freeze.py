"""Weights as constants of the engine."""

import copy

import pytest
import tiny
import torch
from torch import nn
from torch.testing import assert_close

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.artifacts import cache_folder


def with_statistics(module):
    for layer in (each for each in module.modules() if hasattr(each, "running_var")):
        for x in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
            x.detach().uniform_(0.5, 2)
    return module.eval().requires_grad_(False)


class Block(nn.Module):
    """Two batch norms fold. The third does not, since the sum needs its convolution's own result."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 8, 3, groups=2), nn.BatchNorm2d(8), nn.ReLU())
        self.second = nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 8, 3, bias=False), nn.BatchNorm1d(8))
        self.third, self.norm = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.third(self.second(self.first(x)))
        return y + self.norm(y) + self.calls


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-3)])
def test_batch_norms_fold_and_later_changes_are_not_seen(options, dtype, tolerance):
    module, x = with_statistics(Block()).to(options["device"], dtype), torch.randn(2, 4, 6, 6).to(dtype)
    exact = copy.deepcopy(module).to("cpu", torch.float32)
    call = edgellm.compile(module, example_inputs=x.to(options["device"]), freeze=True, **options)
    network = call.program.executable.network()
    assert (network.weights, sum(node.op == "rsqrt" for node in network.graph.nodes)) == (["calls"], 1)
    for _ in range(2):
        assert tiny.error(call(x).float(), exact(x.float())) <= tolerance
        module.third.weight.neg_()


def test_a_live_modules_batch_norms_share_their_arithmetic(options):
    module, x = with_statistics(Block()).to(options["device"]).half(), torch.randn(2, 4, 6, 6).half()
    call = edgellm.compile(module, example_inputs=x.to(options["device"]), **options)
    assert sum(node.op == "rsqrt" for node in call.program.executable.network().graph.nodes) == 1
    module.second[2].running_mean.neg_()
    assert tiny.error(call(x).float(), copy.deepcopy(module).to("cpu", torch.float32)(x.float())) <= 2e-3


def test_a_fold_that_would_overflow_is_left_alone(monkeypatch):
    monkeypatch.setattr("edgellm.lowering.destination.Destination.build", lambda *_: None)
    module = with_statistics(nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1))).half()
    module[0].weight.fill_(1000), module[1].weight.fill_(1000)
    call = edgellm.compile(module, example_inputs=torch.ones(1, 1, 2, 2).half(), freeze=True, device="cpu")
    assert any(node.op == "rsqrt" for node in call.program.executable.network().graph.nodes)


def test_a_bundle_loads_as_it_was_compiled_or_as_asked(options, tmp_path):
    module, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
    expected, call = module(x), edgellm.compile(module, example_inputs=x, freeze=True, **options)
    module.weight.neg_()
    call.save(tmp_path / "frozen")
    for freeze, bound in [(None, 0), (False, 2)]:
        loaded = edgellm.load(tmp_path / "frozen", options["device"], freeze=freeze)
        assert len(loaded.program.executable.weights) == bound
        assert_close(loaded(x), expected)
    loaded.save(tmp_path / "live")
    assert not edgellm.load(tmp_path / "live", options["device"]).manifest.frozen
    assert_close(edgellm.load(tmp_path / "live", options["device"], freeze=True)(x), expected)


def test_torch_compile_freezes_each_module_of_a_class_apart(options, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    modules = [nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).to(options["device"]) for _ in range(2)]
    call = torch.compile(lambda module, x: module(x), backend="edgellm", options=options | {"freeze": True})
    x = torch.randn(1, 2, 3, device=options["device"])
    for module in [*map(with_statistics, modules)] * 2:
        assert_close(call(module, x), module(x), rtol=1e-4, atol=1e-4)
    assert len(list(cache_folder().glob("engines/*"))) == 2
    modules[0][1].running_mean.neg_()
    with pytest.raises(EdgeLLMError, match=r"changed since torch\.compile froze it"):
        call(modules[0], x)


def test_refusals(bundle):
    module, x = nn.Linear(4, 4), torch.ones(4)
    for cause, attempt in {
        "not go with fallback": lambda: edgellm.compile(module, "sm120", example_inputs=x, freeze=True, fallback=True),
        "must be True or False": lambda: edgellm.compile(module, "sm120", example_inputs=x, freeze="yes"),
        "needs example_inputs": lambda: edgellm.compile("a/model", "sm120", freeze=True),
        "is not one": lambda: edgellm.load(bundle, "cpu", freeze=True),
    }.items():
        with pytest.raises(EdgeLLMError, match=f"freeze .*{cause}"):
            attempt()
