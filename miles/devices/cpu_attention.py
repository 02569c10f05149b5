"""Attention over a whole trie on a CPU, in float32, with the inputs and gradients of `devices.attention`.

It takes 16 queries at a time, one in each lane of a vector, against the runs of keys that any of them sees. So little
of its work is masked, no key is gathered, and a softmax never adds across lanes.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from miles.devices.attention import add_sinks, sinks_grad
from miles.devices.jit import LANES, ROWS, Floats, Int, Ints, Kernel, Program, Vector

_RUN = 16 * ROWS  # The most keys at a time. They and their scores stay in the first-level cache.
_MARKS = 4
_LOWEST = -1e30  # Finite, so that a query that has seen no key yet gets no NaN.


@dataclass(frozen=True)
class Sight:
    """Which keys each query sees."""

    blocks: Tensor  # For each: its first row, its first node, its number of queries, and the range of its runs.
    runs: Tensor  # For each: its first key and its number of keys.
    marks: Tensor  # For each node: its number, its end, its position, and the first position too late to see it.

    @staticmethod
    def of(
        blocks: Sequence[tuple[slice, slice, list[slice]]], ends: Tensor, positions: Tensor, window: int | None
    ) -> "Sight":
        """A block is its rows among the queries, the same among the nodes, and the nodes that any of them sees."""
        assert len(ends) < 2**24, "float32 cannot number the nodes"
        table, runs = [], list[tuple[int, int]]()
        for rows, nodes, columns in blocks:
            before = len(runs)
            runs += [(key, min(_RUN, own.stop - key)) for own in columns for key in range(own.start, own.stop, _RUN)]
            table.append((rows.start, nodes.start, rows.stop - rows.start, before, len(runs)))
        marks = torch.arange(len(ends)), ends, positions, positions + float(window or math.inf)
        return Sight(torch.tensor(table), torch.tensor(runs), torch.stack([each.float() for each in marks], 1))


class CpuKernel:
    """The two passes. Queries are [rows, heads, head_dim], and keys and values [nodes, kv_heads, head_dim]."""

    block_size = LANES

    def forward(self, inputs: Sequence[Tensor], sight: Sight, scale: float | None) -> tuple[Tensor, Tensor]:
        """The result, and each query's log-sum-exp as [heads, rows]."""
        rows, heads, size = inputs[0].shape
        result, sums = (
            torch.empty(rows, heads, size, dtype=torch.float32),
            torch.empty(rows, heads, 2, dtype=torch.float32),
        )
        _forward(len(sight.blocks) * heads, *_operands(inputs, sight, scale), result, sums, size=size)
        largest, total = sums.unbind(2)
        result, normalizer = result.div_(total[..., None]), (total.log() + largest).T
        for sinks in inputs[3:]:
            normalizer = add_sinks(result.transpose(0, 1), normalizer, sinks)
        return result.to(inputs[0].dtype), normalizer

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        sight: Sight,
        scale: float | None,
        result: Tensor,
        normalizer: Tensor,
    ) -> Sequence[Tensor]:
        (_, heads, size), (nodes, kv_heads, _), grad = grad.shape, inputs[1].shape, grad.float().contiguous()
        sums = torch.stack([normalizer.T, (grad * result).sum(2)], 2)
        # Each head has its own, so that no two threads add to one number and the bits never vary.
        query_grad, by_head = torch.empty_like(grad), grad.new_zeros(2, heads, nodes, size)
        outputs = query_grad, *by_head
        _backward(heads, *_operands(inputs, sight, scale), len(sight.blocks), grad, sums, *outputs, size=size)
        grads = [query_grad, *by_head.unflatten(1, (kv_heads, -1)).sum(2).transpose(1, 2)]
        grads += [sinks_grad(grad.transpose(0, 1), result.transpose(0, 1), normalizer, each) for each in inputs[3:]]
        return [each.to(x.dtype) for each, x in zip(grads, inputs, strict=True)]


def _operands(inputs: Sequence[Tensor], sight: Sight, scale: float | None) -> list[Tensor | int]:
    query, (key, value) = inputs[0].float().contiguous(), (x.float().transpose(0, 1).contiguous() for x in inputs[1:3])
    (_, heads, size), (kv_heads, nodes, _) = query.shape, key.shape
    assert key.shape == value.shape == (kv_heads, len(sight.marks), size)
    factor = query.new_full((), size**-0.5 if scale is None else scale)
    return [query, key, value, factor, sight.blocks, sight.runs, sight.marks, heads, heads // kv_heads, nodes]


class _Block:
    """A block's queries in one head, inside a kernel."""

    def __init__(self, program: Program, blocks: Ints, number: Int, marks: Floats, head: Int, heads: Int) -> None:
        row, node, self.count, *self._runs = (blocks[number * 5 + column] for column in range(5))
        self._program, self._marks, self._own_marks = program, marks, program.local(_MARKS * LANES)
        self._first, self._heads = row * heads + head, heads
        program.transpose(marks + node * _MARKS, _MARKS, self.count, _MARKS, self._own_marks)

    def rows(self, tensor: Floats, size: int) -> tuple[Floats, Int]:
        """Its first row in a tensor of [rows, heads, size], and the stride to the next."""
        return tensor + self._first * size, self._heads * size

    def read(self, tensor: Floats, size: int) -> Floats:
        """Those rows as a panel."""
        self._program.transpose(*self.rows(tensor, size), self.count, size, panel := self._program.local(size * LANES))
        return panel

    def write(self, panel: Floats, tensor: Floats, size: int) -> None:
        (rows, stride), together = self.rows(tensor, size), math.gcd(size, 8)
        with self._program.loop(0, self.count) as lane, self._program.loop(0, size, together) as first:
            for k in (first + offset for offset in range(together)):
                (rows + lane * stride + k).store((panel + k * LANES + lane).load())

    @contextlib.contextmanager
    def runs(self, runs: Ints) -> Iterator[tuple[Int, Int]]:
        with self._program.loop(self._runs[0], self._runs[1]) as run:
            yield runs[run * 2], runs[run * 2 + 1]

    def masked(self, scores: Vector, key: Int) -> Vector:
        number, end, too_late = ((self._marks + key * _MARKS + column).load() for column in (0, 1, 3))
        nodes, positions = _line(self._own_marks, 0), _line(self._own_marks, 2)
        scores = positions.if_less(too_late, scores, -math.inf)
        return nodes.if_less(number, -math.inf, nodes.if_less(end, scores, -math.inf))


@Kernel
def _forward(
    program: Program,
    query: Floats,
    keys: Floats,
    values: Floats,
    scale: Floats,
    blocks: Ints,
    runs: Ints,
    marks: Floats,
    heads: Int,
    group: Int,
    nodes: Int,
    result: Floats,
    sums: Floats,
    *,
    size: int,
) -> None:
    """A part is one block in one head. `sums` gets each query's largest score, and what to divide its result by."""
    number = program.part // heads
    head = program.part - number * heads
    block, start = _Block(program, blocks, number, marks, head, heads), head // group * nodes
    queries, mixed, weights = block.read(query, size), _zeros(program, size), program.local(_RUN * LANES)
    own_sums, largest, total = _zeros(program, 2), program.local(LANES), program.local(LANES)
    largest.store(program.constant(_LOWEST, LANES))
    total.store(program.constant(0, LANES))
    with block.runs(runs) as (first, count):
        before = largest.load(LANES)
        with _product(program, keys + (start + first) * size, (size, 1), count, size, queries) as (key, scores):
            scores = block.masked(scores * scale.load(), first + key)
            (weights + key * LANES).store(scores)
            largest.store(largest.load(LANES).if_less(scores, scores, largest.load(LANES)))
        kept = (before - largest.load(LANES)).exp()
        total.store(total.load(LANES) * kept)
        with program.loop(0, count) as key:
            (weights + key * LANES).store(weight := (_line(weights, key) - largest.load(LANES)).exp())
            total.store(total.load(LANES) + weight)
        with _product(program, values + (start + first) * size, (1, size), size, count, weights) as (k, added):
            (mixed + k * LANES).store(added + _line(mixed, k) * kept)
    own_sums.store(largest.load(LANES))
    (own_sums + LANES).store(total.load(LANES))
    block.write(own_sums, sums, 2)
    block.write(mixed, result, size)


@Kernel
def _backward(
    program: Program,
    query: Floats,
    keys: Floats,
    values: Floats,
    scale: Floats,
    blocks: Ints,
    runs: Ints,
    marks: Floats,
    heads: Int,
    group: Int,
    nodes: Int,
    block_count: Int,
    grad: Floats,
    sums: Floats,
    query_grad: Floats,
    key_grad: Floats,
    value_grad: Floats,
    *,
    size: int,
) -> None:
    """A part is one head. `sums` has each query's log-sum-exp, and the product of its result and its gradient."""
    head, lanes = program.part, math.gcd(size, LANES)
    weights, score_grads = program.local(_RUN * LANES), program.local(_RUN * LANES)
    with program.loop(0, block_count) as number:
        block, found = _Block(program, blocks, number, marks, head, heads), _zeros(program, size)
        queries, grads, own_sums = block.read(query, size), block.read(grad, size), block.read(sums, 2)
        with block.runs(runs) as (first, count):
            own_keys, own_values = (each + (head // group * nodes + first) * size for each in (keys, values))
            with _product(program, own_keys, (size, 1), count, size, queries) as (key, scores):
                (weights + key * LANES).store(block.masked(scores * scale.load() - _line(own_sums, 0), first + key))
            with program.loop(0, count) as key:
                (weights + key * LANES).store(_line(weights, key).exp())
            with _product(program, own_values, (size, 1), count, size, grads) as (key, along):
                (score_grads + key * LANES).store((along - _line(own_sums, 1)) * _line(weights, key) * scale.load())
            with _product(program, own_keys, (1, size), size, count, score_grads) as (k, added):
                (found + k * LANES).store(_line(found, k) + added)
            for totals, left, right in (value_grad, weights, grad), (key_grad, score_grads, query):
                rows, stride = block.rows(right, size)
                with (
                    program.loop(0, size, lanes) as k,
                    _product(program, left, (LANES, 1), count, block.count, rows + k, stride, lanes) as (key, added),
                ):
                    place = totals + (head * nodes + first + key) * size + k
                    place.store(place.load(lanes) + added)
        block.write(found, query_grad, size)


@contextlib.contextmanager
def _product(
    program: Program,
    left: Floats,
    strides: tuple[int, int],
    rows: Int | int,
    depth: Int | int,
    right: Floats,
    stride: Int | int = LANES,
    lanes: int = LANES,
) -> Iterator[tuple[Int, Vector]]:
    """What is written inside runs for each row of the product of [rows, depth] and [depth, lanes]."""
    with program.loop(0, rows, ROWS) as first:
        own = [left + (first + row).at_most(rows - 1) * strides[0] for row in range(ROWS)]
        tile = program.tile(own, strides[1], lambda k: (right + k * stride).load(lanes), depth, lanes)
        with program.loop(first, (first + ROWS).at_most(rows)) as row:
            yield row, (tile + (row - first) * lanes).load(lanes)


def _zeros(program: Program, size: int) -> Floats:
    panel = program.local(size * LANES)
    with program.loop(0, size) as k:
        (panel + k * LANES).store(program.constant(0, LANES))
    return panel


def _line(panel: Floats, k: Int | int) -> Vector:
    return (panel + k * LANES).load(LANES)
