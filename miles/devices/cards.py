"""Common NVIDIA GPUs, for planning without one. Speeds are their makers' peaks, with no sparsity."""

import re
from dataclasses import dataclass, replace

_MIB, _GIB = 1 << 20, 1 << 30
_SIZE = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?) ?gi?b?\b")
_PCIE, _NVLINK = 20e9, 350e9


@dataclass(frozen=True)
class Card:
    """A kind of GPU. Rates are for a second. A card that is known only by its size has no name, and an H100's speed."""

    name: str
    memory_bytes: int
    flops: float = 989e12  # In bfloat16.
    memory_rate: float = 3.35e12
    link_rate: float = _NVLINK  # What a collective within a node gets.


CARDS = (
    Card("H100", 81559 * _MIB),
    Card("H100-PCIe", 81559 * _MIB, 756e12, 2e12, _PCIE),
    Card("H100-NVL", 95830 * _MIB, 835e12, 3.9e12, _PCIE),
    Card("H800", 81559 * _MIB, link_rate=160e9),
    Card("H200", 143771 * _MIB, memory_rate=4.8e12),
    Card("H20", 97871 * _MIB, 148e12, 4e12),
    Card("B200", 183359 * _MIB, 2250e12, 8e12, 2 * _NVLINK),
    Card("A100", 80 * _GIB, 312e12, 2e12, 230e9),
    Card("A100-40GB", 40 * _GIB, 312e12, 1.55e12, 230e9),
    Card("L40S", 46068 * _MIB, 362e12, 0.864e12, _PCIE),
    Card("L4", 23034 * _MIB, 121e12, 0.3e12, _PCIE),
    Card("A40", 46068 * _MIB, 150e12, 0.696e12, _PCIE),
    Card("A10", 23028 * _MIB, 125e12, 0.6e12, _PCIE),
    Card("A10G", 23028 * _MIB, 70e12, 0.6e12, _PCIE),
    Card("RTX-A6000", 49140 * _MIB, 155e12, 0.768e12, _PCIE),
    Card("RTX-3090", 24576 * _MIB, 71e12, 0.936e12, _PCIE),
    Card("RTX-4090", 24564 * _MIB, 165e12, 1.008e12, _PCIE),
    Card("RTX-5090", 32607 * _MIB, 209e12, 1.792e12, _PCIE),
)


def find_card(text: str) -> Card | None:
    """By a name as people, nvidia-smi or Slurm write it, by a size such as `48GiB`, or by both."""
    text = text.lower().replace("_", " ")
    if part := re.search(r"\b\dg\.(\d+)gb", text):  # A MIG instance, whose speed is not its card's.
        return Card("", int(part[1]) * _GIB)
    sizes = _SIZE.findall(text)
    words = _words(text)
    named = [card for card in CARDS if _words(card.name) <= words]
    card = max(named, key=lambda card: len(card.name), default=None)
    size = int(float(sizes[0]) * _GIB) if sizes else 0
    if card is None:
        return Card("", size) if size else None
    is_its_size = not size or abs(size - card.memory_bytes) < 0.1 * size
    return card if is_its_size else replace(card, memory_bytes=size)


def is_only_a_card(text: str, card: Card) -> bool:
    """Whether `text` has no count and no other card besides."""
    rest = _words(_SIZE.sub(" ", text.lower().replace("_", " "))) - _words(card.name)
    return not any(word.isdigit() or find_card(word) or re.match(r"\d+x|x\d", word) for word in rest)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z\d]+", text.lower().replace("rtx", " ")))
