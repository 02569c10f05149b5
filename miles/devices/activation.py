"""The gate of a feed-forward, in a form that one kernel computes for every family."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Activation:
    """`g * sigmoid(slope * g + cubic * g**3) * (up + offset)`, where the gate `g` and `abs(up)` stop at `limit`."""

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float | None = None


SILU = Activation()
# With tanh, since (1 + tanh(x)) / 2 is sigmoid(2 * x).
GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
