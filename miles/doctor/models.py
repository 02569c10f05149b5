"""Small random models, with a tokenizer whose words are numbers."""

import contextlib
import copy
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SHAPE: dict[str, Any] = {
    "vocab_size": 32,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN3_5 = {
    "head_dim": 256,
    "attn_output_gate": True,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# Families with kernels of their own. Their heads have the published models' sizes.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5": _QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 256},
    "glm4_moe_lite": {
        "model_type": "glm4_moe_lite",
        "num_key_value_heads": 4,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "topk_method": "noaux_tc",
        "rms_norm_eps": 1e-6,  # transformers 5.19 has this in the two inner norms, whatever the config says.
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 64,
        "intermediate_size": 512,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
    },
}
_KINDS: dict[str, dict[str, Any]] = FAMILIES | {
    "dense": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": False},
    "experts": _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True},
}


def has_experts(kind: str) -> bool:
    return "num_experts_per_tok" in _KINDS[kind]


@contextlib.contextmanager
def without_fla() -> Iterator[None]:
    """Load a model's class inside. If transformers 5.19 finds fla-core then, it calls its kernels even on a CPU."""
    loaded = sys.modules.get("fla")
    sys.modules["fla"] = None  # type: ignore[assignment]  # Importing it then raises ImportError.
    try:
        yield
    finally:
        del sys.modules["fla"]
        sys.modules.update({"fla": loaded} if loaded else {})


def write_model(folder: Path, kind: str, noise: float = 0.0, **changes: Any) -> Path:
    """By default the dense one has 16M parameters, enough for an offload to be measured. They are exact in bfloat16.

    `noise` moves norms, biases and sinks off the constants that would hide a mistake.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    settings = _SHAPE | _KINDS[kind] | changes
    torch.manual_seed(0)
    with without_fla():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(settings)), dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        # A bias that dwarfs the embeddings makes all values alike, and attention's gradient a difference of roundings.
        tensor += noise * (0.1 if name.endswith("bias") else tensor.ndim == 1) * torch.randn_like(tensor)
        if name.endswith("A_log"):  # A fresh delta net forgets within a token or two, which would hide a lost state.
            tensor.uniform_(-5, -1)
    model.bfloat16().save_pretrained(folder)
    config = (
        folder / "config.json"
    )  # transformers leaves out keys that SGLang reads, such as `full_attention_interval`.
    config.write_text(json.dumps(settings | json.loads(config.read_text()), indent=2))
    _write_tokenizer(folder, settings["vocab_size"])
    return folder


def _write_tokenizer(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(i): i for i in range(size)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)
