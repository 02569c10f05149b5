"""What the ranks get of one step's groups, at once or in parts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from miles.algorithms.datums import Batcher
from miles.sample import Group
from miles.trainer import TrainerSpec, pack
from miles.trainer.datum import AnyDatum, StepBatch
from miles.trainer.micro_batch import RankBatch

_COMPUTED = "train/computed_tokens"
_MANY_SAMPLES = 4096  # Packing so many takes about a second.
_HEAD_SHARE = 8


class Packer:
    """Packs a step whose gradient is the same however its groups are cut into parts. The trainer holds `version`.

    The loss's divisor is known only with the last group. Until then the first part's stands in for it.
    """

    def __init__(self, batcher: Batcher, spec: TrainerSpec, ranks: int, version: int) -> None:
        self._batcher, self._spec, self._ranks, self._version = batcher, spec, ranks, version
        self._early: set[int] = set()
        self._divisor: int | None = None
        self._computed = self._inputs = self._parts = 0
        self._sums = Counter[str]()

    @property
    def metrics(self) -> dict[str, float]:
        """Over all parts. The datums' own are means over their inputs."""
        counts = {_COMPUTED: self._computed, "train/parts": self._parts}
        return counts | {name: total / self._inputs for name, total in self._sums.items()}

    def head(self, groups: Sequence[Group]) -> list[Group]:
        """Of a large batch, an early part that keeps the ranks busy while the rest is packed."""
        rest = self._rest(groups)
        is_large = sum(len(group.samples) for group in rest) >= _MANY_SAMPLES
        is_whole = self._batcher.algorithm.needs_whole_batch or self._spec.trainer.early_start == "never"
        return rest[: len(rest) // _HEAD_SHARE] if is_large and not is_whole else []

    def early(self, groups: Sequence[Group]) -> list[RankBatch] | None:
        """None if they have no gradient."""
        self._early.update(group.number for group in groups)
        divisor = self._divisor or self._batcher.divisor(groups)
        part = self._batcher.part(groups, self._version, divisor)
        if not part.has_gradient:
            return None
        carried, self._divisor = float(bool(self._divisor)), divisor
        return self._packed(replace(part, carried=carried, is_last=False))

    def last(self, groups: Sequence[Group]) -> list[RankBatch]:
        """`groups` are the whole step's."""
        if not self._early:
            return self._packed(self._batcher(groups, self._version))
        assert self._early <= {group.number for group in groups}, "a group was trained on, and is not in the batch"
        divisor = self._batcher.divisor(groups)
        part = self._batcher.part(self._rest(groups), self._version, divisor)
        if self._divisor:
            return self._packed(replace(part, carried=self._divisor / divisor))
        return self._packed(part if part.has_gradient else self._batcher.probe(groups, self._version))

    def _rest(self, groups: Sequence[Group]) -> list[Group]:
        return [group for group in groups if group.number not in self._early]

    def _packed(self, part: StepBatch[AnyDatum]) -> list[RankBatch]:
        batches = pack(part, self._spec, self._ranks)
        inputs = sum(datum.inputs for datums in part.updates for datum in datums)
        self._computed, self._inputs = self._computed + int(batches[0].metrics[_COMPUTED]), self._inputs + inputs
        self._parts += 1
        self._sums.update({name: mean * inputs for name, mean in part.metrics.items()})
        return batches
