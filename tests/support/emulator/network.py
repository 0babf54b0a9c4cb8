"""Walks a real `INetworkDefinition` layer by layer, following TensorRT's operator documentation."""

import math

import ml_dtypes
import numpy as np

from edgellm.ir import DType
from edgellm.lowering.build import input_name

LOW_BIT = {"FP8": np.dtype(ml_dtypes.float8_e4m3fn), "FP4": np.dtype(ml_dtypes.float4_e2m1fn)}
erf = np.vectorize(math.erf, otypes=[np.float64])


def divide(a, b):
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def floor_divide(a, b):
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


ELEMENTWISE = {
    **{"SUM": np.add, "SUB": np.subtract, "PROD": np.multiply, "DIV": divide, "POW": np.power},
    **{"FLOOR_DIV": floor_divide, "MAX": np.maximum, "MIN": np.minimum, "EQUAL": np.equal, "LESS": np.less},
    **{"GREATER": np.greater, "AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor},
}
UNARY = {"RECIP": np.reciprocal, "NOT": np.logical_not, "NEG": np.negative, "ERF": erf}
UNARY |= {f"A{name}".upper(): getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
ACTIVATIONS = {
    "TANH": np.tanh,
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
    "RELU": lambda x: np.maximum(x, 0),
    "GELU_ERF": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "GELU_TANH": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
REDUCTIONS = {"SUM": np.sum, "AVG": np.mean, "MAX": np.max, "MIN": np.min, "PROD": np.prod}


def axes_of(mask):
    return tuple(axis for axis in range(8) if mask >> axis & 1)


def shuffle(layer, x, shape=None):
    x = x.transpose([layer.first_transpose[axis] for axis in range(x.ndim)])
    if shape is None and layer.reshape_dims is not None:
        shape = tuple(layer.reshape_dims)
    if shape is not None:
        assert not layer.zero_is_placeholder or 0 not in shape
        x = x.reshape(shape)
    return x.transpose([layer.second_transpose[axis] for axis in range(x.ndim)])


def slice_(layer, x, start=None, shape=None):
    start, shape = (tuple(layer.start) if start is None else start), (tuple(layer.shape) if shape is None else shape)
    index = [first + step * np.arange(size) for first, size, step in zip(start, shape, layer.stride, strict=True)]
    assert all((each >= 0).all() for each in index)
    return x[np.ix_(*index)]


def gather(layer, x, index):
    assert (index >= 0).all()
    return (np.take_along_axis if layer.mode.name == "ELEMENT" else np.take)(x, index, layer.axis)


def scatter(layer, x, index, updates):
    assert layer.mode.name == "ELEMENT"
    assert index.shape[layer.axis] <= x.shape[layer.axis]  # or a real engine fails when it runs
    x = x.copy()
    np.put_along_axis(x, index, updates, layer.axis)
    return x


def softmax(layer, x):
    weights = np.exp(x - x.max(axes_of(layer.axes), keepdims=True))
    return weights / weights.sum(axes_of(layer.axes), keepdims=True)


def topk(layer, x):
    (axis,) = axes_of(layer.axes)
    order = np.argsort(-x if layer.op.name == "MAX" else x, axis, kind="stable").take(range(layer.k), axis)
    return [np.take_along_axis(x, order, axis), order]


def tf32(x):
    """TensorRT-RTX rounds a product's operands so, even with the TF32 flag cleared."""
    return ((np.ascontiguousarray(x).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def matrix_multiply(layer, a, b):
    a, b = (x.swapaxes(-1, -2) if op.name == "TRANSPOSE" else x for x, op in ((a, layer.op0), (b, layer.op1)))
    return tf32(a) @ tf32(b)


def convolution(layer, x, weight):
    """In numpy, as the lean install's tests have no torch."""
    axes, groups = tuple(range(2, x.ndim)), layer.num_groups
    x = np.pad(tf32(x), [(0, 0), (0, 0), *((size, size) for size in layer.padding_nd)])
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], layer.dilation_nd, strict=True)]
    steps = (slice(None, None, step) for step in (*layer.stride_nd, *layer.dilation_nd))
    patches = np.lib.stride_tricks.sliding_window_view(x, spans, axes)[(..., *steps)]
    places = patches.shape[2 : x.ndim]
    columns = np.moveaxis(patches, axes, range(-len(axes), 0)).reshape(len(x), groups, weight[0].size, np.prod(places))
    return (tf32(weight).reshape(groups, -1, weight[0].size) @ columns).reshape(len(x), len(weight), *places)


def cumulative(layer, x, axis):
    assert (layer.op.name, layer.exclusive, layer.reverse) == ("SUM", False, False)
    return x.cumsum(int(axis))


def fill(layer, shape, start, step):
    assert layer.operation.name == "LINSPACE"
    return start + step * np.arange(shape.item())


def blocked(scale, x):
    return scale.repeat(x.shape[1] // scale.shape[1], 1) if scale.ndim else scale


def dynamic_quantize(layer, x, overall):
    assert (layer.axis, layer.to_type.name, layer.scale_type.name) == (1, "FP4", "FP8")
    peaks = np.abs(x).reshape(len(x), -1, layer.block_size).max(2)
    scales = np.minimum(peaks / 6 / overall, 448).astype(LOW_BIT["FP8"]).astype(np.float32)
    return [np.clip(np.nan_to_num(x / blocked(scales * overall, x)), -6, 6), scales]


def as_declared(array, tensor):
    """The bytes of an input that TensorRT reads in a low-bit type."""
    if tensor.dtype.name not in LOW_BIT:
        return array
    octets = array.view(np.uint8)
    fields = octets if tensor.dtype.name == "FP8" else np.stack([octets & 15, octets >> 4], -1)
    return fields.view(LOW_BIT[tensor.dtype.name]).reshape(tensor.shape)


LAYERS = {
    "QUANTIZE": ("IQuantizeLayer", lambda layer, x, scale: np.clip(x / scale, -448, 448)),
    "DEQUANTIZE": ("IDequantizeLayer", lambda layer, x, scale: x * blocked(scale, x)),
    "DYNAMIC_QUANTIZE": ("IDynamicQuantizeLayer", dynamic_quantize),
    "CAST": ("ICastLayer", lambda layer, x: x),
    "IDENTITY": ("IIdentityLayer", lambda layer, x: x),
    "SHAPE": ("IShapeLayer", lambda layer, x: np.array(x.shape)),
    "ELEMENTWISE": ("IElementWiseLayer", lambda layer, a, b: ELEMENTWISE[layer.op.name](a, b)),
    "UNARY": ("IUnaryLayer", lambda layer, x: (UNARY.get(layer.op.name) or getattr(np, layer.op.name.lower()))(x)),
    "ACTIVATION": ("IActivationLayer", lambda layer, x: ACTIVATIONS[layer.type.name](x)),
    "SELECT": ("ISelectLayer", lambda layer, *operands: np.where(*operands)),
    "CONCATENATION": ("IConcatenationLayer", lambda layer, *parts: np.concatenate(parts, layer.axis)),
    "REDUCE": (
        "IReduceLayer",
        lambda layer, x: REDUCTIONS[layer.op.name](x, axes_of(layer.axes), keepdims=layer.keep_dims),
    ),
    "SHUFFLE": ("IShuffleLayer", shuffle),
    "SLICE": ("ISliceLayer", slice_),
    "GATHER": ("IGatherLayer", gather),
    "SCATTER": ("IScatterLayer", scatter),
    "SOFTMAX": ("ISoftMaxLayer", softmax),
    "TOPK": ("ITopKLayer", topk),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", matrix_multiply),
    "CUMULATIVE": ("ICumulativeLayer", cumulative),
    "CONVOLUTION": ("IConvolutionLayer", convolution),
    "FILL": ("IFillLayer", fill),
}


def check_bytes(kind, inputs, output):
    """uint8 is documented only for a network's inputs and outputs, in a cast from or to float32 or float16."""
    tensors = [tensor for tensor in (*inputs, output) if tensor is not None]
    for tensor in (tensor for tensor in tensors if tensor.dtype.name == "UINT8"):
        assert tensor.is_network_input or tensor.is_network_output
        assert kind == "CAST"
        assert any(each.dtype.name in ("FLOAT", "HALF") for each in tensors)


def interpret(network, inputs):
    """Each layer's result is rounded to the type that TensorRT gave it, and checked against the shape it inferred."""
    definition, types = network.definition, {network.type(dtype): dtype.numpy for dtype in DType}
    types |= {getattr(network.trt.DataType, name): dtype for name, dtype in LOW_BIT.items()}
    values = {input_name(n): as_declared(array, definition.get_input(n)) for n, array in enumerate(inputs)}
    waiting = list(getattr(network, "stand_ins", []))  # see plugins.py
    layers = [definition.get_layer(n) for n in range(definition.num_layers)]
    kinds = [network.trt.ILayer.type.fget(layer).name for layer in layers]

    def keep(layer, results):
        for n, result in enumerate(results if isinstance(results, list) else [results]):
            tensor = layer.get_output(n)
            with np.errstate(over="ignore"):
                values[tensor.name] = result = np.asarray(result).astype(types[tensor.dtype])
            assert all(a in (-1, b) for a, b in zip(tensor.shape, result.shape, strict=True)), layer.name

    def run(kind, layer):
        tensors = [layer.get_input(n) for n in range(layer.num_inputs)]
        operands = [None if tensor is None else widen(values[tensor.name]) for tensor in tensors]
        check_bytes(kind, tensors, layer.get_output(0))
        if kind == "CONSTANT":
            return network.constants[layer.name]
        layer.__class__ = getattr(network.trt, LAYERS[kind][0])
        with np.errstate(all="ignore"):
            return LAYERS[kind][1](layer, *operands)

    position = 0
    while position < len(layers):
        while waiting and waiting[0].position == position:
            waiting.pop(0).run(values, types)
        end = position + 1
        if kinds[position] == "TRIP_LIMIT":  # a loop's layers are added together, from this to its outputs
            end = kinds.index("LOOP_OUTPUT", position)
            while kinds[end : end + 1] == ["LOOP_OUTPUT"]:
                end += 1
            loop(network.trt, list(zip(kinds, layers, strict=True))[position:end], values, run, keep)
        else:
            keep(layers[position], run(kinds[position], layers[position]))
        position = end
    return [values[definition.get_output(n).name] for n in range(definition.num_outputs)]


def loop(trt, layers, values, run, keep):
    def operand(layer, n=0):
        return values[layer.get_input(n).name]

    (_, limit), *layers = layers
    limit.__class__ = trt.ITripLimitLayer
    assert (limit.kind.name, operand(limit).dtype, operand(limit).shape) == ("COUNT", np.int32, ())
    carried = {layer: operand(layer) for kind, layer in layers if kind == "RECURRENCE"}
    gathered = {layer: [] for kind, layer in layers if kind == "LOOP_OUTPUT"}
    for trip in range(operand(limit)):
        for kind, layer in layers:
            if kind == "ITERATOR":
                layer.__class__ = trt.IIteratorLayer
                assert not layer.reverse
                keep(layer, operand(layer).take(trip, layer.axis))
            elif kind == "LOOP_OUTPUT":
                gathered[layer].append(operand(layer))
            else:
                keep(layer, carried[layer] if kind == "RECURRENCE" else run(kind, layer))
        carried = {layer: operand(layer, 1) for layer in carried}
    last = {layer.get_output(0).name: value for layer, value in carried.items()}
    for layer, steps in gathered.items():
        layer.__class__ = trt.ILoopOutputLayer
        if layer.kind.name == "LAST_VALUE":
            keep(layer, last[layer.get_input(0).name])
        else:
            assert (layer.kind.name, operand(layer, 1)) == ("CONCATENATE", len(steps))
            keep(layer, np.stack(steps, layer.axis))


def widen(array):
    return array.astype(np.float32) if array.dtype in (DType.F16.numpy, DType.BF16.numpy, *LOW_BIT.values()) else array
