"""Small random models, with a tokenizer whose words are numbers."""

from pathlib import Path
from typing import Any

_SHAPE = {
    "vocab_size": 32,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "eos_token_id": 2,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", "tie_word_embeddings": False},
    "experts": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
}


def write_model(folder: Path, kind: str, noise: float = 0.0, **changes: Any) -> Path:
    """By default it has 16M parameters, enough for an offload to be measured. They are exact in bfloat16.

    `noise` moves the norms' weights off 1, where they would hide a mistake.
    """
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    config = AutoConfig.for_model(**_SHAPE | _FAMILIES[kind] | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += noise * (parameter.ndim == 1) * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)
    return folder
