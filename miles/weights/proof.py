"""Compares an engine's checksums with those of what was sent."""

from collections import Counter
from collections.abc import Mapping, Sequence

from miles.weights.weight_set import WeightSet

_MODULUS = 1 << 64


def mismatches(weights: WeightSet, sent: Mapping[str, int], ranks: Sequence[Mapping[str, str]]) -> list[str]:
    """The engine's parameters that differ from what was sent, that nothing was sent for, or that it lacks.

    Checksums add up, so it does not matter how SGLang fuses tensors into a parameter, or divides one among its ranks.
    """
    expected: Counter[str] = Counter()
    actual: Counter[str] = Counter()
    for name, _, (weight, *_) in weights.tensors + weights.frozen:
        expected[weight.sglang] += sent[name] * weight.engine_copies(len(ranks))
    for rank in ranks:
        actual.update({name: int(value, 16) for name, value in rank.items()})
    both = expected.keys() & actual.keys()
    return sorted((expected.keys() ^ actual.keys()) | {n for n in both if (expected[n] - actual[n]) % _MODULUS})
