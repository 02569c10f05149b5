"""The quick start's task: sums of two numbers from 1 to 20."""

import hashlib
from itertools import combinations
from typing import Any


def addition_records(split: str) -> list[dict[str, Any]]:
    """210 prompts for `train` and 100 for `test`. A pair and its mirror image are never on different sides."""
    pairs = sorted(combinations(range(1, 21), 2), key=lambda pair: hashlib.sha256(bytes(pair)).digest())
    chosen = {"test": pairs[:50], "train": pairs[50:155]}[split]
    operands = chosen + [(b, a) for a, b in chosen]
    return [{"prompt": f"What is {a} + {b}?", "label": str(a + b)} for a, b in operands]
