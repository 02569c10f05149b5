"""The module of a gated delta net."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from miles.models.mixers import DeltaNet
from miles.trainer.rank.inputs import Inputs
from miles.trainer.rank.modules import RMSNorm, column_parallel, divided_parameter, row_parallel


class GatedDeltaNet(torch.nn.Module):
    """It works on [tokens, key heads, ...], where each key head has its query, its key and its value heads.

    A recurrence needs all of a sequence, so context-parallel ranks trade tokens for heads, and then back.
    """

    def __init__(self, config: Any, spec: DeltaNet) -> None:
        super().__init__()
        self._spec, self._heads = spec, spec.key_heads // config.tensor_model_parallel_size
        self._group = parallel_state.get_context_parallel_group()
        self.linear_in = column_parallel(config, spec.hidden_size, spec.projected_size)
        self.taps = divided_parameter(config, spec.channels, spec.taps)
        self.log_decay = divided_parameter(config, spec.value_heads, dtype=torch.float32)
        self.step_bias = divided_parameter(config, spec.value_heads)
        self.norm = RMSNorm(config, spec.value_dim, may_add_one=False)
        self.linear_proj = row_parallel(config, spec.value_size)

    def forward(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        assert inputs.recur
        *convolved, gate, strength, step = self._parts(self.linear_in(hidden)[0].squeeze(1))
        decay = -self.log_decay.exp() * F.softplus(step.flatten(1).float() + self.step_bias)
        by_head = torch.cat(convolved, 2), decay.view_as(step), strength.sigmoid()
        result = inputs.recur(self._spec, self._own_taps(), *map(self._for_own_heads, by_head))
        result = self.norm(self._for_own_tokens(result))
        return self.linear_proj((result * F.silu(gate.reshape(result.shape))).view(len(result), 1, -1))[0]

    def _parts(self, projected: Tensor) -> list[Tensor]:
        spec, heads, each = self._spec, self._heads, self._spec.value_heads // self._spec.key_heads
        wide, narrow = [spec.key_dim] * 2 + [each * spec.value_dim] * 2, [each] * 2
        if not spec.interleaved:
            return [x.unflatten(1, (heads, -1)) for x in projected.split([heads * size for size in wide + narrow], 1)]
        first, second = (
            x.unflatten(1, (heads, -1)) for x in projected.split([heads * sum(wide), heads * sum(narrow)], 1)
        )
        return [*first.split(wide, 2), *second.split(narrow, 2)]

    def _own_taps(self) -> Tensor:
        """In the order of this context-parallel rank's channels."""
        keys = self._heads * self._spec.key_dim
        parts = self.taps.split([keys, keys, len(self.taps) - 2 * keys])
        by_head = torch.cat([part.unflatten(0, (self._heads, -1)) for part in parts], 1)
        return by_head.chunk(self._group.size())[self._group.rank()].flatten(0, 1)

    def _for_own_heads(self, x: Tensor) -> Tensor:
        if (ranks := self._group.size()) == 1:
            return x
        return tensor_parallel.all_to_all(self._group, x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1))

    def _for_own_tokens(self, x: Tensor) -> Tensor:
        if (ranks := self._group.size()) == 1:
            return x
        return tensor_parallel.all_to_all(self._group, x).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)
