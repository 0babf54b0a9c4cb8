"""The forms that float16 convolutions, GEMMs and attention take in a plain module's network."""

import copy

import pytest
import tiny
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention

import edgellm
from edgellm.lowering.packed_qkv import packed_slices
from tests.lowering.test_accumulation import sums_of

from .test_stock_modules import MODELS, make

FREEZE = pytest.mark.parametrize("freeze", [False, True], ids=["live", "frozen"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network_of(call):
    return call.program.executable.network().graph


def ops_of(call, *names):
    return [node for node in network_of(call).nodes if node.op in names]


@torch.no_grad()
def assert_as_exact_as_pytorch(call, module, *inputs):
    """By the accuracy rule, for each result."""
    exact = copy.deepcopy(module).float()(*(x.float() if x.is_floating_point() else x for x in inputs))
    for ours, theirs, wanted in zip(call(*inputs), module(*inputs), exact, strict=True):
        assert ours.shape == wanted.shape
        assert tiny.error(ours.float().cpu(), wanted.cpu()) <= 2 * tiny.error(theirs.float().cpu(), wanted.cpu())


class Branches(nn.ModuleList):
    def forward(self, x):
        return [branch(x) for branch in self]


@FREEZE
def test_a_convolution_of_any_geometry_is_a_gemm(options, freeze):
    geometries = [
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2, "padding": 1},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (3, 2), "stride": (1, 3), "padding": (2, 0), "dilation": (2, 1)},
        {"kernel_size": (4, 3), "stride": (4, 3)},
    ]
    module = Branches(nn.Conv2d(5, 6, **each) for each in geometries).to(options["device"]).half()
    sizes = ({0: Dim("batch", min=1, max=4), 2: Dim("height", min=9, max=20), 3: Dim("width", min=9, max=20)},)
    inputs = [
        torch.randn(n, 5, *size).to(options["device"]).half() for n, *size in [(2, 12, 13), (1, 9, 9), (4, 19, 20)]
    ]
    call = edgellm.compile(module, example_inputs=inputs[0], dynamic_shapes=sizes, freeze=freeze, **options)
    assert not ops_of(call, "conv")
    for x in inputs:
        assert_as_exact_as_pytorch(call, module, x)


@FREEZE
def test_long_sums_are_in_float32(options, freeze, monkeypatch):
    """Two convolutions stay: the first has groups and a short sum, and the third has large patches."""
    monkeypatch.setattr("edgellm.passes.im2col.MAX_PATCH_BYTES", 2**10)
    layers = nn.Conv2d(8, 128, 1, groups=2), nn.Conv2d(128, 128, 1), nn.Conv2d(128, 16, 3)
    module = Branches([nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 32))]).to(options["device"]).half()
    x = torch.randn(8, 8, 10, 10).to(options["device"]).half()
    call = edgellm.compile(module, example_inputs=x, freeze=freeze, **options)
    gemm = "MATRIX_MULTIPLY", "FLOAT"
    assert sums_of(network_of(call)) == [("CONVOLUTION", "HALF"), gemm, ("CONVOLUTION", "FLOAT"), gemm]
    assert_as_exact_as_pytorch(call, module, x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(16, 8, 1)
        self.scale = nn.Parameter(torch.randn(8, 1, 1))

    def forward(self, x):
        y = nn.functional.max_pool2d(self.stem(x), 3, 2, 1)
        y = (y + self.inner(y) * self.scale) * y.mean((2, 3), keepdim=True).sigmoid()
        return [self.last(torch.cat([y, y.relu()], 1))]


def test_tensors_between_convolutions_keep_their_channels_last(options):
    module, x = Residual().to(options["device"]).half(), torch.randn(2, 8, 11, 12).to(options["device"]).half()
    call = edgellm.compile(module, example_inputs=x, **options)
    assert [node[0].shape for node in ops_of(call, "permute") if node[0].shape[0] == 2] == [x.shape, (2, 6, 6, 8)]
    assert_as_exact_as_pytorch(call, module, x)


def test_gelu_of_every_float16(options):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).to(options["device"])
    call = edgellm.compile(nn.GELU(), example_inputs=x, **options)
    assert ops_of(call, "exp")
    exact = x.double() * torch.special.ndtr(x.double())
    torch.testing.assert_close(call(x).double(), exact, rtol=2**-11, atol=3e-6, equal_nan=True)


class Attention(nn.Module):
    """The first mask hides nothing. The others differ by row of the batch, and by head."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x, lengths, bias):
        q, positions = self.project(x), torch.arange(x.shape[2], device=x.device)[None]
        masks = (positions >= 0, (positions < lengths[:, None])[:, None, None], bias)
        return [scaled_dot_product_attention(q, x, x, mask, scale=1 / n) for n, mask in enumerate(masks, 3)]


@FREEZE
def test_attention_has_the_form_that_tensorrt_fuses(options, freeze):
    inputs = torch.randn(2, 3, 9, 16).half(), torch.tensor([4, 8]), torch.randn(1, 3, 9, 9).half()
    module, inputs = Attention().to(options["device"]).half(), tuple(x.to(options["device"]) for x in inputs)
    call = edgellm.compile(module, example_inputs=inputs, freeze=freeze, **options)
    assert [node.output.shape for node in ops_of(call, "matmul")] == [(6, 9, 9), (6, 9, 16)] * 3
    assert [node[0].op for node in ops_of(call, "softmax")][1:] == ["where", "add"]
    assert_as_exact_as_pytorch(call, module, *inputs)


@pytest.mark.gpu
def test_the_fused_kernel_keeps_large_scores_in_float32():
    """They are about 400, where float16 has steps of a quarter."""
    x, bias = torch.randn(2, 3, 200, 16, device="cuda").half() + 10, torch.randn(1, 3, 200, 200, device="cuda").half()
    module, inputs = Attention().cuda().half(), (x, torch.tensor([70, 190], device="cuda"), bias)
    module.project = nn.Identity()
    results, exact = edgellm.compile(module, example_inputs=inputs)(*inputs), module(x.float(), inputs[1], bias.float())
    for ours, wanted in zip(results, exact, strict=True):
        assert tiny.error(ours.float().cpu() - 10, wanted.cpu() - 10) <= 5e-3  # rounding the result costs 2e-3


class PackedAttention(nn.Module):
    """q, k and v come from one matrix, whose rows are in the order that `layout` spells."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.qkv = layout, nn.Linear(64, 192)

    def forward(self, x):
        packed = self.qkv(x).unflatten(2, [{"3": 3, "h": 4, "d": 16}[axis] for axis in self.layout])
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(2 + self.layout.index("3")))
        return scaled_dot_product_attention(q, k, v)


def test_frozen_packed_qkv_in_any_layout(options):
    module = Branches(map(PackedAttention, ("3hd", "h3d", "hd3"))).to(options["device"]).half()
    call = edgellm.compile(
        module, example_inputs=(x := torch.randn(2, 24, 64).to(options["device"]).half()), freeze=True, **options
    )
    assert len(packed_slices(network_of(call))) == 9
    assert_as_exact_as_pytorch(call, module, x)


class Projections(nn.ModuleList):
    def forward(self, x):
        return [scaled_dot_product_attention(*(each(x).unflatten(2, (2, 8)).transpose(1, 2) for each in self))]


def test_frozen_q_k_and_v_take_their_biases_into_their_matrices(options):
    module = Projections(nn.Linear(16, 16) for _ in range(3)).to(options["device"]).half()
    x = torch.randn(2, 5, 16).to(options["device"]).half()
    call = edgellm.compile(module, example_inputs=x, freeze=True, **options)
    assert [node[0].shape for node in ops_of(call, "linear")] == [(10, 24)] * 3
    assert not ops_of(call, "add")
    assert_as_exact_as_pytorch(call, module, x)


class ByPosition(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), return_dict=False)[:1]


@pytest.mark.gpu
@FREEZE
@pytest.mark.parametrize("name", ["bert", "vit", "resnet"])
def test_stock_models(name, freeze):
    model, calls = make(name, "cuda")
    module = ByPosition(model, list(calls[0])).half().eval()
    calls = [tuple(x.half() if x.is_floating_point() else x for x in each.values()) for each in calls]
    shapes = ((MODELS[name][2],) * len(calls[0]),)
    call = edgellm.compile(module, example_inputs=calls[0], dynamic_shapes=shapes, freeze=freeze)
    for inputs in calls:
        assert_as_exact_as_pytorch(call, module, *inputs)
