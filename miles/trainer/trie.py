"""Packs token sequences into tries, so that a shared prefix is computed once.

A trie's nodes are numbered depth first. Node `i` then attends to node `j` exactly if `j <= i < ends[j]`, so one
array stands for the whole attention mask.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Trie:
    """Sequences with their shared prefixes stored once. Each array has an entry for each node."""

    tokens: Array
    positions: Array
    ends: Array  # One past each node's last descendant.

    def __len__(self) -> int:
        return len(self.tokens)

    def ancestors(self, node: int) -> Array:
        """From its root down to its parent."""
        return np.flatnonzero(self.ends[:node] > node)

    def jumps(self, span: range) -> list[int]:
        """The nodes of the span, after its first, that are not a child of the one before."""
        return (span.start + 1 + np.flatnonzero(np.diff(self.positions[span.start : span.stop]) != 1)).tolist()

    def chains(self) -> list[range]:
        """Runs of nodes in which each but the last has one child, the next."""
        jumps = self.jumps(range(len(self)))
        first_children = (int(parent) + 1 for node in jumps for parent in self.ancestors(node)[-1:])
        return [range(*pair) for pair in itertools.pairwise(sorted({0, *jumps, *first_children, len(self)}))]

    def padded(self, multiple: int) -> "Trie":
        """With lone nodes added, until there is a positive multiple of `multiple`."""
        count = -len(self) % multiple if len(self) else multiple
        ends = np.arange(len(self) + 1, len(self) + count + 1, dtype=self.ends.dtype)
        return Trie(
            np.pad(self.tokens, (0, count)), np.pad(self.positions, (0, count)), np.concatenate([self.ends, ends])
        )


def build_trie(sequences: Sequence[Array], share: bool) -> tuple[Trie, list[Array]]:
    """The trie, and the nodes along each sequence. Bits above a token's first 32 only keep it from being shared."""
    order, shared = _sort(sequences, share)
    size = sum(map(len, sequences)) - sum(shared)
    tokens, positions, ends = np.empty(size, np.int32), np.empty(size, np.int32), np.full(size, size, np.int32)
    path, paths, start = np.empty(0, np.int32), {}, 0
    for index, depth in zip(order, shared, strict=True):
        sequence = sequences[index]
        stop = start + len(sequence) - depth
        ends[path[depth:]] = start
        tokens[start:stop], positions[start:stop] = sequence[depth:], np.arange(depth, len(sequence))
        paths[index] = path = np.concatenate([path[:depth], np.arange(start, stop, dtype=np.int32)])
        start = stop
    return Trie(tokens, positions, ends), [paths[index] for index in range(len(sequences))]


@dataclass(frozen=True)
class _Run:
    """Sequences that share a prefix and stay together: their indices, their trie's size, and its cost."""

    members: list[int]
    size: int
    cost: float


def trie_size(sequences: Sequence[Array], share: bool) -> int:
    return sum(map(len, sequences)) - sum(_sort(sequences, share)[1])


def distribute(
    sequences: Sequence[Array],
    share: bool,
    budget: int,
    ranks: int,
    stages: int,
    key_cost: float = 0.0,
    whole_lengths: Sequence[int] = (),
) -> list[list[list[int]]]:
    """The indices of the sequences in each micro-batch of each rank. Every rank gets as many micro-batches.

    A micro-batch's trie has at most `budget` nodes, unless it is one longer path. The batch is cut finer if that
    is needed to give every rank, and every stage of its pipeline, something to do. A node costs 1, and `key_cost` for
    each node that it attends to. Ranks get equal costs, and so do micro-batches that run at the same time.
    With `whole_lengths`, the sequences may be only their beginnings.
    """
    order, shared = _sort(sequences, share)
    lengths = [whole_lengths[index] if whole_lengths else len(sequences[index]) for index in order]
    longest, total = max(lengths, default=0), sum(lengths) - sum(shared)
    limit = min(budget, longest + -(-(total - longest) // (ranks * stages)))
    runs = []
    for size, start, stop in _runs(lengths, shared, limit):
        keys = (sum(n * n for n in lengths[start:stop]) - sum(n * n for n in shared[start + 1 : stop])) / 2
        runs.append(_Run(order[start:stop], size, size + key_cost * keys))
    runs_by_rank = _balanced(runs, ranks, math.inf)
    assert runs_by_rank
    limit = budget if stages == 1 else limit
    packed = [_best_fit(own, limit) for own in runs_by_rank]
    count = max(1, *map(len, packed))
    if ranks > 1:  # With experts, each layer waits for the slowest rank.
        packed = [_balanced(own, count, limit) or bins for own, bins in zip(runs_by_rank, packed, strict=True)]
    by_rank = [sorted(bins, key=lambda own: -sum(run.cost for run in own)) for bins in packed]
    by_rank = [bins + [[] for _ in range(count - len(bins))] for bins in by_rank]
    return [[[index for run in own for index in run.members] for own in bins] for bins in by_rank]


def _sort(sequences: Sequence[Array], share: bool) -> tuple[list[int], list[int]]:
    """An order in which sequences with a common prefix are neighbours, and what each shares with the one before."""
    if not share or not sequences:
        return list(range(len(sequences))), [0] * len(sequences)
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    return order, [0, *(_common_prefix(sequences[a], sequences[b]) for a, b in itertools.pairwise(order))]


def _common_prefix(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def _runs(lengths: list[int], shared: list[int], limit: int) -> list[tuple[int, int, int]]:
    """Joins sorted neighbours into tries of at most `limit` nodes, those that share most first: (size, start, stop)."""
    by_start = {i: (length, i, i + 1) for i, length in enumerate(lengths)}
    by_stop = {run[2]: run for run in by_start.values()}
    for edge in sorted((i for i, depth in enumerate(shared) if depth), key=lambda i: -shared[i]):
        (left, start, _), (right, _, stop) = by_stop[edge], by_start[edge]
        size = left + right - shared[edge]
        if size <= max(limit, left, right):
            del by_stop[edge], by_start[edge]
            by_start[start] = by_stop[stop] = (size, start, stop)
    return list(by_start.values())


def _balanced(runs: list[_Run], count: int, limit: float) -> list[list[_Run]] | None:
    """The dearest run first, each into the cheapest of `count` bins that has room. None if one finds no room."""
    bins: list[list[_Run]] = [[] for _ in range(count)]
    loads = [(0.0, 0, index) for index in range(count)]  # Cost, size and index, in order.
    for run in sorted(runs, key=lambda run: -run.cost):
        place = next((i for i, (_, size, _) in enumerate(loads) if not size or size + run.size <= limit), None)
        if place is None:
            return None
        cost, size, index = loads.pop(place)
        bins[index].append(run)
        bisect.insort(loads, (cost + run.cost, size + run.size, index))
    return bins


def _best_fit(runs: list[_Run], limit: int) -> list[list[_Run]]:
    bins: list[list[_Run]] = []
    rooms: list[tuple[int, int]] = []  # What each bin has left, and its index, in order.
    for run in sorted(runs, key=lambda run: -run.size):
        place = bisect.bisect_left(rooms, (run.size, 0))
        left, index = rooms.pop(place) if place < len(rooms) else (limit, len(bins))
        if index == len(bins):
            bins.append([])
        bins[index].append(run)
        bisect.insort(rooms, (left - run.size, index))
    return bins
