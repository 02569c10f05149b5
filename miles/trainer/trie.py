"""Packs token sequences into tries, so that a shared prefix is computed once.

A trie's nodes are numbered depth first. Node `i` then attends to node `j` exactly if `j <= i < ends[j]`, so one
array stands for the whole attention mask.
"""

import bisect
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Trie:
    tokens: Array
    positions: Array
    ends: Array  # One past each node's last descendant.

    def __len__(self) -> int:
        return len(self.tokens)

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


def trie_size(sequences: Sequence[Array], share: bool) -> int:
    return sum(map(len, sequences)) - sum(_sort(sequences, share)[1])


def distribute(sequences: Sequence[Array], share: bool, budget: int, ranks: int, stages: int) -> list[list[list[int]]]:
    """The indices of the sequences in each micro-batch of each rank. Every rank gets as many micro-batches.

    A micro-batch's trie has at most `budget` nodes, unless it is one longer path. The batch is cut finer if that
    is needed to give every rank, and every stage of its pipeline, something to do.
    """
    order, shared = _sort(sequences, share)
    lengths = [len(sequences[index]) for index in order]
    longest, total = max(lengths, default=0), sum(lengths) - sum(shared)
    limit = min(budget, longest + -(-(total - longest) // (ranks * stages)))
    loads = [(0, rank) for rank in range(ranks)]
    runs_by_rank: list[list[tuple[int, list[int]]]] = [[] for _ in range(ranks)]
    for size, start, stop in sorted(_runs(lengths, shared, limit), reverse=True):
        load, rank = heapq.heappop(loads)
        runs_by_rank[rank].append((size, order[start:stop]))
        heapq.heappush(loads, (load + size, rank))
    packed = [_best_fit(runs, budget if stages == 1 else limit) for runs in runs_by_rank]
    count = max(1, *map(len, packed))
    return [bins + [[] for _ in range(count - len(bins))] for bins in packed]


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


def _best_fit(runs: list[tuple[int, list[int]]], limit: int) -> list[list[int]]:
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # What each bin has left, and its index, in order.
    for size, members in runs:
        place = bisect.bisect_left(rooms, (size, 0))
        left, index = rooms.pop(place) if place < len(rooms) else (limit, len(bins))
        if index == len(bins):
            bins.append([])
        bins[index] += members
        bisect.insort(rooms, (left - size, index))
    return bins
