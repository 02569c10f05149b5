"""One projection of all of a rank's experts. Its caller works the backward pass, so autograd does not know it."""

from typing import Any

import torch
from torch import Tensor

from miles.trainer.rank.modules import divided_parameter
from miles.trainer.rank.operators import main_grad


class ExpertLinear(torch.nn.Module):
    """`weight` is [experts, outputs, inputs], and `split` the axis of it that tensor parallelism divides.

    Rows come sorted by expert, and `ends` has the end of each one's. An adapter may add its factors.
    """

    def __init__(self, config: Any, *shape: int, split: int, bias: bool = False) -> None:
        super().__init__()
        self._kernels, self.weight = config.kernels, divided_parameter(config, *shape, split=split)
        self.bias = divided_parameter(config, shape[0] * shape[1]) if bias else None  # Flat, so that decay spares it.
        for each in self.parameters():  # With expert parallelism, Megatron reduces them among the experts' replicas.
            vars(each).update(allreduce=config.expert_model_parallel_size == 1)
        self.lora_scale = 0.0

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        result = self._kernels.grouped_product(rows, self.weight.mT, ends)
        if self.bias is not None:
            self._kernels.add_grouped_biases(result, self.bias.view(len(ends), -1), ends)
        if self.lora_scale:
            result += self._kernels.grouped_product(self._narrowed(rows, ends), self._factors[1].mT, ends)
        return result

    def add_gradients(self, grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor | None:
        """To those of its parameters that are trained. What it gives is for `input_gradient`."""
        kernels = self._kernels
        if self.lora_scale:
            a, b = self._factors
            narrow_grad = kernels.grouped_product(grad, b, ends).mul_(self.lora_scale)
            kernels.add_grouped_product(main_grad(b), grad, self._narrowed(rows, ends), ends)
            kernels.add_grouped_product(main_grad(a), narrow_grad, rows, ends)
            return narrow_grad
        if self.weight.requires_grad:
            kernels.add_grouped_product(main_grad(self.weight), grad, rows, ends)
        if self.bias is not None and self.bias.requires_grad:
            kernels.add_grouped_product(
                main_grad(self.bias).view(len(ends), -1, 1), grad, grad.new_ones(len(grad), 1), ends
            )
        return None

    def input_gradient(self, grad: Tensor, narrow_grad: Tensor | None, ends: Tensor) -> Tensor:
        result = self._kernels.grouped_product(grad, self.weight, ends)
        if narrow_grad is not None:
            result += self._kernels.grouped_product(narrow_grad, self._factors[0], ends)
        return result

    @property
    def _factors(self) -> tuple[Tensor, Tensor]:
        return self.get_parameter("lora_a"), self.get_parameter("lora_b")

    def _narrowed(self, rows: Tensor, ends: Tensor) -> Tensor:
        return self._kernels.grouped_product(rows, self._factors[0].mT, ends).mul_(self.lora_scale)
