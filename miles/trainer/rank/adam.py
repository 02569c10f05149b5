"""The inner optimizer that Megatron's drives: torch's fused AdamW kernel, on the device or on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from miles.config.training import OptimConfig


@dataclass(frozen=True)
class AdamState:
    """A parameter's master weights and moments, in float32."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Adam:
    """AdamW. With `optim.cpu_offload` its parameters are the model's own, and it keeps their master weights."""

    def __init__(self, param_groups: list[dict[str, Any]], config: OptimConfig) -> None:
        self.param_groups = param_groups
        self.updates = 0
        self._config = config
        self._states: dict[Tensor, AdamState] = {}

    def state(self, parameter: Tensor) -> AdamState:
        """Made on first use, so that a start does not pay for it."""
        if parameter not in self._states:
            weight = parameter.detach()
            if self._config.cpu_offload:
                weight = weight.to("cpu", torch.float32, copy=True)
            self._states[parameter] = AdamState(weight, torch.zeros_like(weight), torch.zeros_like(weight))
        return self._states[parameter]

    def allocate(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state(parameter)

    def moments(self) -> Iterator[Tensor]:
        for state in self._states.values():
            yield from (state.exp_avg, state.exp_avg_sq)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = group["params"]
            if self._config.cpu_offload:
                for parameter in parameters:
                    self._update(group, [self.state(parameter)], [parameter.decoupled_grad.cpu()])
                    parameter.copy_(self.state(parameter).weight)
            elif parameters:
                self._update(group, [self.state(p) for p in parameters], [p.grad for p in parameters])
        self.updates += 1

    def _update(self, group: dict[str, Any], states: list[AdamState], grads: list[Tensor]) -> None:
        steps = torch.full((len(states),), self.updates, dtype=torch.float32, device=grads[0].device)
        adamw(
            [state.weight for state in states],
            grads,
            [state.exp_avg for state in states],
            [state.exp_avg_sq for state in states],
            [],
            list(steps),
            fused=True,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=self._config.eps,
            maximize=False,
        )
