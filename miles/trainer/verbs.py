"""What an algorithm may ask of the trainer.

The driver calls `train`, `save_model` and `publish`. For `train`, every rank runs the same `Step` over
`Verbs`, so a step costs the driver one call however many passes it makes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from miles.trainer.micro_batch import RankBatch, Update

if TYPE_CHECKING:
    from torch import Tensor

Arrays = Mapping[str, "Tensor"]  # By name, each with an entry for each scored token.


class Loss(Protocol):
    """From a model's outputs and a micro-batch's arrays to named sums. That of "loss" is minimised."""

    sums: Sequence[str]  # The names that are added up over tokens, micro-batches and ranks.
    weighted: Collection[str]  # Those of them that are in proportion to the gradient.
    needs_entropy: bool  # As one more array, "entropy", which has a gradient.

    def __call__(self, outputs: Tensor, arrays: Arrays, /) -> Arrays: ...


class Verbs(Protocol):
    """The trainer during one step. Each tensor here covers the whole step, and is the same on every rank.

    If a step comes in parts, its function runs on each. Gradients and sums then add up, and the last part applies them.
    """

    models: Collection[str]  # The names of `TrainerSpec.roles`.
    lengths: Tensor  # The batch's, on the device.

    def array(self, name: str) -> Tensor:
        """One of the datums' named arrays, of which each replica was sent only its own part."""

    def forward(self, model: str, updates: Sequence[Update]) -> Tensor:
        """A log-probability or a value for each scored token, and 0 for those outside these updates."""

    def forward_backward(self, model: str, update: Update, loss: Loss, known: Arrays) -> dict[str, float]:
        """Sets the model's gradient, and gives the sums. The loss gets its part of `known` over the datums' arrays."""

    def optim_step(self, model: str) -> None:
        """Applies the gradient, if it is finite."""


Step = Callable[[Verbs, RankBatch], dict[str, float]]  # Gives its metrics.
