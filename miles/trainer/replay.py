"""Makes a model's routers choose the experts that the engine chose. Their weights are still the trainer's own."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from miles.trainer.micro_batch import UNROUTED


def replay_routing(layers: torch.nn.ModuleList) -> None:
    for layer in layers.children():
        replay = _Replay()
        layer.get_submodule("mlp.router").router_replay = replay  # type: ignore[assignment]
        layer.register_forward_pre_hook(replay.before_layer, with_kwargs=True)


class _Replay:
    """Stands in for Megatron's `RouterReplay`, whose global queues depend on the order of the passes.

    This reads the layer's own arguments, which a recomputation repeats.
    """

    _experts: Tensor

    def before_layer(self, layer: Any, _: Any, arguments: dict[str, Any]) -> None:
        experts = arguments["packed_seq_params"].inputs.experts[:, layer.layer_number - 1]
        parts = experts.chunk(parallel_state.get_tensor_model_parallel_world_size())
        self._experts = parts[parallel_state.get_tensor_model_parallel_rank()].long()

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: Any, group_topk: Any, choose: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        experts = vars(self).pop("_experts")
        experts = torch.where(experts == UNROUTED, choose(scores, topk, groups, group_topk)[1], experts)
        return scores.gather(1, experts), experts
