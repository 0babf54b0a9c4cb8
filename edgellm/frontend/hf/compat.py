"""The private names of torch and transformers that edgellm uses. A release of either may change them.

tests/frontend/test_compat.py holds a contract for each. This file imports no transformers, which is slow to import and
which a plain module does not need: callers pass its objects in.
"""

from __future__ import annotations

import importlib
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from edgellm.errors import CompilerError

__all__ = [
    "OpOverload",
    "OpOverloadPacket",
    "TreeSpec",
    "keystr",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map_only",
]

Hook = Callable[..., Any]
_aten = torch.ops.aten
NEWEST_TESTED = {"torch": (2, 13), "transformers": (5, 27)}


class ContractError(CompilerError):
    """torch or transformers no longer does what edgellm relies on. No model is at fault."""

    def __init__(self, what: str, package: str = "transformers") -> None:
        super().__init__(
            f"{package} {_version(package)} has changed something that edgellm relies on: {what}. {way_back(package)}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return CompilerError, self.args


def _version(package: str) -> str:
    return str(importlib.import_module(package).__version__)


def release(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _version(package))[:2]))


def is_untested(package: str) -> bool:
    return release(package) > NEWEST_TESTED[package]


def way_back(package: str) -> str:
    major, minor = NEWEST_TESTED[package]
    return (
        f"The newest tested release of {package} is {major}.{minor}: run "
        f'`pip install "{package}=={major}.{minor}.*"`, or upgrade edgellm.'
    )


def _require(owner: Any, name: str) -> Any:
    """Setting a name that has gone would succeed, and do nothing."""
    if not hasattr(owner, name):
        where = getattr(owner, "__name__", type(owner).__name__)
        in_torch = isinstance(owner, ModuleType) and where.partition(".")[0] == "torch"
        raise ContractError(f"{where} has no {name} to hook", "torch" if in_torch else "transformers")
    return getattr(owner, name)


def patch(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    """Replaces an attribute for the length of a block."""
    _require(owner, name)
    return mock.patch.object(owner, name, value)


def patch_while_tracing(owner: Any, name: str, hook: Hook) -> AbstractContextManager[Any]:
    """Replaces a function of tensors. The change is global, so another thread's real tensors reach the original."""
    original = _require(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        traced = any(isinstance(x, Tensor) and is_traced(x) for x in (*args, *kwargs.values()))
        return (hook if traced else original)(*args, **kwargs)

    return patch(owner, name, either)


# torch

NEAREST_EXACT = (_aten._upsample_nearest_exact1d, _aten._upsample_nearest_exact2d, _aten._upsample_nearest_exact3d)
RNN_FUNCTIONS = torch._VF  # where nn.RNN, nn.GRU and nn.LSTM look up their ops


def is_traced(tensor: Tensor) -> bool:
    """torch.export runs a model on subclasses of Tensor, which have no values."""
    return type(tensor) not in (Tensor, nn.Parameter)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often torch has seen each written in place. It keeps no count for a tensor made in inference mode."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return [0 if x.is_inference() else x._version for x in tensors]


def tensor_table(module: nn.Module, name: str) -> Mapping[str, Any]:
    """The dict in which a module keeps this parameter or buffer. It is far quicker to read than the attribute."""
    return module._parameters if name in module._parameters else module._buffers


def is_buffer(placeholder: fx.Node) -> bool:
    """Whether torch.compile took this argument of its graph from a module's buffers."""
    return "member='_buffers'" in repr(getattr(placeholder, "_dynamo_source", None))


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_mutable(op: OpOverload) -> bool:
    return bool(op._schema.is_mutable)


def decompositions(ops: Iterable[Any]) -> Mapping[Any, Hook]:
    """torch's own, including those of core ops, which torch.export does not offer."""
    return torch._decomp.get_decompositions(list(ops))


def runtime_conditions(graph: fx.Graph) -> list[Any]:
    """The example value of each condition that an exported graph asserts as it runs."""
    checks = graph.find_nodes(op="call_function", target=_aten._assert_scalar.default)
    return [node.args[0].meta.get("val") for node in checks if isinstance(node.args[0], fx.Node)]


def expression(number: Any) -> Any:
    """Of a SymInt, a SymFloat or a SymBool, in sympy."""
    return number.node.expr


def size_guards(size: torch.SymInt) -> list[Any]:
    """All that the trace which made `size` took for granted about its sizes, in sympy."""
    environment = size.node.shape_env
    return [environment.replace(guard.expr) for guard in environment.guards]


def symbol_example(size: torch.SymInt, symbol: Any) -> int:
    """What a symbol of `size` was in the example inputs."""
    return int(size.node.shape_env.backed_var_to_val[symbol])


def symbol_bounds(size: torch.SymInt, symbol: Any) -> Any:
    """The `lower` and `upper` bounds that torch inferred for a symbol of `size`."""
    return size.node.shape_env.var_to_range[symbol]


def fake_implementation(op: OpOverload, function: Hook) -> AbstractContextManager[Any]:
    """Replaces what gives an ATen op's result during a trace, for the length of a block."""
    table = importlib.import_module("torch._subclasses.fake_impls").op_implementations_dict
    return mock.patch.dict(table, {op: lambda mode, op, *args, **kwargs: function(*args, **kwargs)})


def no_guards_on_small_sizes() -> AbstractContextManager[Any]:
    """torch's own ops then take their general path, where they would ask whether a size is 0 or 1."""
    patched: AbstractContextManager[Any] = importlib.import_module("torch.fx.experimental._config").patch(
        backed_size_oblivious=True
    )
    return patched


def plain_pool_division() -> AbstractContextManager[Any]:
    """torch 2.11 sizes a pool by a floor division that branches on the remainder, and so would fix a size's parity."""
    return patch(importlib.import_module("torch._meta_registrations"), "div_rtn", operator.floordiv)


# transformers

# Each pair is one rule, for many tokens and for one.
DELTA_RULES = (
    ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
)


def internal(module: str, name: str = "") -> Any:
    """A module that transformers does not export, or a name in it."""
    try:
        found = importlib.import_module(f"transformers.{module}")
    except ImportError as error:
        raise ContractError(f"it has no module {module}") from error
    return _require(found, name) if name else found


def cache_argument(module: nn.Module) -> str | None:
    """What a model or a layer calls its cache, if it takes one. Models and layers once had different names for it."""
    arguments = inspect.signature(module.forward).parameters
    return next((name for name in ("cache", "past_key_values", "cache_params") if name in arguments), None)


def with_cache(module: nn.Module, cache: Any) -> dict[str, Any]:
    """The keyword argument that gives a cache to a module which is known to take one."""
    if (name := cache_argument(module)) is None:
        raise ContractError(f"{type(module).__name__} takes its cache under an unknown name")
    return {name: cache}


def returned_cache(output: Any) -> Any:
    return output["cache"] if "cache" in output else _require(output, "past_key_values")


def lookback(module: Any) -> int:
    """How many earlier tokens a module reads, if it caches them in a way of its own. It takes (inputs, cache, ...)."""
    if hasattr(module, "ngram_size") and hasattr(module, "context_len"):  # an embedding of hashed n-grams
        return int(module.context_len)
    if hasattr(module, "v_proj_delayed"):  # convolved queries and keys, and values from the token before
        return max(int(_require(module, "conv_kernel_size")), 1)
    return 0


def registered(interface: Any, name: str, hook: Hook) -> AbstractContextManager[Any]:
    """As `interface.register`, which cannot be undone."""
    _require(interface, "_global_mapping")
    return mock.patch.dict(interface._global_mapping, {name: hook})


def select_implementation(config: Any, name: str) -> None:
    """Of attention, masks and experts, for good. The public setters check the name against what a model declares."""
    for attribute in ("_attn_implementation", "_experts_implementation"):
        _require(config, attribute)
        setattr(config, attribute, name)


def expect_unused(model: Any, patterns: Iterable[str]) -> None:
    """Stored tensors that match one of `patterns` are no sign of a wrong config."""
    _require(model, name := "_keys_to_ignore_on_load_unexpected")
    setattr(model, name, {*(getattr(model, name) or ()), *patterns})


def attention_selected(config: Any, name: str) -> AbstractContextManager[Any]:
    """For the length of a block, and not in the configs inside this one."""
    return patch(config, "_attn_implementation_internal", name)


@contextmanager
def patch_functions(files: Iterable[ModuleType], hooks: Mapping[str, Hook]) -> Iterator[None]:
    """Modelling files each hold their own copy of such functions. A file that has one of them must have them all."""
    with ExitStack() as stack:
        for file in files:
            if not hooks.keys().isdisjoint(vars(file)):
                for name, hook in hooks.items():
                    stack.enter_context(patch_while_tracing(file, name, hook))
        yield


@contextmanager
def without_checks(files: Iterable[ModuleType]) -> Iterator[None]:
    """Modelling files check that images have as many rows as tokens. A trace has a row for every token."""
    with ExitStack() as stack:
        for file in (file for file in files if "torch_compilable_check" in vars(file)):
            stack.enter_context(patch(file, "torch_compilable_check", lambda *_, **__: None))
        yield


def class_path(name: str) -> str | None:
    """Where transformers defines a class that it exports, with nothing imported."""
    module = _require(importlib.import_module("transformers"), "_class_to_module").get(name)
    return module and f"transformers.{module}.{name}"


def processor_name(model_type: str) -> str | None:
    name: str | None = internal("models.auto.processing_auto", "PROCESSOR_MAPPING_NAMES").get(model_type)
    return name


def image_processor_name(model_type: str) -> str:
    """Of any one backend. It is empty if there is none."""
    names = internal("models.auto.image_processing_auto", "IMAGE_PROCESSOR_MAPPING_NAMES").get(model_type, {})
    return next(filter(None, names.values()), "")


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """The model's own activation, between the two projections of its experts."""
    gated: Tensor = _require(experts, "_apply_gate")(gate_up)
    return gated


def apply_post_norm(experts: Any, outputs: Tensor, chosen: Tensor) -> Tensor:
    """The norm that some experts have after their second projection. outputs[T, K, width] are those of chosen[T, K]."""
    if not getattr(experts, "has_post_expert_norm", False):
        return outputs
    normed: Tensor = _require(experts, "_apply_post_expert_norm")(outputs.flatten(0, 1), chosen.flatten())
    return normed.view(outputs.shape)


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Regular expressions for the tensors that `from_pretrained` keeps in float32 when it loads in `dtype`."""
    return [pattern.replace("*", ".*") for pattern in _require(model, "_get_dtype_plan")(dtype)]


def ignored_keys(model: Any, when: Literal["load_missing", "load_unexpected", "save"]) -> list[str]:
    """The tensors that transformers does not mind missing or finding in a checkpoint, or does not save."""
    return list(_require(model, f"_keys_to_ignore_on_{when}") or ())


def initialize_again(model: Any) -> None:
    """`initialize_weights` skips each module that it has seen."""
    for module in model.modules():
        module._is_hf_initialized = False
    _require(model, "initialize_weights")()
