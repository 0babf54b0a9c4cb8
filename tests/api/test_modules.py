"""What a caller can count on, through `compile` and through `torch.compile`."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import edgellm
from edgellm import EdgeLLMError
from edgellm.ir.printer import format_module
from edgellm.passes.plan import plain_network
from edgellm.passes.profiles import profile_of

ROWS = {0: Dim("rows", min=0, max=16)}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


@pytest.fixture(params=["compile", "torch.compile"])
def compiled(request, options):
    def make(module, *examples, **more):
        if request.param == "compile":
            return edgellm.compile(module, example_inputs=examples, **options, **more)
        return torch.compile(module, backend="edgellm", options=options | more)

    return make


@pytest.fixture
def randn(options):
    return lambda *shape: torch.randn(*shape, device=options["device"])


def test_weights_changed_in_place_are_never_stale(compiled, randn):
    x = randn(3, 8)
    module = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(x.device)
    call = compiled(module, x)
    changes = [lambda: None, lambda: module[0].weight.detach().mul_(-2), lambda: module[1].bias.data.add_(1)]
    for change in [*changes, lambda: setattr(module[0], "bias", nn.Parameter(randn(8)))]:
        change()
        assert_close(call(x), module(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4))

    def forward(self, x):
        x[0] += 1
        self.total += x.sum(0)
        return x.T, self.total * 2


def test_mutation_of_inputs_and_buffers_is_kept(compiled, randn):
    x = randn(3, 4)
    module = Counting().to(x.device)
    twin, y, call = copy.deepcopy(module), x.clone(), compiled(module, x)
    for _ in range(3):
        assert_close(call(x), twin(y))
        assert_close(x, y)


def test_a_result_that_is_a_view_of_an_input_stays_one(compiled, randn):
    x = randn(3, 4)
    view, _ = compiled(Function(lambda x: (x[1:].T, x + 1)), x)(x)
    view.zero_()
    assert not x[1:].any()


def test_strided_and_misaligned_inputs(compiled, randn):
    call = compiled(Function(lambda x: x.reshape(-1).cumsum(0)), randn(3, 3))
    for x in (randn(3, 3).T, randn(10)[1:].view(3, 3), randn(3).expand(3, 3)):
        assert_close(call(x), x.reshape(-1).cumsum(0))


def unknown_ops(x):
    y = torch.lgamma(x.abs() + 1).sin()
    return torch.fft.rfft(y * 2).abs().sum(-1) + y.reshape(x.shape[0], -1).digamma().amax(-1)


def test_a_refusal_lists_every_op(compiled, randn):
    x = randn(3, 4)
    with pytest.raises(EdgeLLMError, match=r"lgamma.*test_modules\.py:\d+.*fft.*digamma.*fallback=True"):
        compiled(Function(unknown_ops), x)(x)


def test_fallback_leaves_those_ops_to_pytorch_and_says_so(compiled, randn, caplog, monkeypatch):
    x = randn(3, 4)
    call = compiled(Function(unknown_ops), x, fallback=True)
    assert_close(call(x), unknown_ops(x), rtol=1e-4, atol=1e-4)
    assert "Left to PyTorch: the op aten.lgamma" in caplog.text
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        call(x)
    ran = {event.name for event in recording.events()}
    assert "aten::lgamma" in ran
    assert "aten::sin" not in ran


def test_fallback_with_state_and_sizes_that_vary(options, randn):
    torch.manual_seed(0)  # some draws are too ill-conditioned for the tolerance
    module = nn.Sequential(nn.Linear(4, 4), Counting(), Function(lambda pair: unknown_ops(pair[0].T) + pair[1].sum()))
    twin, x = copy.deepcopy(module.to(options["device"])), randn(3, 4)
    shapes = ({0: Dim("rows", min=2, max=16)},)
    call = edgellm.compile(module, example_inputs=x, dynamic_shapes=shapes, fallback=True, **options)
    for x in (randn(3, 4), randn(7, 4)):
        assert_close(call(x), twin(x), rtol=1e-4, atol=1e-4)
    assert not module[1].total.any()


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor, shift: float) -> torch.Tensor:
    return x**3 + shift


cube.register_fake(lambda x, shift: torch.empty_like(x))


def test_a_registered_converter(compiled, randn):
    @edgellm.register_converter(torch.ops.tests.cube)
    def convert(builder, x, shift):
        return builder.add(builder.mul(builder.mul(x, x), x), shift)

    x = randn(5)
    assert_close(compiled(Function(lambda x: cube(x, 0.5)), x)(x), x**3 + 0.5)


def test_torchs_rules_for_types_and_indices(compiled, randn):
    def function(x, n):
        divisions = n / 2, n // -3, n % -3, torch.div(n, 4, rounding_mode="trunc"), torch.fmod(n, 4)
        promotions = x.half() * x[0, 0], n.int() + n[0], (n > 0) + n, n * 0.5, (n > 0).sum(), n.int().cumsum(0)
        return *divisions, *promotions, x[n % 3 - 3, -1], x[:, -3:-1], x[:0].sum(0), x.sum().softmax(0), x[5:]

    x, n = randn(3, 4), torch.tensor([-7, 7, 0, -1, 5]).to(randn(1).device)
    assert_close(compiled(Function(function), x, n)(x, n), function(x, n))


def test_convolutions_of_every_kind_over_sizes_that_vary(options, randn):
    layers = (
        nn.Conv1d(3, 6, 3),
        nn.Conv1d(6, 6, 5, padding=2, groups=6),
        nn.ConvTranspose1d(6, 4, 3, 2, 1, 1, 2, dilation=2),
    )
    module, shapes = nn.Sequential(*layers).to(options["device"]), ({2: Dim("length", min=4, max=40)},)
    call = edgellm.compile(module, example_inputs=randn(2, 3, 9), dynamic_shapes=shapes, **options)
    for x in (randn(2, 3, 4), randn(2, 3, 40)):
        assert_close(call(x), module(x))


def test_an_input_that_may_be_empty(options, randn):
    module = Function(lambda x, y: torch.cat([x, y]).sum(0) + y.sum())
    call = edgellm.compile(module, example_inputs=(randn(2, 4), randn(3, 4)), dynamic_shapes=(None, ROWS), **options)
    network, _, _ = plain_network(call.module)
    assert profile_of(network.inputs[1], network) == ((0, 4), (3, 4), (16, 4))
    for rows in (0, 1, 16):
        x, y = randn(2, 4), randn(rows, 4)
        assert_close(call(x, y), module(x, y))


def test_an_input_that_is_always_empty_never_reaches_tensorrt(options, randn):
    module, x, y = Function(lambda x, y: (torch.cat([x, y]) + y.sum(0), y * 2)), randn(2, 4), randn(0, 4)
    call = edgellm.compile(module, example_inputs=(x, y), **options)
    assert plain_network(call.module)[1:] == ([0], [0])
    assert_close(call(x, y), module(x, y))


def test_sizes_that_are_multiples_and_quotients(options, randn):
    module = Function(lambda x: (x[::3] / x.shape[0], x.reshape(-1, 2).sum(1), x.shape[0] // 2))
    shapes = ({0: 2 * Dim("pairs", min=2, max=20)},)
    call = edgellm.compile(module, example_inputs=randn(12), dynamic_shapes=shapes, **options)
    for x in (randn(4), randn(14), randn(40)):
        assert_close(call(x), module(x))
    with pytest.raises(EdgeLLMError, match=r"x is float32 \[7\]"):
        call(randn(7))


class Pair(NamedTuple):
    first: torch.Tensor
    rest: list


def test_arguments_and_results_keep_their_structure_in_a_bundle(tmp_path):
    module, x = Function(lambda x, y: {"pair": Pair(x["a"] * y, [None, x["b"][0] + 1])}), torch.randn(2)
    edgellm.compile(module, example_inputs=({"a": x, "b": [-x]}, 3), device="cpu").save(tmp_path)
    loaded = edgellm.load(tmp_path, "cpu")
    pair = loaded(y=3, x={"b": [-x], "a": x})["pair"]
    assert_close((pair.first, pair[1]), (x * 3, [None, 1 - x]))
    for args, cause in [
        (({"a": x, "b": [x]}, 4), "y fixed at 3"),
        (({"a": x}, 3), r"compiled for the arguments x\['a'\], x\['b'\]\[0\], y"),
        (({"a": x, "b": [x.long()]}, 3), r"x\['b'\]\[0\] is int64 \[2\], and was compiled as float32 \[2\]"),
    ]:
        with pytest.raises(EdgeLLMError, match=cause):
            loaded(*args)


def test_an_input_outside_its_profile_is_refused():
    call = edgellm.compile(Function(torch.exp), example_inputs=torch.ones(2, 3), dynamic_shapes=(ROWS,), device="cpu")
    with pytest.raises(EdgeLLMError, match=r"x is float32 \[17, 3\], and was compiled as float32 \[0\.\.16, 3\]"):
        call(torch.ones(17, 3))


def test_attention_norm_and_rope_written_by_hand_are_found(options, randn):
    def function(x, angles):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        q = x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()
        hidden = torch.ones(5, 5, dtype=torch.bool, device=x.device).triu(1)
        return (q @ x.mT / 3).masked_fill(hidden, -torch.inf).softmax(-1) @ x

    inputs = randn(2, 3, 5, 8), randn(5, 8)
    call = edgellm.compile(Function(function), example_inputs=inputs, **options)
    assert all(f" = {op}(" in format_module(call.module) for op in ("rms_norm", "rope", "sdpa"))
    assert_close(call(*inputs), function(*inputs))


def test_torch_compile_follows_sizes_and_numbers_that_change(options, randn):
    def function(x, start, scale):
        return x * scale + torch.arange(start, start + len(x), device=x.device)

    call = torch.compile(function, backend="edgellm", options=options)
    for length, start, scale in [(3, 0, 1.0), (5, 7, 1.0), (9, 8, 0.5), (70, 900, 0.25), (4, -3, 0.25), (0, 1, 2.0)]:
        x = randn(length)
        assert_close(call(x, start, scale), function(x, start, scale))


def test_torch_compile_finds_its_engines_on_disk(monkeypatch):
    def run():
        torch.compiler.reset()
        return torch.compile(lambda x: x.cos() * 7, backend="edgellm", options={"device": "cpu"})(torch.zeros(2))

    run()
    monkeypatch.setattr("edgellm.lowering.destination.build_apart", lambda *_: pytest.fail("built again"))
    assert run().tolist() == [7, 7]


def test_a_backward_pass_is_refused_and_not_skipped(options, randn):
    module = nn.Linear(4, 4).to(options["device"])
    loss = torch.compile(module, backend="edgellm", options=options)(randn(4)).sum() + module.bias.sum()
    with pytest.raises(EdgeLLMError, match="no backward pass"):
        loss.backward()


@pytest.mark.gpu
def test_tensors_are_read_where_they_are_on_the_callers_stream():
    x = torch.zeros(1 << 22, device="cuda")
    call = edgellm.compile(Function(lambda x: (x + 1)[:4]), example_inputs=x)
    call(x)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        assert call(x.fill_(2)).tolist() == [3] * 4
    assert torch.cuda.max_memory_allocated() - before < x.nbytes


@pytest.mark.gpu
def test_a_module_on_the_host_runs_on_the_gpu():
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    call = edgellm.compile(module, example_inputs=x)
    for _ in range(2):
        assert_close(call(x), module(x))
        module.weight.detach().neg_()
