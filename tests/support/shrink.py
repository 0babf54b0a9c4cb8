"""Makes any transformers config tiny, keeping each kind of layer that its defaults have."""

from transformers import AutoConfig

VOCABULARY, LAYERS = 211, 2
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input shape_vocab_size pronunciation_vocab_size "
    "encoder_hash_byte_group_vocab unpadded_vocab_size ngram_vocab_size_base codebook_size audio_vocab_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length model_max_length",
    96: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size d_inner dff dim_ff feed_forward_size mlp_dim",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim attention_hidden_size "
    "hidden_size_global lru_width out_hidden_size input_embedding_size output_embedding_size backbone_hidden_size "
    "ple_embed_dim ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels input_size mamba_d_ssm "
    "vision_output_dim projector_input_dim projector_output_dim shape_embed_dim pronunciation_embed_dim "
    "text_hidden_size codebook_dim adapter_in_dim adapter_out_dim adapter_input_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank global_head_dim router_hidden_size "
    "base_channels",
    24: "qk_head_dim",
    16: "head_dim d_head dim_head kv_channels attention_head_size qk_nope_head_dim v_head_dim swa_head_dim "
    "index_head_dim index_n_heads linear_head_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input "
    "laurel_rank hc_lowrank adapter_rank query_pre_attn_scalar mamba_d_state ssm_state_size state_size",
    12: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size "
    "local_attention index_topk",
    8: "qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts floor_scale",
    4: "num_attention_heads decoder_attention_heads encoder_attention_heads n_head n_heads num_heads attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads "
    "linear_num_value_heads zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads swa_num_key_value_heads n_group "
    "encoder_layers num_encoder_layers depth num_blocks conf_num_hidden_layers num_global_layers num_layers_per_stack",
    1: "topk_group first_k_dense_replace num_dense_layers",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "num_query_groups")

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_SHARED = {
    **{"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    **{"attention_head_dim": 32, "attention_hidden_size": 128},
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_ASSISTANT = {
    "text_config": {
        **{"hidden_size": 64, "intermediate_size": 96, "vocab_size": VOCABULARY, "num_hidden_layers": 2},
        **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    }
}
_MROPE = ("cosmos3_edge", "glm4v", "glm_ocr", "paddleocr_vl", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni")
# With few heads, many groups score exactly 0 after the ReLU, and PyTorch's own choice among them is arbitrary.
_INDEXER = {
    **{"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    **{"indexer_budget": 16, "indexer_compress_ratio": 4},
}
_NGRAMS = {"ple_layer_ids": [2], "eos_token_id": 172}  # the survey's longer text has that token twice
_IMAGE_TOKEN = {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 1}}


def _mrope(*section, **more):
    return {"rope_parameters": _ROPE | {"mrope_section": list(section), **more}}


# What the table cannot know: sizes that must agree with others, and defaults that build no model or hide a feature.
CHANGES = {
    **{f"{name}_text": _mrope(2, 3, 3) for name in _MROPE},
    **{key: {"embed_dim": 64, "layers": 2} for key in ("kosmos_2_text_model", "kosmos_2_5_text_model")},
    **{key: {"vision_feature_layer": [1, 0]} for key in ("molmo2_adapter", "molmo3_adapter")},
    **{key: {"vision_start_token_id": 1} for key in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    "bailing_hybrid": {"num_expert_group": 2, "num_experts_per_token": 2},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "chameleon": _IMAGE_TOKEN,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 10},
        "index_topk": 5,
    },
    "dory": {
        **{"num_hidden_layers": 6, "n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"head_dim": 24},
    "emu3": _IMAGE_TOKEN,
    "ernie4_5_vl_moe_text": _mrope(3, 3, 2) | {"moe_intermediate_size": [32, 16]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": {
        **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
        **{"num_kv_shared_layers": 2, "intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    },
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "glm4v_moe_text": _mrope(2, 1, 1, partial_rotary_factor=0.5),
    "glm5_next_text": {"index_kpool": 4},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[1, 0]], "spatial_target_layers": [1]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 8, "moe_topk": 2},
    "hunyuan_vl_text": _mrope(2, 2, 2, 2) | {"head_dim": 16},
    "hy_v4_vl_text": _mrope(2, 1, 1),
    "kolibri1_1": {
        **{"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["indexed_attention"] * 2]},
        **{"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "index_num_heads": 4},
        **{"index_pool_size": 32, "index_compression": 4, "index_num_local_tokens": 4, "index_num_sink_tokens": 2},
        "num_key_value_heads": 1,
    },
    "lfm2": {"num_hidden_layers": 2, "full_attn_idxs": [1], "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "mimi": {"codebook_size": 256},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "perception_lm": {"vision_config": {"model_type": "timm_wrapper", "model_args": {"embed_dim": 64}}},
    "qwen4_exp_text": _INDEXER | _NGRAMS,
    "qwen4_moe_text": _INDEXER | _NGRAMS,
    "qwen4_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p5": {"sliding_window": 12, "num_sliding_attention_heads": 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED | {"mamba_dt_rank": 4},
    "zamba2": _SHARED | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 2]},
}


def tiny_config(model_type):
    return AutoConfig.for_model(**_shrink(AutoConfig.for_model(model_type).to_dict()) | {"model_type": model_type})


def _shrink(settings):
    depth = next((settings[key] for key in DEPTHS if isinstance(settings.get(key), int)), None)
    lists = {key: value for key, value in settings.items() if isinstance(value, list) and len(value) == depth}
    kinds = {repr([value[n] for value in lists.values()]): n for n in reversed(range(depth or 0))}
    kept = sorted({*kinds.values(), *range(min(LAYERS, depth or 0))})[:6]
    heads = next((settings[key] for key in ("num_attention_heads", "n_head", "n_heads") if key in settings), None)
    small = {}
    for key, value in settings.items():
        whole = isinstance(value, int) and not isinstance(value, bool) and value > 0
        if key == "per_layer_config" and value:
            value = {str(n): _shrink(own) for n, old in enumerate(kept) if (own := value.get(f"{old:02}"))}
        elif isinstance(value, dict) and key.endswith("_config"):
            value = _shrink(value)
        elif key in lists:
            value = [min(value[n], SIZES[key]) if key in SIZES else value[n] for n in kept]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            value = value if isinstance(value, int) and value < 3 else 2
        elif whole and key in DEPTHS:
            value = len(kept)
        elif whole and key in KV_HEADS:
            value = 4 if value == heads else min(value, 2)
        elif whole:
            value = min(value, SIZES.get(key, value))
        small[key] = value
    if "is_decoder" in small:
        small["is_decoder"] = True
    if "qk_rope_head_dim" in small and small.get("head_dim") and settings["head_dim"] == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small | CHANGES.get(small.get("model_type"), {})
