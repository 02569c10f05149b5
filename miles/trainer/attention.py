"""Attention over a trie, in which node `i` sees node `j` if `j <= i < ends[j]`.

Queries are [rows, heads, head_dim], for the nodes in `spans`. Keys and values are [nodes, kv_heads, head_dim].
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miles.devices.attention import Kernel
from miles.errors import MilesError
from miles.trainer.trie import Array, build_trie

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_FLEX_BLOCK = 128


@dataclass(frozen=True)
class _Block:
    rows: slice  # Of the queries.
    nodes: slice  # The same rows, in the trie.
    columns: list[slice]  # The nodes that any of them sees.


class BlockedAttention:
    """torch's SDPA on one block of queries at a time, against only the keys that the block sees.

    A block's keys and mask are rebuilt for the backward pass. Keeping them would take the square of the length.
    """

    def __init__(self, ends: Array, spans: Sequence[range], kernel: Kernel, device: torch.device) -> None:
        self.kernel = kernel
        self._ends = torch.tensor(ends, device=device)
        self._nodes = torch.arange(len(ends), dtype=self._ends.dtype, device=device)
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
    parts = [tensor[columns] for columns in block.columns]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _by_head(rows: Tensor, kv_heads: int) -> Tensor:
    """CUDA's kernel for masks lacks grouped queries, so each key head becomes a batch entry and is broadcast."""
    return rows.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)


class _Blocked(torch.autograd.Function):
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


class FlexAttention:
    """torch's `flex_attention`: one compiled kernel for the whole trie."""

    def __init__(self, ends: Array, spans: Sequence[range], device: torch.device) -> None:
        from torch.nn.attention.flex_attention import BlockMask

        nodes = np.concatenate([np.arange(span.start, span.stop, dtype=ends.dtype) for span in spans])
        # The kernel evaluates the mask on whole blocks, past the end of the last one too.
        padded = np.pad(nodes, (0, -len(nodes) % _FLEX_BLOCK), "edge"), np.pad(ends, (0, -len(ends) % _FLEX_BLOCK))
        node_of, end_of = (torch.tensor(array, device=device) for array in padded)
        rows, columns = node_of.view(-1, _FLEX_BLOCK), end_of.view(-1, _FLEX_BLOCK)
        starts = torch.arange(len(columns), device=device) * _FLEX_BLOCK
        needed = (starts <= rows.amax(1)[:, None]) & (rows.amin(1)[:, None] < columns.amax(1))

        def visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            return (column <= node_of[row]) & (node_of[row] < end_of[column])

        self.mask = BlockMask.from_kv_blocks(
            needed.sum(1).int()[None, None],
            needed.int().argsort(dim=1, descending=True, stable=True).int()[None, None],
            BLOCK_SIZE=_FLEX_BLOCK,
            mask_mod=visible,
            seq_lengths=(len(nodes), len(ends)),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = (x.transpose(0, 1)[None].contiguous() for x in (query, key, value))
        return _flex_kernel()(*inputs, block_mask=self.mask, enable_gqa=True)[0].transpose(0, 1)


@functools.cache
def _flex_kernel() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True)


def check_flex_attention(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> float:
    """Compares the result and gradients of `flex` with those of `sdpa`. Returns the largest relative error."""
    prompt = np.zeros(200, np.int32)
    trie, _ = build_trie([np.append(prompt, np.full(n, n, np.int32)) for n in (1, 90, 150, 333)], share=True)
    spans, generator = [range(len(trie))], torch.Generator().manual_seed(0)
    *inputs, grad = (torch.randn(len(trie), n, 64, generator=generator).to(device, dtype) for n in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in inputs]
    results = []
    for attend in (BlockedAttention(trie.ends, spans, Kernel(256), device), FlexAttention(trie.ends, spans, device)):
        result = attend(*inputs)
        results.append([x.detach().float() for x in (result, *torch.autograd.grad(result, inputs, grad))])
    error = float(torch.stack([(a - b).norm() / a.norm() for a, b in zip(*results, strict=True)]).max())
    if not error <= max(1e-3, 4 * torch.finfo(dtype).eps):
        raise MilesError(f"flex_attention is off by {error:.1e} on this device. Set trainer.attention=sdpa.")
    return error
