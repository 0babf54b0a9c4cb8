"""Tiny models with weights large and uneven enough that a wrong mask, position or norm shows."""

import copy

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BASE = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
HYBRID = {
    **BASE,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {
    **BASE,
    "pad_token_id": 0,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 12,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 211,
}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 32}
CONFIGS = {
    "llama3": (
        "llama",
        {
            **BASE,
            "rope_parameters": {
                **SCALED,
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
        },
    ),
    "yarn": ("llama", {**BASE, "rope_parameters": {**SCALED, "rope_type": "yarn", "factor": 32.0}}),
    "qwen2": ("qwen2", {**BASE, "hidden_size": 224, "num_attention_heads": 14}),
    "qwen3": ("qwen3", {**BASE, "head_dim": 32, "tie_word_embeddings": True}),
    "gpt2": (
        "gpt2",
        {"vocab_size": 211, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": None, "eos_token_id": None},
    ),
    "gemma4": (
        "gemma4_text",
        {
            **GEMMA,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "gemma4-shared": (
        "gemma4_text",
        {
            **GEMMA,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3-moe": ("qwen3_moe", {**BASE, **EXPERTS, "head_dim": 16, "norm_topk_prob": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 32}),
}

# Apart from CONFIGS, which many tests go through.
RECURRENT = {
    "nemotron-h": (
        "nemotron_h",
        {
            **{name: value for name, value in BASE.items() if name != "num_hidden_layers"},
            **{"hybrid_override_pattern": "M*-M", "head_dim": 16},
            **{"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 2},
        },
    ),
    "jamba": (
        "jamba",
        {**BASE, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    ),
    "mamba2": (
        "mamba2",
        {**BASE, "num_hidden_layers": 1, "num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 2},
    ),
    "kimi": (
        "kimi_linear",
        {
            **{**BASE, "num_key_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]},
            **{"mlp_layer_types": ["dense"] * 2, "linear_num_heads": 4, "linear_head_dim": 16, "kv_lora_rank": 32},
            **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16},
        },
    ),
    "qwen4": (  # with n-gram embeddings, a dilated convolution, and an indexer over groups of tokens
        "qwen4_exp_text",
        {
            **{**HYBRID, **EXPERTS, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
            **{"shared_expert_intermediate_size": 32, "hc_count": 2, "hc_lowrank": 16},
            **{"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "eos_token_id": 6, "indexer_compress_ratio": 4},
            **{"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 12},
        },
    ),
}


def config(name, **changes):
    model_type, settings = (CONFIGS | RECURRENT)[name]
    return AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))


def model(name, attn_implementation="eager", **changes):
    torch.manual_seed(0)
    return roughen(AutoModelForCausalLM.from_config(config(name, **changes), attn_implementation=attn_implementation))


@torch.no_grad()
def roughen(made):
    for name, parameter in made.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            parameter.uniform_(-4, 0)  # slow decay, so that old state still counts
        else:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return made.eval()


def prompt(length, seed=0, vocabulary=211):
    return np.random.default_rng(seed).integers(3, vocabulary, length).tolist()


@torch.no_grad()
def logits(made, ids):
    ids = torch.tensor([ids], device=made.device)
    return made(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].float().cpu().numpy()


def error(out, expected):
    out, expected = (np.asarray(x).astype(np.float64) for x in (out, expected))
    assert out.shape == expected.shape
    return np.linalg.norm(out - expected) / max(np.linalg.norm(expected), 1e-30)


def tokenizer():
    """One token for each byte, so that any text fits and a wide character spans several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({character: n for n, character in enumerate(alphabet)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    return PreTrainedTokenizerFast(tokenizer_object=made, chat_template=template)
