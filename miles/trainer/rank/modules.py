"""What the layers' modules are built from: norms, linear layers and parameters, tagged as Megatron needs them."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from miles.models.feed_forwards import Dense
from miles.trainer.rank import operators
from miles.trainer.rank.inputs import Inputs


class RMSNorm(torch.nn.Module):
    """An RMS norm. Megatron's own refuses sequence parallelism, which needs only a tag on the weight."""

    def __init__(self, config: Any, hidden_size: int, may_add_one: bool = True, **_: Any) -> None:
        super().__init__()
        self._kernels, self._eps = config.kernels, config.layernorm_epsilon
        self._adds_one = may_add_one and config.norms_add_one
        self.weight = whole_parameter(config, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.with_residual(x, None)[0]

    def with_residual(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of their sum, and the sum."""
        return operators.Norm.apply(self._kernels, x, residual, self.weight, self._eps, self._adds_one)


class NoNorm(torch.nn.Identity):
    """What stands where a family has no norm."""

    def with_residual(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return total, total


class WholeLinear(torch.nn.Module):
    """A linear layer that each tensor-parallel rank applies to its own tokens. It answers as Megatron's do."""

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self._kernels, self.weight = config.kernels, whole_parameter(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return operators.Linear.apply(self._kernels, hidden.squeeze(1), self.weight).unsqueeze(1), None


class DenseMLP(torch.nn.Module):
    """A layer's dense feed-forward, or its shared expert. The gate and the up projection are stacked."""

    def __init__(self, config: Any, spec: Dense) -> None:
        super().__init__()
        self._kernels, self._activation = config.kernels, spec.activation
        self.linear_fc1 = column_parallel(config, config.hidden_size, 2 * spec.units, spec.bias)
        self.linear_fc2 = row_parallel(config, spec.units, spec.bias)

    def forward(self, hidden: Tensor, _: Inputs) -> Tensor:
        return self.linear_fc2(operators.SwiGLU.apply(self._kernels, self.linear_fc1(hidden)[0], self._activation))[0]


def column_parallel(config: Any, inputs: int, outputs: int, bias: bool = False) -> torch.nn.Module:
    """From this rank's tokens, to all tokens' outputs that are divided among the tensor-parallel ranks."""
    return tensor_parallel.ColumnParallelLinear(inputs, outputs, bias=bias, **_common(config))


def row_parallel(config: Any, inputs: int, bias: bool = False) -> torch.nn.Module:
    """From such inputs back to the hidden state."""
    return tensor_parallel.RowParallelLinear(
        inputs, config.hidden_size, bias=bias, input_is_parallel=True, skip_bias_add=False, **_common(config)
    )


def whole_parameter(config: Any, *shape: int) -> torch.nn.Parameter:
    """One that each tensor-parallel rank uses on its own tokens or heads, so that their gradients are summed.

    Weight decay spares a parameter with one dimension.
    """
    parameter = torch.nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=config.device))
    vars(parameter).update(sequence_parallel=config.sequence_parallel)
    return parameter


def divided_parameter(config: Any, *shape: int, split: int = 0, dtype: torch.dtype | None = None) -> torch.nn.Parameter:
    """This tensor-parallel rank's part of one with this shape."""
    own = [size // config.tensor_model_parallel_size if axis == split else size for axis, size in enumerate(shape)]
    parameter = torch.nn.Parameter(torch.zeros(own, dtype=dtype or config.params_dtype, device=config.device))
    tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, split, 1)
    return parameter


def _common(config: Any) -> dict[str, Any]:
    group = parallel_state.get_tensor_model_parallel_group()
    return {"config": config, "init_method": config.init_method, "tp_group": group}
