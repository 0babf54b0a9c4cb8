"""What edgellm relies on in each private name of torch and transformers. After an upgrade, run these first."""

import ast
import inspect
import re
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import tiny
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_or_false
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, LlavaConfig, masking_utils
from transformers.integrations.moe import ExpertsInterface
from transformers.models.qwen3_5 import modeling_qwen3_5

import edgellm
from edgellm.errors import CompilerError, UnsupportedError
from edgellm.frontend.export import export
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.hooks import Hooks
from edgellm.frontend.hf.masks import additive
from edgellm.frontend.hf.scans import Scans
from edgellm.frontend.hf.sparse import Selections

aten = torch.ops.aten


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x, dim):
    """The program, and the size of its input's last axis."""
    program = export(Apply(function), (x,), {}, [{x.ndim - 1: dim}])
    return program, program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[-1]


def test_op_classes_and_mutation():
    assert isinstance(aten.add, compat.OpOverloadPacket)
    assert isinstance(aten.add.Tensor, compat.OpOverload)
    assert [compat.is_mutable(op) for op in (aten.add.Tensor, aten.add_.Tensor, aten.add.out)] == [False, True, True]


def test_views():
    x = torch.zeros(4)
    assert (compat.is_view(x), compat.is_view(x[1:])) == (False, True)


def test_trees():
    tree = {"a": [1, "x"], "b": (2,)}
    assert compat.tree_leaves(tree) == [1, "x", 2]
    paths = [compat.keystr(path) for path, _ in compat.tree_flatten_with_path(tree)[0]]
    assert paths == ["['a'][0]", "['a'][1]", "['b'][0]"]
    assert compat.tree_map_only(int, lambda n: -n, tree) == {"a": [-1, "x"], "b": (-2,)}
    spec = export(Apply(lambda x: {"y": x + 1}), (torch.ones(2),), {}, None).call_spec.out_spec
    assert isinstance(spec, compat.TreeSpec)
    assert spec.unflatten([5]) == {"y": 5}


def test_versions_count_writes_in_place():
    x = torch.zeros(1).add_(1)
    with torch.inference_mode():
        y = torch.zeros(1).add_(1)
    assert (compat.versions([x]), compat.versions([x, y])) == ([1], [1, 0])


def test_tensor_tables_follow_the_module():
    module = nn.BatchNorm1d(2)
    tables = {name: compat.tensor_table(module, name) for name in ("weight", "running_mean")}
    module.double().weight = nn.Parameter(torch.ones(2))
    assert all(table[name] is getattr(module, name) for name, table in tables.items())


def test_buffers_among_torch_compiles_arguments():
    def backend(graph, _):
        found.extend(map(compat.is_buffer, graph.graph.find_nodes(op="placeholder")))
        return graph

    found, module = [], nn.BatchNorm1d(2).eval()
    torch.compile(lambda x: module(x), backend=backend)(torch.ones(1, 2))
    assert sorted(found) == [False] * 3 + [True] * 2


def test_decompositions_of_core_ops():
    table = compat.decompositions(compat.NEAREST_EXACT)
    assert {op.overloadpacket for op in table} == set(compat.NEAREST_EXACT)
    x = torch.arange(3.0).view(1, 1, 3)
    expected = nn.functional.interpolate(x, 7, mode="nearest-exact")
    assert torch.equal(table[compat.NEAREST_EXACT[0].default](x, [7]), expected)


def test_a_symbolic_size_has_an_expression_an_example_bounds_and_guards():
    _, size = exported(lambda x: x + 1 if 3 < x.shape[0] < 20 else x, torch.ones(6), torch.export.Dim.AUTO)
    symbol = compat.expression(size)
    assert compat.expression(2 * size) == 2 * symbol
    assert compat.symbol_example(size, symbol) == 6
    bounds = compat.symbol_bounds(size, symbol)
    assert (bounds.lower, bounds.upper) == (4, 19)
    assert [n for n in range(2, 30) if all(g.subs(symbol, n) for g in compat.size_guards(size))] == [*range(4, 20)]


def test_a_fake_implementation_is_replaced_and_small_sizes_need_no_guard():
    def first_two(x, *_):
        return x.as_strided((2,), (1,))

    with compat.fake_implementation(aten.slice.Tensor, first_two):
        program, size = exported(lambda x: x[1:], torch.ones(6), torch.export.Dim.AUTO)
    assert program.graph.output_node().args[0][0].meta["val"].shape == (2,)
    before = compat.size_guards(size)
    with compat.no_guards_on_small_sizes():
        assert not guard_or_false(size - 4 != 1)
    assert compat.size_guards(size) == before


@pytest.mark.parametrize(
    ("cell", "layer"), [("lstm", nn.LSTM(2, 2)), ("gru", nn.GRU(2, 2)), ("rnn_tanh", nn.RNN(2, 2))]
)
def test_recurrent_layers_look_up_their_ops_at_each_call(cell, layer):
    with compat.patch(compat.RNN_FUNCTIONS, cell, lambda x, *_: (x + 1, x, x)):
        assert layer(torch.zeros(3, 1, 2))[0].eq(1).all()


def test_what_torch_cannot_prove_is_asserted_in_the_graph():
    program, size = exported(
        lambda x: x + 1 if x.shape[0] % 5 != 2 else x, torch.ones(6), torch.export.Dim("n", max=20)
    )
    conditions = [compat.expression(each) for each in compat.runtime_conditions(program.graph)]
    assert [n for n in range(2, 14) if not all(c.subs(compat.expression(size), n) for c in conditions)] == [2, 7, 12]


def test_a_pool_leaves_its_size_free():
    with compat.plain_pool_division():
        _, size = exported(lambda x: nn.functional.avg_pool2d(x, 3, 2), torch.ones(1, 1, 9, 9), torch.export.Dim.AUTO)
    assert all(guard.subs(compat.expression(size), n) for guard in compat.size_guards(size) for n in (9, 10, 11))


def test_only_a_trace_reaches_a_patched_function():
    file = ModuleType("modeling")
    file.step = original = lambda x: x + 1
    with compat.patch_while_tracing(file, "step", lambda x: x + 2):
        assert file.step(torch.zeros(1)) == 1
        program = export(Apply(file.step), (torch.zeros(1),), {}, None)
    assert program.module()(torch.zeros(1)) == 2
    assert file.step is original


def test_a_hook_with_nothing_to_patch_is_an_error():
    for hook in (
        lambda: compat.patch(torch, "gone", print),
        lambda: compat.patch_while_tracing(torch, "gone", print),
        lambda: compat.registered(object, "name", print),
        lambda: compat.select_implementation(Apply(print), "name"),
        lambda: compat.attention_selected(Apply(print), "name"),
    ):
        with pytest.raises(CompilerError, match=r"has no \w+ to hook"):
            hook()


@pytest.mark.parametrize(
    ("file", "name"),
    [(masking_utils, "maybe_pad_block_sequence_ids"), (modeling_qwen3_5, "torch_chunk_gated_delta_rule")],
)
def test_a_function_that_transformers_dropped_is_named(monkeypatch, file, name):
    hooks = Hooks(tiny.model("qwen3.5"))
    monkeypatch.delattr(file, name)
    with pytest.raises(CompilerError, match=f"has no {name} to hook"), hooks.installed():
        pass
    assert "edgellm" not in AttentionInterface()


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("causal_conv1d_fn", Hooks.convolution),
        ("torch_chunk_gated_delta_rule", Hooks.delta_rule),
        ("torch_recurrent_gated_delta_rule", Hooks.delta_rule),
    ],
)
def test_a_hook_takes_the_arguments_of_the_function_that_it_replaces(name, hook):
    ours = list(inspect.signature(hook).parameters)[1:-1]
    assert declared_arguments(modeling_qwen3_5, name)[: len(ours)] == ours


@pytest.mark.parametrize(
    ("model", "name", "hook"),
    [
        ("jamba", "mamba_selective_scan", Scans.by_channel),
        ("mamba2", "mamba2_chunk_scan", Scans.by_head),
        *(("kimi_linear", name, Hooks.delta_rule) for name in compat.DELTA_RULES[1]),
    ],
)
def test_a_scan_takes_the_arguments_of_the_function_that_it_replaces(model, name, hook):
    ours = list(inspect.signature(hook).parameters)[1:-1]
    assert declared_arguments(compat.internal(f"models.{model}.modeling_{model}"), name)[: len(ours)] == ours


def test_a_recurrent_state_that_a_layer_changes_after_the_hook_is_refused():
    cache = TracingCache(8, *[torch.ones(1, dtype=torch.int32, device="meta")] * 3)

    def recur():
        return cache.recur("scan", (2, 4), lambda state, _: (state, state + 1))[1]

    for state in (recur, lambda: torch.stack([recur(), recur()], 1)):
        assert cache.update_recurrent_state(given := state(), 0) is given
    with pytest.raises(UnsupportedError, match="a recurrent layer other than"):
        cache.update_recurrent_state(recur() * 0.5, 0)


def declared_arguments(file, name):
    """From the source, since a decorator may hide them."""
    (function,) = (node for node in ast.parse(inspect.getsource(file)).body if getattr(node, "name", "") == name)
    return [argument.arg for argument in function.args.args]


@pytest.mark.skipif(not hasattr(masking_utils, "create_compression_mask"), reason="indexers share no functions yet")
@pytest.mark.parametrize("past", [0, 5])
def test_the_hooks_of_an_indexer_give_the_mask_of_the_functions_that_they_replace(past):
    file, tokens, budget = compat.internal("models.deepseek_v32.modeling_deepseek_v32"), 3, 4
    cache = DynamicCache()
    cache.update(*[torch.zeros(1, 1, past, 2)] * 2, 0)
    keys, scores, config = torch.randn(1, tokens, 2), torch.randn(1, tokens, past + tokens), tiny.config("qwen3")
    counts = file.create_compression_mask(config, keys, None, cache, layer_idx=0)
    picked = file.select_indexer_tokens(scores, counts, budget)
    assert torch.equal(file.prepare_indexer_keys(keys, counts), keys)

    hooks = Selections(lambda: SimpleNamespace(capacity=past + tokens, past=torch.tensor([past])))
    assert torch.equal(hooks.counts(config, keys), counts)
    causal = torch.arange(past + tokens) <= past + torch.arange(tokens)[:, None]
    with mock.patch("edgellm.frontend.hf.sparse.additive_mask", return_value=additive(causal, keys.dtype)[None, None]):
        for indices in (picked, hooks.pick(scores, counts, budget)):
            expected = file.build_attention_mask_from_topk(config, picked, keys, past + tokens)
            assert torch.equal(hooks.mask(config, indices, keys, past + tokens), expected)


def test_a_model_takes_its_cache_and_returns_it():
    model, cache = tiny.model("qwen3", num_hidden_layers=1), DynamicCache()
    output = model(torch.tensor([[3, 4]]), use_cache=True, **compat.with_cache(model, cache))
    assert compat.returned_cache(output) is cache
    assert cache.get_seq_length() == 2
    assert compat.cache_argument(model.model.layers[0].self_attn) == compat.cache_argument(model)
    with pytest.raises(CompilerError, match="Linear takes its cache under an unknown name"):
        compat.with_cache(model.lm_head, cache)


def test_our_cache_has_each_method_of_the_stock_one_that_a_recurrent_layer_calls():
    source = inspect.getsource(modeling_qwen3_5)
    called = set(re.findall(r"\bcache(?:_params)?\.(\w+)\(", source)) - {"increase_count"}  # not while recording
    assert "update_recurrent_state" in called
    assert called <= vars(TracingCache).keys()


def test_a_model_calls_the_implementations_that_are_registered_and_selected():
    model, called = tiny.model("qwen3-moe", num_hidden_layers=1), []

    def recording(name, answer):
        return lambda *args, **kwargs: (called.append(name), answer(*args))[1]

    compat.select_implementation(model.config, "ours")
    with (
        compat.registered(AttentionMaskInterface, "ours", recording("mask", lambda: None)),
        compat.registered(AttentionInterface, "ours", recording("attention", lambda _, q, *rest: (q, None))),
        compat.registered(ExpertsInterface, "ours", recording("experts", lambda _, x, *rest: x)),
    ):
        model(torch.tensor([[3, 4]]))
    assert called == ["mask", "attention", "experts"]
    assert "ours" not in AttentionInterface()


def test_attention_is_selected_in_one_config_and_for_one_block():
    config = LlavaConfig(attn_implementation="eager")
    with compat.attention_selected(config, "ours"):
        assert (config._attn_implementation, config.text_config._attn_implementation) == ("ours", "eager")
    assert config._attn_implementation == "eager"


def test_the_gate_of_experts():
    experts, x = tiny.model("qwen3-moe", num_hidden_layers=1).model.layers[0].mlp.experts, torch.randn(3, 8)
    assert torch.equal(compat.apply_gate(experts, x), nn.functional.silu(x[:, :4]) * x[:, 4:])


def test_the_norm_after_experts():
    experts = tiny.model("qwen3-moe", num_hidden_layers=1).model.layers[0].mlp.experts
    outputs, chosen = torch.randn(3, 2, 4), torch.arange(6).view(3, 2)
    assert compat.apply_post_norm(experts, outputs, chosen) is outputs
    experts.has_post_expert_norm, experts._apply_post_expert_norm = True, lambda rows, ids: rows * ids[:, None]
    assert torch.equal(compat.apply_post_norm(experts, outputs, chosen), outputs * chosen[..., None])


def test_what_stays_in_float32():
    model = tiny.model("qwen3", num_hidden_layers=1)
    model._keep_in_fp32_modules, model._keep_in_fp32_modules_strict = ["layers.*.mlp"], ["norm"]
    assert compat.float32_patterns(model, torch.float16) == ["layers..*.mlp", "norm"]
    assert compat.float32_patterns(model, torch.bfloat16) == ["norm"]


def test_the_keys_that_a_checkpoint_may_lack_or_add():
    model = tiny.model("gpt2", n_layer=1)
    assert any("attn" in pattern for pattern in compat.ignored_keys(model, "load_unexpected"))
    assert compat.ignored_keys(model, "load_missing") == compat.ignored_keys(model, "save") == []


def test_weights_are_initialized_again():
    model = tiny.model("qwen3", num_hidden_layers=1)
    model.model.norm.weight = nn.Parameter(torch.zeros(64))
    compat.initialize_again(model)
    assert torch.equal(model.model.norm.weight, torch.ones(64))


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "transformers")):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr


def test_the_frontend_touches_private_names_only_through_compat():
    root = Path(edgellm.__file__).parent / "frontend"
    files = (path for path in root.rglob("*.py") if path != Path(compat.__file__))
    found = {name for path in files for name in private_names(path) if name[0] == "_" and name[-1] != "_"}
    allowed = {"_asdict", "_replace", "_codebook"}  # a named tuple's, and a tensor's name in Qwen3-TTS checkpoints
    assert {name for name in found - allowed if not name.startswith("_keys_to_ignore_on_")} == set()


def test_processors_are_found_by_name_with_nothing_imported():
    name = compat.image_processor_name("idefics3").removesuffix("Pil")
    assert (compat.processor_name("idefics3"), name) == ("Idefics3Processor", "Idefics3ImageProcessor")
    assert compat.class_path(f"{name}Pil") == f"transformers.models.idefics3.image_processing_pil_idefics3.{name}Pil"
    assert compat.class_path("NoSuchProcessor") is None


def test_a_modelling_files_checks_can_be_left_out():
    with compat.without_checks([modeling_qwen3_5]):
        modeling_qwen3_5.torch_compilable_check(False, "unmet")
    with pytest.raises(ValueError, match="unmet"):
        modeling_qwen3_5.torch_compilable_check(False, "unmet")
