"""A loaded TensorRT engine. Unless frozen, its weights are inputs, so one engine serves every layer of a group."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from edgellm.base.artifacts import Artifacts
from edgellm.base.targets import Target
from edgellm.errors import DeviceError, OutOfMemoryError
from edgellm.ir import Graph
from edgellm.ir.ops import in_place
from edgellm.lowering.build import Standalone, engine_key, input_name, output_name
from edgellm.lowering.library import TensorRT
from edgellm.lowering.worker import build_apart
from edgellm.plugins.binding import register
from edgellm.runtime.gpu.runtime_cache import RuntimeCache

_SHARED = (-1,)  # in place of sizes, for the context that takes any


class Engine:
    def __init__(
        self, network: Graph, tensorrt: TensorRT, target: Target, artifacts: Artifacts, frozen: Standalone | None = None
    ) -> None:
        self.network, self.tensorrt = network, tensorrt
        self.key = engine_key(network, tensorrt, target, frozen)
        build = partial(build_apart, network, tensorrt, target, True, frozen)
        inputs = [input_name(n) for n, value in enumerate(network.inputs) if not frozen or value.role != "weight"]
        outputs = [None if n in in_place(network) else output_name(n) for n in range(len(network.outputs))]
        self._names = [*inputs, *outputs]
        self._varying = [(input_name(n), value) for n, value in enumerate(network.inputs) if value.type.symbols]
        # TensorRT's loop waits on the host for a trip count that varies, which no capture allows.
        self.capturable = all(isinstance(node[0].shape[0], int) for node in network.nodes if node.op == "rnn")
        # A captured graph may read a context's memory, so each shape keeps a context of its own.
        self._contexts: dict[tuple[int, ...], Any] = {}
        self._finished: set[tuple[int, ...]] = set()
        if any(node.op == "kernel" for node in network.nodes):
            register(tensorrt.api)
        self._configs: dict[bool, Any] = {}
        self._runtime_cache = RuntimeCache(self.key, artifacts)
        with tensorrt.lock:
            tensorrt.take_errors()
            self._runtime = tensorrt.api.Runtime(tensorrt.logger)
            self._engine = self._runtime.deserialize_cuda_engine(artifacts.get(self.key, "engine", build))
            if self._engine is None:  # built for another GPU of this architecture, or another platform
                if isinstance(error := self._failure("load"), OutOfMemoryError):
                    raise error
                self._engine = self._runtime.deserialize_cuda_engine(artifacts.rebuild(self.key, "engine", build))
            self._require(self._engine is not None, "load")
        self.workspace_size: int = self._engine.device_memory_size_v2

    def has_run(self, sizes: dict[str, int]) -> bool:
        return self._key(sizes) in self._finished

    def enqueue(
        self, sizes: dict[str, int], addresses: Sequence[int], workspace: int, stream: int, shared: bool = False
    ) -> None:
        """`addresses` are those of the inputs and then the outputs.

        With `shared` it runs in one context that serves any sizes, so no graph of that run may be kept.
        """
        key = _SHARED if shared else self._key(sizes)
        with self.tensorrt.lock:
            new = key not in self._contexts
            context = self._make_context(shared) if new else self._contexts[key]
            if new or shared:
                context.set_device_memory(workspace, self.workspace_size)
                for name, value in self._varying:
                    self._require(context.set_input_shape(name, value.type.concrete(sizes)), "size")
                self._contexts[key] = context  # only now, or an interrupt would leave one with no shapes
            for tensor, address in zip(self._names, addresses, strict=True):
                self._require(tensor is None or context.set_tensor_address(tensor, address), "bind")
            self._require(context.execute_async_v3(stream), "run")
            self._finished.add(key)
            if new and self.tensorrt.is_rtx:
                self._runtime_cache.save(key)

    def close(self) -> None:
        self._contexts.clear()
        self._configs.clear()
        self._engine = self._runtime = None

    def _key(self, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(sizes[name] for name in self.network.ranges)

    def _make_context(self, shared: bool) -> Any:
        managed = self.tensorrt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        config = self._rtx_config(managed, shared) if self.tensorrt.is_rtx else managed
        context = self._engine.create_execution_context(config)
        self._require(context is not None, "prepare")
        return context

    def _rtx_config(self, allocation: Any, lazy: bool) -> Any:
        """TensorRT-RTX finishes its kernels here. Left lazy, it would start on slow ones, which a graph would keep."""
        if lazy not in self._configs:
            config = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(allocation)
            strategies = self.tensorrt.api.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategies.LAZY if lazy else strategies.EAGER
            self._runtime_cache.attach(config)
            self._configs[lazy] = config
        return self._configs[lazy]

    def _require(self, succeeded: bool, verb: str) -> None:
        if not succeeded:
            raise self._failure(verb)

    def _failure(self, verb: str) -> DeviceError:
        reason = self.tensorrt.take_errors()
        kind = OutOfMemoryError if re.search("out.?of.?memory", reason, re.IGNORECASE) else DeviceError
        return kind(f"{self.tensorrt.name} could not {verb} the engine {self.network.name}: {reason}")
