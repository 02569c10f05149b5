"""A linear layer's product, in the way that is fastest for its number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_VECTOR = 8  # Floats in an AVX2 register.
_FEW_ROWS = 16
_MANY_ROWS = 256  # From here on, torch's default is as fast as oneDNN.


def suits(x: Tensor, weight: Tensor) -> bool:
    return x.dim() == 2 and 0 < len(x) < _MANY_ROWS and x.dtype == weight.dtype == torch.float32


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. The result may be a transposed view.

    oneDNN copies its second operand into blocks on every call. With few rows that copy of the weight would be a
    quarter of the work, so the operands change places. Packing the weights once would double their memory.
    """
    if (rows := len(x)) > _FEW_ROWS:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    whole = F.pad(x, (0, 0, 0, -rows % _VECTOR)) if rows % _VECTOR else x
    result = torch.ops.mkldnn._linear_pointwise.default(weight, whole, None, "none", [], "").T[:rows]
    return result if bias is None else result + bias
