"""The distributions that tokens were drawn from, where those are not the whole vocabulary at the run's temperature."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Draws:
    """Consecutive tokens of one call, from position `start` of prompt and reply together.

    A plug-in may cut or rebuild a sample, so each holds only where the sample still has its id and log-probability.
    """

    start: int
    temperature: float
    ids: "array[int]"
    logprobs: "array[float]"  # Over the whole vocabulary, as the sample has them.
    # Empty, unless top-p, top-k or greedy decoding left only some ids to draw from: each token's support.
    sizes: "array[int]"
    supports: "array[int]"  # One after another.
    support_logprobs: "array[float]"  # Of each token within its support.

    @classmethod
    def of(
        cls,
        start: int,
        temperature: float,
        ids: Iterable[int],
        logprobs: Iterable[float],
        sizes: Iterable[int] = (),
        supports: Iterable[int] = (),
        support_logprobs: Iterable[float] = (),
    ) -> "Draws":
        cut = array("i", sizes), array("i", supports), array("d", support_logprobs)
        return cls(start, temperature, array("i", ids), array("d", logprobs), *cut)

    def to_json(self) -> dict[str, Any]:
        return {name: value.tolist() if isinstance(value, array) else value for name, value in vars(self).items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Draws":
        return self
