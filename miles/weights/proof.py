"""Compares an engine's checksums with those of what was sent."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from miles.models import ModelSpec

_MODULUS = 1 << 64
# SGLang fuses these tensors of a checkpoint into one parameter.
_FUSED = {
    r"\.experts\.\d+\.(gate_proj|up_proj|w1|w3)\.weight$": ".experts.w13_weight",
    r"\.experts\.\d+\.(down_proj|w2)\.weight$": ".experts.w2_weight",
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
}


@functools.cache
def engine_name(name: str) -> str:
    for pattern, fused in _FUSED.items():
        if re.search(pattern, name):
            return re.sub(pattern, fused, name)
    return name


def copies(name: str, model: ModelSpec, tp: int) -> int:
    """How many of an engine's ranks hold each element of a tensor."""
    if name.endswith(("norm.weight", ".gate.weight")):
        return tp
    return max(1, tp // model.layers[0].mixer.kv_heads) if re.search(r"\.[kv]_proj\.", name) else 1


def mismatches(sent: Mapping[str, int], ranks: Sequence[Mapping[str, str]], model: ModelSpec) -> list[str]:
    """The engine's parameters that differ from what was sent, that nothing was sent for, or that it lacks."""
    expected: Counter[str] = Counter()
    actual: Counter[str] = Counter()
    for name, value in sent.items():
        expected[engine_name(name)] += value * copies(name, model, len(ranks))
    for rank in ranks:
        actual.update({name: int(value, 16) for name, value in rank.items()})
    both = expected.keys() & actual.keys()
    return sorted((expected.keys() ^ actual.keys()) | {n for n in both if (expected[n] - actual[n]) % _MODULUS})
