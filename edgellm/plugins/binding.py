"""The plugin and its creator. Their bases belong to whichever TensorRT is installed, so functions make them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from edgellm.errors import DeviceError
from edgellm.ir import DType
from edgellm.ir.sizes import SIZE_OPERATIONS, as_line, compute
from edgellm.plugins.call import KernelCall

NAME, VERSION, NAMESPACE = "EdgeLLMKernel", "1", ""
FIELDS = ("call", "cubin")


def trt_type(trt: Any, dtype: DType) -> Any:
    names = {DType.F32: "FLOAT", DType.F16: "HALF", DType.BF16: "BF16"}
    return getattr(trt.DataType, names.get(dtype, dtype.value.upper()))


@cache
def plugin_class(trt: Any) -> Any:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime)

    class KernelPlugin(*bases):  # type: ignore[misc]
        def __init__(self, call: KernelCall) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.num_outputs, self.call = len(call.outputs), call

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return KernelPlugin(self.call)

        def attach_to_context(self, resources: Any) -> Any:
            self.call.load()  # now, since loading is not allowed while a graph is being captured
            return self.clone()

        def get_output_data_types(self, input_types: Any) -> list[Any]:
            return [trt_type(trt, output.dtype) for output in self.call.outputs]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
            def join(name: str, a: Any, b: Any) -> Any:
                return builder.operation(getattr(trt.DimensionOperation, SIZE_OPERATIONS[name]), a, b)

            symbols: dict[str, Any] = {}
            for known, given in zip(self.call.inputs, inputs, strict=True):
                for axis, line in enumerate(map(as_line, known.shape)):
                    if line and line[0] not in symbols:
                        scaled = join("add", given[axis], builder.constant(-line[2])) if line[2] else given[axis]
                        symbols[line[0]] = (
                            scaled if line[1] == 1 else join("floordiv", scaled, builder.constant(line[1]))
                        )
            shapes = (output.shape for output in self.call.outputs)
            return [trt.DimsExprs([compute(n, builder.constant, symbols.__getitem__, join) for n in s]) for s in shapes]

        def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
            wanted, offered = [*self.call.inputs, *self.call.outputs][position], tensors[position].desc
            return bool(offered.format == trt.TensorFormat.LINEAR and offered.type == trt_type(trt, wanted.dtype))

        def get_aliased_input(self, output: int) -> int:
            return self.call.aliased_input(output)

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Any) -> int:
            return sum(self.call.workspace(self.call.sizes([each.max for each in inputs])))

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            """The kernel was specialised when it was chosen, and `enqueue` reads the sizes that vary."""

        on_shape_change = configure_plugin

        def set_tactic(self, tactic: int) -> None:
            """There is one."""

        def get_fields_to_serialize(self) -> Any:
            # A field only points at its data, which must outlive the call.
            self._data = [np.frombuffer(data, np.int8) for data in (self.call.to_json(), self.call.cubin)]
            pairs = zip(FIELDS, self._data, strict=True)
            self._fields = [trt.PluginField(name, data, trt.PluginFieldType.INT8) for name, data in pairs]
            return trt.PluginFieldCollection(self._fields)

        def enqueue(
            self,
            given: Sequence[Any],
            made: Any,
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            self.call.enqueue(self.call.sizes([each.dims for each in given]), inputs, outputs, workspace, stream)

    return KernelPlugin


def require_whole_fields(trt: Any) -> None:
    """Bindings that were built before NumPy 2 give a field's first element over and over under it."""
    probe = np.arange(4, dtype=np.int8)
    if bytes(trt.PluginField("probe", probe, trt.PluginFieldType.INT8).data) != probe.tobytes():
        raise DeviceError(
            f"This TensorRT's bindings garble a plugin's data under NumPy {np.__version__}. Run "
            '`pip install "numpy<2"`, or leave link at "auto".'
        )


@cache
def register(trt: Any) -> Any:
    """Lets this TensorRT restore the plugin from an engine. The cache keeps the creator alive."""
    require_whole_fields(trt)

    class KernelCreator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self._fields = [trt.PluginField(name, np.array([], np.int8), trt.PluginFieldType.INT8) for name in FIELDS]
            self.field_names = trt.PluginFieldCollection(self._fields)

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            data = {field.name: bytes(field.data) for field in fields}
            return plugin_class(trt)(KernelCall.from_json(data["call"], data["cubin"]))

    creator = KernelCreator()
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise DeviceError(f"TensorRT already has a plugin named {NAME}. Is edgellm loaded twice?")
    return creator
