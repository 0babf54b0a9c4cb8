"""Ops of plain modules whose exact meaning takes care. Each test puts many of them into one engine."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import edgellm
from edgellm.backend import backend
from edgellm.errors import UnsupportedError

EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def agrees(options):
    """Compiles on the first tuple of inputs, and compares each with PyTorch on the CPU."""

    def check(function, *cases, axes=None, **tolerance):
        module = Function(function).eval().requires_grad_(False)
        call = edgellm.compile(module, example_inputs=cases[0], dynamic_shapes=axes and (axes,), **options)
        for inputs in cases:
            assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, call(*inputs)), module(*inputs), **tolerance)
        return call

    torch.manual_seed(0)
    return check


def test_8_bit_integers_wrap_and_promote_as_in_torch(agrees):
    def one_type(x, wide):
        wrapping = x + 200, x * x, -x, x.abs(), x - x.flip(0), (x + 100) // 3, x % 7, x.sum(0, dtype=x.dtype)
        promoting = x.sum(), x / 2, x * wide, x + wide[0], x.cumsum(0), x.half(), x.bool(), x > 2.5
        comparing = x > 100, x == -1, x < wide[0], x.clamp(3, 90), x.maximum(x.flip(0)), x.argmax(), x.any(0)
        moving = x, x.T, x[1:, ::2], torch.cat([x, x]), x[wide % 4], functional.pad(x, (1, 1), value=9), x.sort(0)[0]
        bits = x & 15, x >> 3, x << 2
        return *bits, *wrapping, *promoting, *comparing, *moving, wide.to(x.dtype), torch.full_like(x, 7)

    def function(unsigned, signed, wide):
        floats = (unsigned * 0.7).to(torch.uint8), (signed * 0.7).to(torch.int8)
        return one_type(unsigned, wide), one_type(signed, wide), floats, unsigned.to(torch.int8)

    every = torch.randperm(256).reshape(64, 4)
    agrees(function, (every.to(torch.uint8), every.to(torch.int8), torch.tensor([300, -129, 2**33 + 5, -1])), **EXACT)


def test_bitwise_logic_hashes_and_running_extremes_are_exact(agrees):
    def function(a, b, x):
        hashed = (a.abs() ^ b.abs()) % torch.tensor([20_000_003, 20_000_023, 7])
        return a ^ b, a & b[0], a.int() | b.int(), ~a, a ^ 5, hashed, *x.cummax(1), *x.long().cummin(0)

    a, b = torch.randint(-(2**63) + 1, 2**63 - 1, (2, 9, 3))
    agrees(function, (a, b, torch.randint(4, (5, 6)).float()), **EXACT)


def test_tensor_split_takes_indices_in_any_order(agrees):
    agrees(
        lambda x: [part + 1 for part in x.tensor_split([4, 2, -1], 1) if part.numel()], (torch.randn(2, 7),), **EXACT
    )


def test_a_bundle_takes_uint8_frames_and_holds_8_bit_weights(agrees, options, tmp_path):
    class Camera(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = nn.Buffer(torch.randperm(256).to(torch.uint8))
            self.mixing = nn.Buffer(torch.randint(-128, 128, (3, 3), dtype=torch.int8))

        def forward(self, frames):
            return self.gamma[frames.long()], frames.permute(0, 3, 1, 2).float() / 256, frames * self.mixing[0].float()

    module, frames = Camera(), [(torch.randint(256, (n, 4, 6, 3), dtype=torch.uint8),) for n in (2, 1, 5)]
    agrees(module, *frames, axes=({0: Dim("batch", min=1, max=8)},), **EXACT).save(tmp_path)
    assert_close(edgellm.load(tmp_path, options["device"])(*frames[2]), module(*frames[2]), **EXACT)


def test_as_strided_reads_the_memory_that_torch_would(agrees):
    def function(x):
        y, rows = x * 2, x.shape[0]
        pooled = functional.adaptive_avg_pool2d(x.view(rows, 2, 1, 3).permute(0, 3, 1, 2), 1).flatten(1)
        windows, diagonal = x.as_strided((rows, 4, 3), (6, 1, 1)), y.as_strided((2,), (7,), 1)
        return pooled, windows, diagonal, y[1:, 2:].as_strided((2, 3), (0, 1)), (x.T + 1).as_strided((rows, 2), (3, 1))

    agrees(function, (torch.randn(5, 6),), (torch.randn(9, 6),), axes=({0: Dim("rows", min=3, max=9)},))


def test_as_strided_is_refused_where_the_callers_layout_matters():
    for x, offset, cause in [(torch.ones(3, 3).T, None, "not contiguous"), (torch.ones(9)[2:], 1, "an offset into")]:
        module = Function(lambda x, offset=offset: x.as_strided((2,), (2,), offset) + 1)
        with pytest.raises(UnsupportedError, match=cause):
            edgellm.compile(module, example_inputs=x, device="cpu")


def test_as_strided_keeps_its_meaning_through_torch_compile_and_fallback():
    def function(x):
        return (x * 2).as_strided((2,), (1,)) + x.lgamma()[0, :2]

    def across(x):
        y = x.T + 1
        return x.lgamma(), y.as_strided((2,), (1,))

    x = torch.arange(1.0, 10).view(3, 3)
    split = edgellm.compile(Function(function), example_inputs=x, device="cpu", fallback=True)
    assert_close(split(x), function(x))
    graph = make_fx(lambda x: [x.as_strided((2,), (1,)) + 1])(x)
    whole = backend(graph, [x], {"device": "cpu"})  # with none of dynamo's guards before it
    assert whole(x)[0].tolist() == [2, 3]
    for call in (split, whole):
        with pytest.raises(edgellm.EdgeLLMError, match="not contiguous"):
            call(x.T)
    with pytest.raises(UnsupportedError, match="after an op left to PyTorch"):
        edgellm.compile(Function(across), example_inputs=x, device="cpu", fallback=True)


@pytest.mark.parametrize("fallback", [False, True])
def test_torch_compile_takes_graphs_that_read_no_tensor(options, fallback):
    def function():
        torch._C._log_api_usage_once("a graph of its own, with no result, in torchvision's detectors")
        torch._dynamo.graph_break()
        return torch.arange(4.0).exp2()

    compiled = torch.compile(function, backend="edgellm", options=options | {"fallback": fallback})
    assert_close(compiled(), function())


@pytest.mark.parametrize("align", [False, True])
def test_grid_sample_in_every_mode_and_at_any_size(agrees, align):
    def function(x, grid):
        def sample(x, grid, mode, padding):
            return functional.grid_sample(x, grid, mode, padding, align_corners=align)

        paddings = ["zeros", "border", "reflection"][:: 1 if align else -1]
        planes = [
            sample(x, grid[..., :2], *how) for how in zip(("bilinear", "nearest", "bicubic"), paddings, strict=True)
        ]
        volume = sample(x[:, None], grid[:, None], "bilinear", "zeros")
        return planes, volume, sample(x[:, :, :1], grid[..., 1:], "bilinear", "reflection")

    cases = [(torch.randn(2, 3, 4, width), 1.5 * torch.randn(2, 5, 7, 3)) for width in (5, 2, 9)]
    agrees(function, *cases, axes=({3: Dim("width", min=2, max=9)}, None), rtol=1e-4, atol=1e-5)


def test_torchs_fused_encoder_layer_and_attention(agrees):
    before = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=True, activation="gelu").eval()
    after = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()

    def fused(layer, x, mask=None, mask_type=None):
        attention = layer.self_attn
        projections = attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters()
        rest = [p for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for p in part.parameters()]
        how = layer is before, layer.norm_first, 1e-5
        return (
            torch._transformer_encoder_layer_fwd(x, 8, 2, *projections, *how, *rest, mask, mask_type),
            torch._native_multi_head_attention(x, x, x, 8, 2, *projections, mask, True, layer is before, mask_type),
        )

    class Layers(nn.ModuleList):
        def forward(self, x, padding, causal):
            return fused(before, x), fused(after, x, padding, 1), fused(before, x, causal.expand(2, 2, 5, 5), 2)

    module = Layers([before, after])
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    padding, causal = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    agrees(module, (torch.randn(2, 5, 8), padding, causal), rtol=1e-4, atol=1e-4)


def test_torch_compile_takes_an_encoder_layer_under_no_grad(options):
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = layer(x, src_key_padding_mask=padding)
        call = torch.compile(layer.to(options["device"]), backend="edgellm", fullgraph=True, options=options)
        got = call(x.to(options["device"]), src_key_padding_mask=padding.to(options["device"]))
    assert_close(got.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_float_remainders_are_exact(agrees):
    def function(x, y, small):
        return x % y, x % -2, torch.fmod(x, 0.1), small // 0.1, small.half() % 0.3

    def anywhere(count, digits):
        return torch.randn(count) * 10 ** (digits * (2 * torch.rand(count) - 1))

    odd = torch.tensor([0.0, 1.0, -0.7, 7.0, 1e9, -3e8, 2.0**24, 2.0**24 - 1, torch.inf, -torch.inf, torch.nan])
    x, y = torch.cat([torch.cartesian_prod(odd, odd).T, torch.stack([anywhere(999, 25), anywhere(999, 10)])], 1)
    agrees(function, (x, y, torch.arange(-300, 300) / 10), **EXACT)


def test_scatters_reduce_any_number_of_entries(agrees):
    def function(x, places):
        return x.new_zeros(512, 256).index_add(0, places, x)

    def case(rows):
        x = torch.randint(-9, 9, (rows, 256)).float()
        x[:1, 5] = torch.inf  # which must reach one place alone
        return x, torch.randint(74, (rows,)) * 7

    rows = {0: Dim("rows", min=0, max=8192)}
    agrees(function, case(600), case(0), case(1), case(8192), axes=(rows, rows))


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_scatters_with_an_index_for_each_entry(agrees):
    def function(x, index, source):
        others = [x.scatter_reduce(1, index, source, how, include_self=False) for how in ("prod", "amax", "mean")]
        others.append(x.index_reduce(1, index[0], source[:, :9], "amin"))
        return *others, x.byte().scatter_reduce(1, index, source.byte(), "mean")

    agrees(function, (torch.randint(256, (4, 11)), torch.randint(10, (3, 9)), torch.randint(256, (4, 12))))


def test_a_refusal_suggests_fallback_only_for_ops():
    def refusal(function):
        axes = (({0: Dim("rows", max=9)},),)
        with pytest.raises(UnsupportedError) as error:
            edgellm.compile(Function(function), example_inputs=torch.ones(4), dynamic_shapes=axes, device="cpu")
        return str(error.value)

    assert "fallback=True" in refusal(torch.lgamma)
    for function in (lambda x: x if x.sum() > 0 else -x, lambda x: x + 1 if x.shape[0] % 5 != 2 else x):
        assert "fallback" not in refusal(function)


def test_slices_clamp_to_an_axis_that_varies(agrees):
    def function(x):
        return x[-8:] + x[:8], x[5:] * 2, x[3:-4].sum(0), x[-9:20:2] + 1, x.T[:, -8:].reshape(-1), x[-4:].tril()

    cases = [(torch.randn(rows, 3),) for rows in (12, 1, 2, 5, 6, 7, 8, 9, 21, 28, 32)]
    agrees(function, *cases, axes=({0: Dim("rows", min=1, max=32)},))


def test_a_slice_that_is_too_short_for_the_code_after_it_is_refused():
    module, axes = Function(lambda x: x[-8:] + torch.ones(8)), (({0: Dim("rows", min=2, max=32)},),)
    with pytest.raises(UnsupportedError, match="only for some sizes"):
        edgellm.compile(module, example_inputs=torch.ones(12), dynamic_shapes=axes, device="cpu")


def test_sizes_from_fractions_round_as_python_does(agrees):
    def function(x):
        n = x.shape[2]
        sizes = torch.sym_int(n * 0.7), math.ceil(n * 1.1), math.ceil(n / 3), round(n * 0.5), math.floor(n / 0.3 + 0.5)
        resized = [functional.interpolate(x, scale_factor=f, mode=m) for f, m in ((1.5, "linear"), (0.7, "nearest"))]
        return [x.new_ones(size) for size in sizes], resized

    # 90 * 0.7 is a little under 63, and 50 * 1.1 a little over 55.
    cases = [(torch.randn(1, 2, n),) for n in (8, 5, 7, 10, 50, 90, 91, 100, 170, 200)]
    agrees(function, *cases, axes=({2: Dim("length", min=5, max=200)},), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_of_any_length(agrees):
    class Layers(nn.ModuleList):
        def forward(self, x, h):
            return self[0](x), self[1](x.transpose(0, 1), h), self[2](x[0])

    lstm = nn.LSTM(6, 8, bidirectional=True, batch_first=True, proj_size=4)
    module = Layers([lstm, nn.GRU(6, 8), nn.RNN(6, 8, num_layers=2, bias=False, nonlinearity="relu")])
    cases = [(torch.randn(batch, steps, 6), torch.randn(1, batch, 8)) for batch, steps in ((2, 7), (1, 1), (3, 40))]
    batch = Dim("batch", min=1, max=4)
    agrees(module, *cases, axes=({0: batch, 1: Dim("steps", min=1, max=999)}, {1: batch}), rtol=1e-4, atol=1e-4)
