"""The config.json of a tiny model of each family. One with `architectures` is written as it stands here, which is in
the form that its makers publish. Windows are shorter than the tests' sequences."""

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}
_QWEN3_5 = _DELTA_NET | {
    "attn_output_gate": True,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 48}
_SIGMOID = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "rope_theta": 1e4,
}
_LATENT = _SIGMOID | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "topk_method": "noaux_tc",
}
_DEEPSEEK = _LATENT | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "rope_scaling": _YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}

TINY = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_vl_text": {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [7, 5, 4]},
    },
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 3, 3]}},
    "qwen3_5_text": _QWEN3_5 | {"architectures": ["Qwen3_5ForCausalLM"]},
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED | {"architectures": ["Qwen3_5MoeForCausalLM"]},
    "qwen3_next": _DELTA_NET
    | _SHARED
    | {"architectures": ["Qwen3NextForCausalLM"], "partial_rotary_factor": 0.25, "rope_theta": 1e4},
    "deepseek_v3": _DEEPSEEK | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
    "kimi_k2": _DEEPSEEK | {"num_nextn_predict_layers": 0},
    "glm4_moe": _SIGMOID
    | {
        "architectures": ["Glm4MoeForCausalLM"],
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
    },
    "glm4_moe_lite": _LATENT | {"architectures": ["Glm4MoeLiteForCausalLM"], "v_head_dim": 24, "rms_norm_eps": 1e-5},
    "gpt_oss": _WINDOWED
    | {
        "architectures": ["GptOssForCausalLM"],
        "intermediate_size": 64,  # As wide as the model, as the real ones are, so that no shape shows a transpose.
        "head_dim": 16,
        "attention_bias": True,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 0.5,  # Low enough to be reached.
        "rope_theta": 1.5e5,
        "rope_scaling": _YARN | {"rope_type": "yarn", "truncate": False},
    },
    "gemma3_text": {
        "architectures": ["Gemma3ForCausalLM"],
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 6,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 1e3,
        "rope_theta": 1e5,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "smollm3": {
        "architectures": ["SmolLM3ForCausalLM"],
        "no_rope_layers": [1, 0],
        "rope_theta": 1e4,
        "tie_word_embeddings": True,
    },
    "olmo3": _WINDOWED
    | {
        "architectures": ["Olmo3ForCausalLM"],
        "rope_theta": 5e5,
        "rope_scaling": _YARN | {"rope_type": "yarn", "attention_factor": 1.2},
    },
}

IMAGE_PAD = 48
_QWEN_VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
        "patch_size": 4,
        "deepstack_visual_indexes": [],
    },
    "tie_word_embeddings": False,
    "image_token_id": IMAGE_PAD,
}
_DEEP = _QWEN_VISION["vision_config"] | {"depth": 3, "deepstack_visual_indexes": [0, 1]}
_WINDOWS = {key: _DEEP[key] for key in ("hidden_size", "intermediate_size", "num_heads", "out_hidden_size")} | {
    "depth": 3,
    "patch_size": 4,
    "window_size": 16,
    "fullatt_block_indexes": [1],
}
_TILES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILES |= {"image_size": 16, "patch_size": 4}
_SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
    "vision_use_head": False,
}
# Each family's text model, and what surrounds it.
VISION = {
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION | {"architectures": ["Qwen3_5ForConditionalGeneration"]}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_VISION | {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_VISION | {"vision_config": _DEEP}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_VISION | {"vision_config": _WINDOWS}),
    "idefics3": ("llama", {"vision_config": _TILES, "image_token_id": IMAGE_PAD, "pad_token_id": 0}),
    "gemma3": (
        "gemma3_text",
        {"architectures": ["Gemma3ForConditionalGeneration"], "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    ),
}
