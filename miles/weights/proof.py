"""Compares an engine's checksums with those of what was sent."""

from collections import Counter
from collections.abc import Mapping, Sequence

from miles.engine.slots import in_slot, split_slot
from miles.weights.weight_set import WeightSet

_MODULUS = 1 << 64


def mismatches(weights: WeightSet, sent: Mapping[str, int], ranks: Sequence[Mapping[str, str]]) -> list[str]:
    """The engine's parameters that differ from what was sent, that nothing was sent for, or that it lacks.

    Checksums add up, so it does not matter how SGLang fuses tensors into a parameter, or divides one among its ranks.
    Other slots' adapters are left out.
    """
    expected: Counter[str] = Counter()
    actual: Counter[str] = Counter()
    for name, _, (weight, *_) in weights.tensors + weights.frozen:
        expected[in_slot(weight.sglang, split_slot(name)[1])] += sent[name] * weight.engine_copies(len(ranks))
    for rank in ranks:
        actual.update(
            {name: int(value, 16) for name, value in rank.items() if split_slot(name)[1] in (None, weights.slot)}
        )
    both = expected.keys() & actual.keys()
    return sorted((expected.keys() ^ actual.keys()) | {n for n in both if (expected[n] - actual[n]) % _MODULUS})
