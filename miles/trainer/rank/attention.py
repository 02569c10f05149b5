"""Attention over a trie, in which node `i` sees node `j` if `j <= i < ends[j]`.

Queries are [rows, heads, head_dim], for the nodes in `spans`. Keys and values are [nodes, kv_heads, head_dim].
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miles.devices.attention import MaskedKernel, Offsets, VarlenKernel
from miles.trainer.memory import GATHERED_KEYS
from miles.trainer.trie import Array, Trie

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Upload = Callable[[Tensor], Tensor]


def plan_attention(trie: Trie, spans: Sequence[range], kernel: MaskedKernel | VarlenKernel, upload: Upload) -> Attend:
    """What all of a micro-batch's layers call."""
    if isinstance(kernel, VarlenKernel):
        return ChainedAttention(trie, spans, kernel, upload)
    return BlockedAttention(trie.ends, spans, kernel, upload)


@dataclass(frozen=True)
class _Block:
    """Some neighbouring queries, and the keys that they need."""

    rows: slice  # Of the queries.
    nodes: slice  # The same rows, in the trie.
    columns: list[slice]  # The nodes that any of them sees.


class BlockedAttention:
    """torch's SDPA on one block of queries at a time, against only the keys that the block sees.

    A block's keys and mask are rebuilt for the backward pass. Keeping them would take the square of the length.
    """

    def __init__(self, ends: Array, spans: Sequence[range], kernel: MaskedKernel, upload: Upload) -> None:
        self.kernel = kernel
        self._ends = upload(torch.tensor(ends))
        self._nodes = torch.arange(len(ends), dtype=self._ends.dtype, device=self._ends.device)
        self.blocks: list[_Block] = []
        row = 0
        for span in spans:
            for start in span[:: kernel.block_size]:
                stop = min(start + kernel.block_size, span.stop)
                edges = np.flatnonzero(np.diff(ends[:stop] > start, prepend=False, append=False))
                columns = [slice(*pair) for pair in edges.reshape(-1, 2).tolist()]
                self.blocks.append(_Block(slice(row, row + stop - start), slice(start, stop), columns))
                row += stop - start

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Blocked.apply(self, query, key, value)

    def operands(self, block: _Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[list[Tensor], Tensor]:
        nodes = self._nodes[block.nodes, None]
        visible = (_take(self._nodes, block) <= nodes) & (nodes < _take(self._ends, block))
        query = _by_head(query[block.rows], key.shape[1])
        key, value = (_take(x, block).transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for x in (key, value))
        return [query, key, value], visible


def _take(tensor: Tensor, block: _Block) -> Tensor:
    return _joined([tensor[columns] for columns in block.columns])


def _by_head(rows: Tensor, kv_heads: int) -> Tensor:
    """CUDA's kernel for masks lacks grouped queries, so each key head becomes a batch entry and is broadcast."""
    return rows.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)


class _Blocked(torch.autograd.Function):
    """The two passes of a `BlockedAttention`."""

    @staticmethod
    def forward(ctx: Any, plan: BlockedAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.plan, ctx.kept = plan, []
        result = query.new_empty(query.shape)
        for block in plan.blocks:
            part, kept = plan.kernel.forward(*plan.operands(block, query, key, value))
            _by_head(result[block.rows], key.shape[1]).copy_(part)
            ctx.kept.append(kept)
        ctx.save_for_backward(query, key, value, result)  # The next projection keeps the result anyway.
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        plan, (query, key, value, result) = ctx.plan, ctx.saved_tensors
        query_grad = query.new_empty(query.shape)
        key_grad, value_grad = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
        for block, kept in zip(plan.blocks, ctx.kept, strict=True):
            own_grad, own_result, target = (_by_head(x[block.rows], key.shape[1]) for x in (grad, result, query_grad))
            first, *others = plan.kernel.backward(own_grad, *plan.operands(block, query, key, value), own_result, kept)
            target.copy_(first)
            widths = [columns.stop - columns.start for columns in block.columns]
            for total, taken in zip((key_grad, value_grad), others, strict=True):
                for columns, part in zip(block.columns, taken.sum(1).transpose(0, 1).split(widths), strict=True):
                    total[columns].add_(part)
        return None, query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype)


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

    def __init__(self, trie: Trie, spans: Sequence[range], kernel: VarlenKernel, upload: Upload) -> None:
        self.kernel = kernel
        self.calls: list[_Call] = []
        row = 0
        for chains in _chains_by_call(trie, spans):
            queries, keys = np.array([(len(chain), len(path)) for chain, path in chains]).T
            query_starts, key_starts = (upload(torch.tensor(np.r_[0, x.cumsum()]).int()) for x in (queries, keys))
            # A bound of one query would send FlashAttention 2 down its route for decoding.
            offsets = Offsets(query_starts, key_starts, max(2, int(queries.max())), max(2, int(keys.max())))
            paths = upload(torch.tensor(np.concatenate([path for _, path in chains])))
            self.calls.append(_Call(slice(row, row := row + int(queries.sum())), paths, offsets))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Chained.apply(self, query, key, value)


def _chains_by_call(trie: Trie, spans: Sequence[range]) -> Iterator[list[tuple[range, Array]]]:
    """Each chain with its path."""
    chains: list[tuple[range, Array]] = []
    room = GATHERED_KEYS * len(trie)
    for span in spans:
        breaks = span.start + 1 + np.flatnonzero(np.diff(trie.positions[span.start : span.stop]) != 1)
        for start, stop in itertools.pairwise([span.start, *breaks.tolist(), span.stop]):
            path = np.concatenate([np.flatnonzero(trie.ends[:start] > start), np.arange(start, stop)])
            if len(path) > room:
                yield chains
                chains, room = [], GATHERED_KEYS * len(trie)
            chains.append((range(start, stop), path))
            room -= len(path)
    yield chains


def _gathered(call: _Call, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    return [query[call.rows], key.index_select(0, call.keys), value.index_select(0, call.keys)]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Chained(torch.autograd.Function):
    """The two passes of a `ChainedAttention`."""

    @staticmethod
    def forward(ctx: Any, plan: ChainedAttention, *inputs: Tensor) -> Tensor:
        outputs = [plan.kernel.forward(_gathered(call, *inputs), call.offsets) for call in plan.calls]
        ctx.plan, ctx.kept = plan, [kept for _, kept in outputs]
        result = _joined([part for part, _ in outputs])
        ctx.save_for_backward(*inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        plan, (query, key, value, result), grad = ctx.plan, ctx.saved_tensors, grad.contiguous()
        query_grads = []
        key_grad, value_grad = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
        for call, kept in zip(plan.calls, ctx.kept, strict=True):
            inputs = _gathered(call, query, key, value)
            first, *others = plan.kernel.backward(grad[call.rows], inputs, call.offsets, result[call.rows], kept)
            query_grads.append(first)
            for total, taken in zip((key_grad, value_grad), others, strict=True):
                total.index_add_(0, call.keys, taken.float())
        return None, _joined(query_grads), key_grad.to(key.dtype), value_grad.to(value.dtype)
