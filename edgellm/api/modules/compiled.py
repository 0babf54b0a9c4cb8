"""A compiled plain module."""

from __future__ import annotations

import copy
import logging
import operator
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgellm import bundle
from edgellm.api.modules.build import finish
from edgellm.api.modules.executable import Executable, stored_constants
from edgellm.api.modules.fallback import SplitModule, split
from edgellm.api.modules.foreign import as_tensor
from edgellm.api.modules.network import Arrays
from edgellm.api.modules.program import Bound, Program, placed
from edgellm.api.modules.weights import LiveWeights, snapshot
from edgellm.base.artifacts import Artifacts, cache_folder
from edgellm.base.options import DEVICES, Options, check_choice, check_freeze
from edgellm.bundle.signature import Signature, rebuild
from edgellm.errors import EdgeLLMError
from edgellm.frontend.hf import compat
from edgellm.frontend.plain import Traced, export_module, trace_module
from edgellm.frontend.trees import leaves_by_path
from edgellm.ir import Module, Value
from edgellm.lowering.destination import Destination
from edgellm.runtime.cpu import from_numpy, to_numpy

Fetch = Callable[[], list[Tensor]]  # gives the weights that are not frozen as they are now, in the graph's order


class CompiledModule:
    """Made by `edgellm.compile` and `edgellm.load`. Call it as the module was called."""

    def __init__(
        self,
        manifest: bundle.Manifest,
        module: Module,
        weights: Fetch,
        device: str,
        artifacts: Artifacts,
        unflatten: Callable[[list[Any]], Any] | None = None,
        constants: Callable[[], Arrays] | None = None,
    ) -> None:
        check_choice("device", device, DEVICES)
        self.manifest, self.module, self.device = manifest, module, device
        self.signature = Signature(**manifest.signature)
        self._executable = Executable(module, self.signature, artifacts, constants)
        self.program = Program(self._executable, device)
        self._unflatten = unflatten or partial(rebuild, self.signature.structure)
        self._fetch, self._weights = weights, LiveWeights(self.program)
        self._lock = threading.Lock()
        self.fallbacks: list[str] = []  # nothing is left to PyTorch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, signature = self.program, self.signature
        given = signature.bind(args, kwargs, program.paths, leaves_by_path)
        tensors = [as_tensor(x, path, signature) for path, x in zip(program.paths, given, strict=True)]
        if self.manifest.dtype:
            tensors = [_as_float(self.manifest.dtype, x) for x in tensors]
        shapes = program.shapes_of(tensors)
        with self._lock, program.counting_memory(shapes.sizes):
            program.start()  # with no GPU, this refuses before a weight is moved
            results = program(tensors, self._bind(), shapes, home := program.home_of(tensors))
        if given and not any(isinstance(x, Tensor) for x in given) and home.type == "cpu":
            results = [to_numpy(x) if isinstance(x, Tensor) else x for x in results]
        return self._unflatten(results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bundle, with the weights as they are now, or as they were frozen."""
        with self._lock, bundle.replacing(Path(path)) as folder:
            read = self._reader()
            bundle.write_weights(folder, list(self.module.inputs("weight").values()), lambda value: [read(value)])
            bundle.write_description(folder, self.manifest, self.module)
            self._executable.artifacts.copy_used(folder)

    def start(self) -> None:
        """Put the engine on its device, if it is not there yet."""
        with self._lock:
            self.program.start()

    def close(self) -> None:
        """Free the engine and the copies of weights now. A later call loads them again."""
        with self._lock:
            self.program.close()
            self._weights.release()

    def _bind(self) -> Bound:
        return self._weights.bind(self._fetch())

    def _reader(self) -> Callable[[Value], NDArray[Any]]:
        """Gives each weight as a call would read it."""
        live = dict(zip(self._executable.weights, self._fetch(), strict=True))
        frozen = self._executable.constants() if self._executable.constants else {}
        return lambda v: snapshot(v, self._weights.latest(v.name, live[v.name])) if v.name in live else frozen[v.name]


class LoadedModule(CompiledModule):
    """Its weights come from a bundle, and are held only on its device."""

    def __init__(self, stored: bundle.Bundle, manifest: bundle.Manifest, device: str) -> None:
        module = stored.module()
        constants = stored_constants(stored, module) if manifest.frozen else None
        kept = cache(constants) if constants and device == "cpu" else constants  # the reference reads them at each call
        super().__init__(manifest, module, list, device, stored.artifacts(), constants=kept)
        self._bundle = stored
        self._placed: dict[str, Tensor] = {}
        self._bound: Bound | None = None

    def start(self) -> None:
        """Put the engine and the weights on their device, if they are not there yet."""
        smallest = {name: low for name, (low, _, _) in self.program.graph.ranges.items()}
        with self._lock, self.program.counting_memory(smallest):
            self.program.start()
            self._bind()

    def close(self) -> None:
        """Free the engine and the weights that no call changes. A later call loads them again."""
        with self._lock:
            self.program.close()
            self._bound = None
            self._placed = {name: x for name, x in self._placed.items() if name in self.signature.written_weights}

    def _bind(self) -> Bound:
        if self._bound is None:
            for name, value in self._executable.weights.items():
                if name not in self._placed:
                    with torch.inference_mode(False):  # or a later call outside it could not write to a buffer
                        x = placed(from_numpy(self._read(value)), self.program.device)
                        self._placed[name] = x.clone() if name in self.signature.written_weights else x
            self._bound = self.program.bind(self._placed)
        return self._bound

    def _reader(self) -> Callable[[Value], NDArray[Any]]:
        return lambda v: snapshot(v, self._placed[v.name]) if v.name in self._placed else self._read(v)

    def _read(self, value: Value) -> NDArray[Any]:
        return self._bundle.weights([value])[value.name]


def _as_float(dtype: str, x: Tensor) -> Tensor:
    return x.to(getattr(torch, dtype)) if x.is_floating_point() else x


def split_examples(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tensor, a sequence of positional arguments, or a mapping of named ones."""
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return (tuple(examples) if isinstance(examples, tuple | list) else (examples,)), {}


def compile_module(
    module: object, examples: Any, shapes: Any, where: Destination, options: Options, fallback: bool, freeze: bool
) -> CompiledModule | SplitModule:
    if not isinstance(module, nn.Module):
        raise EdgeLLMError(f"example_inputs goes with a torch.nn.Module, not a {type(module).__name__}.")
    if Options(options.dtype, kernels=options.kernels, link=options.link) != options:
        raise EdgeLLMError("Only dtype, kernels and link apply to a plain module. Give its sizes in dynamic_shapes.")
    check_freeze(freeze, fallback)
    if options.link == "plugin":
        where.tensorrt.require_plugins()
    (args, kwargs), dtype = split_examples(examples), options.dtype
    typed = module
    if dtype:
        typed = copy.deepcopy(module).to(getattr(torch, dtype))
        args, kwargs = compat.tree_map_only(Tensor, partial(_as_float, dtype), (args, kwargs))
    program = export_module(typed, args, kwargs, shapes)
    if fallback and (parts := split(typed, program, where)) is not None:
        if dtype:
            raise EdgeLLMError("With ops left to PyTorch, convert the module and its inputs yourself, and omit dtype.")
        return parts
    traced = trace_module(typed, program, args, kwargs)
    if dtype and traced.signature.written_inputs:
        raise EdgeLLMError(
            "This module changes its inputs in place, so dtype cannot convert them. Convert them yourself."
        )
    artifacts, name = Artifacts([cache_folder()]), type(module).__name__
    written = traced.signature.written_weights
    fixed = [v for v in traced.module.inputs("weight").values() if freeze and v.name not in written]
    constants = {value.name: snapshot(value, traced.tensors[value.name]) for value in fixed}
    passes = finish(traced.module, typed, where, artifacts, constants)
    manifest = bundle.Manifest(
        "",
        name,
        where.target.name,
        dtype or "",
        engines=where.engines,
        passes=passes,
        signature=asdict(traced.signature),
        frozen=freeze,
    )
    logging.getLogger("edgellm").info(manifest.engine_note)
    weights = _fetcher(module, traced, [name for name in traced.module.inputs("weight") if name not in constants])
    frozen = constants.copy if freeze else None
    return CompiledModule(manifest, traced.module, weights, where.device, artifacts, traced.results.unflatten, frozen)


def _fetcher(module: nn.Module, traced: Traced, names: list[str]) -> Fetch:
    owners: list[Any] = []
    tables: list[Mapping[str, Any]] = []
    leaves = [name.rpartition(".")[2] for name in names]
    for name, leaf in zip(names, leaves, strict=True):
        if name in traced.constants:
            owners.append(SimpleNamespace(**{leaf: traced.tensors[name]}))
            tables.append(vars(owners[-1]))
        else:
            owners.append(module.get_submodule(name.rpartition(".")[0]))
            tables.append(compat.tensor_table(owners[-1], leaf))

    def fetch() -> list[Tensor]:
        try:
            return list(map(operator.getitem, tables, leaves))
        except KeyError:  # one is now another kind of attribute, as after pruning
            return list(map(getattr, owners, leaves))

    return fetch
