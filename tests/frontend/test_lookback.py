"""Contracts of the hooks for layers that keep recent tokens: compressed caches, and modules with a short memory."""

import itertools
from types import SimpleNamespace

import pytest
import tiny
import torch
from shrink import tiny_config
from transformers import AutoModelForCausalLM, masking_utils

import edgellm
from edgellm.errors import UnsupportedError
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.compression import Groups
from edgellm.frontend.hf.lookback import looking_back
from edgellm.frontend.hf.sparse import Selections
from edgellm.ops import recent_tokens

SHARED = pytest.mark.skipif(not hasattr(masking_utils, "create_compression_mask"), reason="no shared functions yet")
LENGTH, CUTS = 23, (0, 1, 2, 11, 12, 22, 23)


def steps():
    """(start, end, a cache that computes real values), for a text that is fed in uneven steps."""
    states = {}

    def recent(name, x, kept):
        state = states.get(name, x.new_zeros(1, kept, x.shape[2]))
        window, states[name] = recent_tokens.reference(x, state, torch.tensor([x.shape[1]]))
        return window

    for start, end in itertools.pairwise(CUTS):
        past, spare = torch.tensor([start]), TracingCache.SPARE_GROUPS
        yield start, end, SimpleNamespace(past=past, capacity=LENGTH, recent=recent, SPARE_GROUPS=spare)


def hooks_of(model, cache):
    file = compat.internal(f"models.{model}.modeling_{model}")
    return file, Groups(Selections(lambda: cache)).hooks(file)


@SHARED
@pytest.mark.parametrize(("model", "more"), [("qwen4", {}), ("deepseek_v4", {"overlap_groups": 1})])
def test_each_complete_group_has_the_tokens_that_transformers_gives_it(model, more):
    states = torch.randn(1, LENGTH, 3)
    for start, end, cache in steps():
        file, hooks = hooks_of(model, cache)
        expected, _ = file.prepare_compression_groups(states, torch.arange(LENGTH + 1)[None], group_size=4, **more)
        ours, _ = hooks["prepare_compression_groups"](states[:, start:end], None, group_size=4, tail="name", **more)
        assert torch.equal(ours[:, : end // 4 - start // 4], expected[:, start // 4 : end // 4])
    assert ("select_compression_indices" in hooks) == (model == "qwen4")


@SHARED
@pytest.mark.parametrize("budget", [8, 20])
def test_each_token_sees_the_groups_and_the_tail_that_transformers_picks(budget):
    scores, causal = torch.randn(1, LENGTH, 7), torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    for start, end, cache in steps():
        file, hooks = hooks_of("qwen4", cache)
        theirs = file.select_compression_indices(scores, torch.arange(LENGTH + 1)[None], budget, group_size=4)
        counts = hooks["create_compression_mask"](None, scores[:, start:end])
        ours = hooks["select_compression_indices"](scores[:, start:end], counts, budget, group_size=4)
        assert 0 <= ours.min() <= ours.max() < LENGTH
        seen, expected = (masking_utils.build_selection_mask(each, LENGTH) for each in (ours, theirs))
        assert torch.equal(seen & causal[start:end], expected[:, start:end])
    with pytest.raises(UnsupportedError, match="leaves out the newest tokens"):
        hooks["select_compression_indices"](scores, counts, budget, group_size=4, include_tail=False)


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["qwen4_exp_text", "zaya"])
def test_a_module_with_a_short_memory_gives_in_steps_what_it_gives_for_a_whole_text(model_type):
    model = AutoModelForCausalLM.from_config(tiny_config(model_type))
    module = next(filter(compat.lookback, model.modules()))
    ends = torch.randint(211, (1, LENGTH)).index_fill(1, torch.tensor([10, 17]), model.config.eos_token_id)
    x = torch.randn(1, LENGTH, 64) if model_type == "zaya" else ends
    expected = compat.tree_leaves(module(x, None))
    with looking_back(model):
        for start, end, cache in steps():
            ours = compat.tree_leaves(module(x[:, start:end], cache))
            torch.testing.assert_close(ours, [each[:, start:end] for each in expected])


def test_a_layer_that_stores_its_tokens_and_does_not_read_them_back_is_refused():
    def store(layer, args, kwargs):
        kwargs[compat.cache_argument(layer)].update_conv_state(kwargs["hidden_states"].mT, 0, conv_kernel_size=2)

    model = tiny.model("qwen3", num_hidden_layers=1)
    model.model.layers[0].self_attn.register_forward_pre_hook(store, with_kwargs=True)
    with pytest.raises(UnsupportedError, match=r"outside the cache's own methods in model\.layers\.0"):
        edgellm.compile(model, "sm110", device="cpu", max_context=16)
