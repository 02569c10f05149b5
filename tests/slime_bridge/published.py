"""For each script in scripts/models, what decides the shape in that model's config.json."""

from benchmarks.shapes import CONFIGS

_SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"


def _config(family, sizes, eps, theta, context, **more):
    own = {"model_type": family, "rms_norm_eps": eps, "rope_theta": theta, "max_position_embeddings": context}
    return own | dict(zip(_SIZES.split(), sizes, strict=True)) | more


_TIED = {"tie_word_embeddings": True}
_LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_QWEN2_5 = _config("qwen2", (36, 2048, 11008, 16, 2, 151936), 1e-6, 1e6, 32768, **_TIED)

# What is left out has its family's default.
PUBLISHED = {
    **{name: CONFIGS[name] for name in ("Qwen3-4B", "Qwen3-30B-A3B", "Qwen3.5-9B", "Qwen3.5-35B-A3B")},
    **{name: CONFIGS[name] for name in ("GLM-4.7-Flash", "gpt-oss-20b")},
    "Qwen3-VL-4B": CONFIGS["Qwen3-VL-4B-Thinking"],
    "Qwen2.5-3B": _QWEN2_5,
    "Qwen2.5-VL-3B": _QWEN2_5 | {"model_type": "qwen2_5_vl", "rope_scaling": {"type": "mrope"}},
    "Llama-3.2-3B": _config("llama", (28, 3072, 8192, 24, 8, 128256), 1e-5, 5e5, 131072, rope_scaling=_LLAMA_3) | _TIED,
    "Mistral-7B": _config("mistral", (32, 4096, 14336, 32, 8, 32768), 1e-5, 1e6, 32768, sliding_window=None),
    "Mixtral-8x7B": _config("mixtral", (32, 4096, 14336, 32, 8, 32000), 1e-5, 1e6, 32768, num_local_experts=8),
    "Qwen3-Next-80B-A3B": _config("qwen3_next", (48, 2048, 5120, 16, 2, 151936), 1e-6, 1e7, 262144, head_dim=256),
    "DeepSeek-V3": _config("deepseek_v3", (61, 7168, 18432, 128, 128, 129280), 1e-6, 1e4, 163840)
    | {"rope_scaling": _YARN | {"factor": 40}},
    "Kimi-K2": _config("kimi_k2", (61, 7168, 18432, 64, 64, 163840), 1e-6, 5e4, 131072)
    | {"first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1}
    | {"routed_scaling_factor": 2.827, "rope_scaling": _YARN | {"factor": 32.0, "beta_fast": 1.0}},
    "GLM-4.5-Air": _config("glm4_moe", (46, 4096, 10944, 96, 8, 151552), 1e-5, 1e6, 131072)
    | {"head_dim": 128, "attention_bias": True},
    "gemma-3-1b": _config("gemma3_text", (26, 1152, 6912, 4, 1, 262144), 1e-6, 1e6, 32768, sliding_window=512),
    "SmolLM3-3B": _config("smollm3", (36, 2048, 11008, 16, 4, 128256), 1e-6, 5e6, 65536, **_TIED),
    "Olmo-3.1-32B": _config("olmo3", (64, 5120, 27648, 40, 8, 100278), 1e-6, 5e5, 65536, sliding_window=4096),
}
