"""The experts that an engine chose, for the trainer to choose again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Routing:
    """Row `i` of `experts` has every layer's choices for `tokens[i]`.

    It keeps the tokens because a plug-in may cut or rewrite a sample after they were routed.
    """

    tokens: NDArray[Any]
    experts: NDArray[Any]

    def along(self, tokens: Sequence[int] | NDArray[Any]) -> NDArray[Any]:
        """The rows for as long as `tokens` are the ones that were routed."""
        length = min(len(tokens), len(self.tokens))
        differs = self.tokens[:length] != np.asarray(tokens[:length])
        return self.experts[: int(differs.argmax()) if differs.any() else length]
