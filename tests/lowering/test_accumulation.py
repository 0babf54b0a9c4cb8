"""Every network asks for float32 sums in float16: a tower's, an encoder's and prefill's, as well as a module's."""

import pytest
from emulator.device import TARGET
from harness import BF16, F16, TOKENS, Case

from edgellm.ir import Module
from edgellm.lowering.build import lower
from edgellm.lowering.library import find_tensorrt
from edgellm.passes import run_passes, target_passes
from edgellm.passes.profiles import networks_of


def sums_of(graph):
    """Each GEMM and convolution that TensorRT is given, with the type of its operands."""
    network = lower(graph, find_tensorrt(gpu_present=False), TARGET)
    layers = map(network.definition.get_layer, range(network.definition.num_layers))
    sums = (layer for layer in layers if layer.type.name in ("MATRIX_MULTIPLY", "CONVOLUTION"))
    return [(layer.type.name, *{layer.get_input(n).dtype.name for n in (0, 1)}) for layer in sums]


@pytest.mark.parametrize(
    ("dtype", "rtx", "gemm", "convolution"),
    [(F16, True, "FLOAT", "FLOAT"), (F16, False, "FLOAT", "HALF"), (BF16, True, "BF16", "BF16")],
)
def test_the_engines_of_a_program_sum_float16_in_float32(dtype, rtx, gemm, convolution, monkeypatch):
    c, how = Case(tokens=256), {"stride": (1, 1), "padding": (0, 1), "dilation": (1, 1), "groups": 1}
    x = c.op("conv", c.input(dtype, 1, 80, 1, TOKENS), c.weight(dtype, 32, 80, 1, 3), shape=(1, 32, 1, TOKENS), **how)
    x = c.op("linear", c.transpose(c.reshape(x, (1, 32, TOKENS))), c.weight(dtype, 512, 32), c.weight(dtype, 512))
    module = Module({"encoder": c.module_of(c.matmul(x, c.transpose(x))).graphs["main"]})
    run_passes(module, target_passes(TARGET, "auto"))
    monkeypatch.setattr(find_tensorrt(gpu_present=False), "is_rtx", rtx)
    (network,) = networks_of(module)
    assert sums_of(network) == [("CONVOLUTION", convolution), *[("MATRIX_MULTIPLY", gemm)] * 2]
