"""Checks Megatron's shape flags against the model's own config."""

import math
import re
from collections.abc import Iterator
from typing import Any

import miles
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account


def shape_problems(account: Account, model: str) -> Iterator[str]:
    given = {name: account[name] for name, (verdict, _) in account.verdicts.items() if verdict is Verdict.CHECKED}
    if not given:
        return
    from transformers import AutoConfig

    try:
        expected = _shape(AutoConfig.from_pretrained(miles.model_folder(model), trust_remote_code=False))
    except Exception as error:  # transformers has no common base for the errors of the hub, the file and its checks.
        yield f"--hf-checkpoint {model}: its config cannot be read. Check the path.\n{error}"
        return
    if frequency := "".join(given.get("--moe-layer-freq", [])):
        given["--moe-layer-freq"] = _layers_with_experts(frequency, expected["--num-layers"])
    for name, value in given.items():
        if not (value == (wanted := expected[name]) or _is_close(value, wanted)):
            said = name if value is True else f"{name} {frequency if name == '--moe-layer-freq' else value}"
            found = f"has {wanted}" if wanted else "does not have that"
            yield f"{said} does not match {model}, which {found}. Check --hf-checkpoint, or remove the flag."


def _is_close(value: Any, wanted: Any) -> bool:
    return isinstance(value, float) and wanted is not None and math.isclose(value, wanted, rel_tol=1e-6)


def _layers_with_experts(frequency: str, layers: int) -> str:
    """Megatron takes a period, or a Python expression for a list of ones and zeros, such as `[0]*1+[1]*47`."""
    if frequency.isdecimal():
        return "experts in every layer" if int(frequency) == 1 else frequency
    terms = re.findall(r"\[([1,]+)\]\)?(?:\*(\d+))?", frequency)
    ones = sum(items.count("1") * int(times or 1) for items, times in terms)
    return "experts in every layer" if ones == layers and not re.search(r"[\[,]0", frequency) else frequency


def _shape(whole: Any) -> dict[str, Any]:
    config = whole.get_text_config()
    family, heads = config.model_type, config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    return {
        "--num-layers": config.num_hidden_layers,
        "--hidden-size": config.hidden_size,
        "--ffn-hidden-size": getattr(config, "intermediate_size", None),
        "--num-attention-heads": heads,
        "--group-query-attention": True,
        "--num-query-groups": config.num_key_value_heads or heads,
        "--kv-channels": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "--vocab-size": config.vocab_size,
        "--swiglu": getattr(config, "hidden_act", None) == "silu",
        "--normalization": "RMSNorm",
        "--norm-epsilon": config.rms_norm_eps,
        "--position-embedding-type": "rope",
        "--use-rotary-position-embeddings": True,
        "--rotary-base": rope["rope_theta"],
        "--rotary-percent": rope.get("partial_rotary_factor") or 1.0,
        "--use-rope-scaling": rope["rope_type"] != "default",
        "--rotary-scaling-factor": rope.get("factor", 1.0),
        "--disable-bias-linear": not getattr(config, "mlp_bias", False),
        "--add-qkv-bias": family == "qwen2" or getattr(config, "attention_bias", False),
        "--qk-layernorm": family.startswith("qwen3"),
        "--untie-embeddings-and-output-weights": not whole.tie_word_embeddings,
        "--num-experts": experts,
        "--moe-ffn-hidden-size": experts
        and (getattr(config, "moe_intermediate_size", None) or config.intermediate_size),
        "--moe-router-topk": getattr(config, "num_experts_per_tok", None),
        "--moe-router-score-function": experts and ("sigmoid" if hasattr(config, "n_routed_experts") else "softmax"),
        "--moe-router-pre-softmax": experts and not getattr(config, "norm_topk_prob", True),
        "--moe-layer-freq": experts and "experts in every layer",
    }
