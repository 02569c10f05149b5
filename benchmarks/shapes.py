"""Published models' config.json, for plans and benchmarks that need their shapes and not their weights."""

_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "eos_token_id": 151645,
}
_UNTIED = {"tie_word_embeddings": False}
_EXPERTS = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

_QWEN3_5 = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "rms_norm_eps": 1e-6,
    "eos_token_id": 248044,
}
_QWEN3_5_EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_GLM_4_7_FLASH = {
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "max_position_embeddings": 202752,
    "rope_theta": 1000000,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": [154820, 154827, 154829],
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
    "eos_token_id": 200002,
}
_QWEN3_VL_TOWER = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 2560,
    "patch_size": 16,
    "deepstack_visual_indexes": [5, 11, 17],
}
QWEN3_VL_PROCESSOR = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, "patch_size": 16, "merge_size": 2}


def qwen3_vl(text, tower):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    own = {"model_type": "qwen3_vl_text", "max_position_embeddings": 262144, "rope_theta": 5e6, "rope_scaling": rope}
    outer = {"model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"], "image_token_id": 151655}
    return outer | {"text_config": text | own, "vision_config": tower, "tie_word_embeddings": True}


def _qwen3(hidden, mlp, layers, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return _QWEN3 | sizes


def _qwen3_5(family, architecture, hidden, layers, kv_heads, feed_forward):
    """Without `vision_config`: their recipes and benchmarks are on text."""
    text = {
        "model_type": f"{family}_text",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_key_value_heads": kv_heads,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
    }
    outer = {"model_type": family, "architectures": [f"{architecture}ForConditionalGeneration"]}
    return outer | {"text_config": _QWEN3_5 | text | feed_forward, "tie_word_embeddings": True}


CONFIGS = {
    "Qwen3-0.6B": _qwen3(1024, 3072, 28, 16),
    "Qwen3-4B": _qwen3(2560, 9728, 36, 32),
    "Qwen3-8B": _qwen3(4096, 12288, 36, 32) | _UNTIED,
    "Qwen3-32B": _qwen3(5120, 25600, 64, 64) | _UNTIED,
    "Qwen3-30B-A3B": _qwen3(2048, 6144, 48, 32) | _UNTIED | _EXPERTS,
    "Qwen3.5-4B": _qwen3_5("qwen3_5", "Qwen3_5", 2560, 32, 4, {"intermediate_size": 9216}),
    "Qwen3.5-9B": _qwen3_5("qwen3_5", "Qwen3_5", 4096, 32, 4, {"intermediate_size": 12288}) | _UNTIED,
    "Qwen3.5-35B-A3B": _qwen3_5("qwen3_5_moe", "Qwen3_5Moe", 2048, 40, 2, _QWEN3_5_EXPERTS) | _UNTIED,
    "Qwen3-VL-4B-Thinking": qwen3_vl(_qwen3(2560, 9728, 36, 32), _QWEN3_VL_TOWER),
    "GLM-4.7-Flash": _GLM_4_7_FLASH,
    "gpt-oss-20b": _GPT_OSS_20B,
}
