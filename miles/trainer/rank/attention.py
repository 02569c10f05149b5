"""Attention over a trie, in which node `i` sees node `j` if `j <= i < ends[j]`.

Queries are [rows, heads, head_dim], for the nodes in `spans`. Keys and values are [nodes, kv_heads, head_dim].
A window is measured in positions, never in nodes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from miles.devices.attention import MaskedKernel, Offsets, VarlenKernel
from miles.devices.cpu_attention import CpuKernel, Sight
from miles.devices.kernels.plain import AttentionKernel
from miles.trainer.memory import GATHERED_KEYS
from miles.trainer.trie import Array, Trie

Attend = Callable[..., Tensor]  # From the scores' scale, and the inputs of a kernel in `devices.attention`.
Upload = Callable[[Tensor], Tensor]


def plan_attention(
    trie: Trie, spans: Sequence[range], window: int | None, kernel: AttentionKernel, upload: Upload
) -> Attend:
    """What all of a micro-batch's layers with this window call."""
    if isinstance(kernel, CpuKernel):
        blocks = _blocks(trie, spans, window, kernel.block_size)
        sight = Sight.of(blocks, torch.tensor(trie.ends), torch.tensor(trie.positions), window)
        return functools.partial(_Whole.apply, kernel, sight)
    if isinstance(kernel, VarlenKernel):
        return ChainedAttention(trie, spans, window, kernel, upload)
    return BlockedAttention(trie, spans, window, kernel, upload)


class _Block(NamedTuple):
    """Some neighbouring queries, and the keys that they need."""

    rows: slice  # Of the queries.
    nodes: slice  # The same rows, in the trie.
    columns: list[slice]  # The nodes that any of them sees.


def _blocks(trie: Trie, spans: Sequence[range], window: int | None, size: int) -> list[_Block]:
    blocks, row = [], 0
    for span in spans:
        for start in span[::size]:
            stop = min(start + size, span.stop)
            is_seen = trie.ends[:stop] > start
            if window:
                is_seen &= trie.positions[:stop] > trie.positions[start:stop].min() - window
            edges = np.flatnonzero(np.diff(is_seen, prepend=False, append=False))
            columns = [slice(*pair) for pair in edges.reshape(-1, 2).tolist()]
            blocks.append(_Block(slice(row, row + stop - start), slice(start, stop), columns))
            row += stop - start
    return blocks


class _Whole(torch.autograd.Function):
    """The two passes of a kernel that takes all of a trie's blocks in one call."""

    @staticmethod
    def forward(ctx: Any, kernel: CpuKernel, sight: Sight, scale: float | None, *inputs: Tensor) -> Tensor:
        ctx.kernel, ctx.sight, ctx.scale = kernel, sight, scale
        result, normalizer = kernel.forward(inputs, sight, scale)
        ctx.save_for_backward(*inputs, result, normalizer)  # The next projection keeps the result anyway.
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, result, normalizer = ctx.saved_tensors
        return None, None, None, *ctx.kernel.backward(grad, inputs, ctx.sight, ctx.scale, result, normalizer)


class BlockedAttention:
    """torch's SDPA on one block of queries at a time, against only the keys that the block sees.

    A block's keys and mask are rebuilt for the backward pass. Keeping them would take the square of the length.
    """

    def __init__(
        self, trie: Trie, spans: Sequence[range], window: int | None, kernel: MaskedKernel, upload: Upload
    ) -> None:
        self.kernel, self._window, ends, positions = kernel, window, trie.ends, trie.positions
        self._ends, self._positions = upload(torch.tensor(ends)), upload(torch.tensor(positions))
        self._nodes = torch.arange(len(ends), dtype=self._ends.dtype, device=self._ends.device)
        self.blocks = _blocks(trie, spans, window, kernel.block_size)

    def __call__(self, scale: float | None, *inputs: Tensor) -> Tensor:
        return _Blocked.apply(self, scale, *inputs)

    def operands(self, block: _Block, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        (query, key, value, *sinks), nodes = inputs, self._nodes[block.nodes, None]
        visible = (_take(self._nodes, block) <= nodes) & (nodes < _take(self._ends, block))
        if self._window:
            visible &= self._positions[block.nodes, None] - _take(self._positions, block) < self._window
        query = _by_head(query[block.rows], key.shape[1])
        key, value = (_take(x, block).transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for x in (key, value))
        return [query, key, value, *(x.view(query.shape[:2]) for x in sinks)], visible


def _take(tensor: Tensor, block: _Block) -> Tensor:
    return _joined([tensor[columns] for columns in block.columns])


def _by_head(rows: Tensor, kv_heads: int) -> Tensor:
    """CUDA's kernel for masks lacks grouped queries, so each key head becomes a batch entry and is broadcast."""
    return rows.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)


class _Blocked(torch.autograd.Function):
    """The two passes of a `BlockedAttention`."""

    @staticmethod
    def forward(ctx: Any, plan: BlockedAttention, scale: float | None, *inputs: Tensor) -> Tensor:
        ctx.plan, ctx.scale = plan, scale
        result, kv_heads = inputs[0].new_empty(inputs[0].shape), inputs[1].shape[1]
        for block in plan.blocks:
            _by_head(result[block.rows], kv_heads).copy_(plan.kernel.forward(*plan.operands(block, inputs), scale))
        ctx.save_for_backward(*inputs)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, inputs = ctx.plan, ctx.saved_tensors
        query_grad, kv_heads = grad.new_empty(grad.shape), inputs[1].shape[1]
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs[1:]]
        for block in plan.blocks:
            own_grad, target = (_by_head(x[block.rows], kv_heads) for x in (grad, query_grad))
            first, *others = plan.kernel.backward(own_grad, *plan.operands(block, inputs), ctx.scale)
            target.copy_(first)
            widths = [columns.stop - columns.start for columns in block.columns]
            for total, taken in zip(totals[:2], others[:2], strict=True):
                for columns, part in zip(block.columns, taken.sum(1).transpose(0, 1).split(widths), strict=True):
                    total[columns].add_(part)
            for total, of_sinks in zip(totals[2:], others[2:], strict=True):
                total.add_(of_sinks.flatten())
        return None, None, query_grad, *(total.to(x.dtype) for total, x in zip(totals, inputs[1:], strict=True))


@dataclass(frozen=True)
class _Call:
    """Some neighbouring chains, as the sequences of one call of the kernel."""

    rows: slice  # Of the queries.
    keys: Tensor  # The nodes on each chain's path.
    offsets: Offsets


class ChainedAttention:
    """Causal attention on sequences of any lengths, with no mask.

    A chain is a run of nodes in which each is the child of the one before. Its keys are its ancestors and then itself.
    So a prefix is gathered once for each chain below it. That is done for a few chains at a time, and again for the
    backward pass, which keeps memory in line with the trie's size.
    """

    def __init__(
        self, trie: Trie, spans: Sequence[range], window: int | None, kernel: VarlenKernel, upload: Upload
    ) -> None:
        self.kernel = kernel
        self.calls: list[_Call] = []
        row = 0
        for chains in _chains_by_call(trie, spans, window):
            queries, keys = np.array([(len(chain), len(path)) for chain, path in chains]).T
            query_starts, key_starts = (upload(torch.tensor(np.r_[0, x.cumsum()]).int()) for x in (queries, keys))
            # A bound of one query would send FlashAttention 2 down its route for decoding.
            offsets = Offsets(query_starts, key_starts, max(2, int(queries.max())), max(2, int(keys.max())), window)
            paths = upload(torch.tensor(np.concatenate([path for _, path in chains])))
            self.calls.append(_Call(slice(row, row := row + int(queries.sum())), paths, offsets))

    def __call__(self, scale: float | None, *inputs: Tensor) -> Tensor:
        return _Chained.apply(self, scale, *inputs)


def _chains_by_call(trie: Trie, spans: Sequence[range], window: int | None) -> Iterator[list[tuple[range, Array]]]:
    """Each chain with as much of its path as it sees."""
    chains: list[tuple[range, Array]] = []
    room = GATHERED_KEYS * len(trie)
    for span in spans:
        for start, stop in itertools.pairwise([span.start, *trie.jumps(span), span.stop]):
            hidden = max(0, trie.positions[start] + 1 - window) if window else 0
            path = np.concatenate([trie.ancestors(start)[hidden:], np.arange(start, stop)])
            if len(path) > room:
                yield chains
                chains, room = [], GATHERED_KEYS * len(trie)
            chains.append((range(start, stop), path))
            room -= len(path)
    yield chains


def _gathered(call: _Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    query, key, value, *sinks = inputs
    return [query[call.rows], key.index_select(0, call.keys), value.index_select(0, call.keys), *sinks]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Chained(torch.autograd.Function):
    """The two passes of a `ChainedAttention`."""

    @staticmethod
    def forward(ctx: Any, plan: ChainedAttention, scale: float | None, *inputs: Tensor) -> Tensor:
        outputs = [plan.kernel.forward(_gathered(call, inputs), call.offsets, scale) for call in plan.calls]
        ctx.plan, ctx.scale, ctx.kept = plan, scale, [kept for _, kept in outputs]
        result = _joined([part for part, _ in outputs])
        ctx.save_for_backward(*inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (*inputs, result), grad = ctx.plan, ctx.saved_tensors, grad.contiguous()
        query_grads, totals = [], [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs[1:]]
        for call, kept in zip(plan.calls, ctx.kept, strict=True):
            own = grad[call.rows], _gathered(call, inputs), call.offsets, ctx.scale, result[call.rows]
            first, *others = plan.kernel.backward(*own, kept)
            query_grads.append(first)
            for total, taken in zip(totals[:2], others[:2], strict=True):
                total.index_add_(0, call.keys, taken.float())
            for total, of_sinks in zip(totals[2:], others[2:], strict=True):
                total.add_(of_sinks)
        return None, None, _joined(query_grads), *(t.to(x.dtype) for t, x in zip(totals, inputs[1:], strict=True))
