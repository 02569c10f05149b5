"""The tensors that SGLang 0.5.23 computes from a model's weights as it loads them, and then serves with."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def derived_tensors(model: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each one's name, what this rank holds, and what follows from its weights now."""
    for name, module in model.named_modules():
        if hasattr(module, "gemma_weight"):  # A norm that scales by one more than its weight.
            yield f"{name}.gemma_weight", module.gemma_weight, module.weight + 1
        if getattr(module, "w_kc", None) is not None:  # Latent attention decodes with each head's part of kv_b_proj.
            sizes = [module.qk_nope_head_dim, module.v_head_dim]
            keys, values = module.kv_b_proj.weight.unflatten(0, (-1, sum(sizes))).split(sizes, 1)
            yield f"{name}.w_kc", module.w_kc, keys
            yield f"{name}.w_vc", module.w_vc, values.mT
        if name.endswith(".rotary_emb") and getattr(module, "axis_map", None) is not None:
            yield f"{name}.axis_map", module.axis_map, module.axis_map.new_tensor(model.tower.tower.axes)
