"""Attention for one new token of each request, which reads the KV cache in place.

Copying each request's keys and values out of the cache, as SDPA needs, takes longer than the attention itself.
"""

import torch
from torch import Tensor

from miles.devices.jit import LINE, Floats, Int, Ints, Kernel, Program

_AHEAD = 8  # Slots. They lie anywhere in the cache, so the processor cannot guess the next.


class DecodeAttention:
    """The attention of one decode step, for all of its layers that have the same window.

    Request `i` reads `slots[i, :lengths[i]]` of the caches, or the last `window` of those.
    """

    def __init__(self, slots: Tensor, lengths: Tensor, heads: int, window: int | None = None) -> None:
        if window and window < slots.shape[1]:
            slots = slots.gather(1, (lengths[:, None] - window).clamp(min=0) + torch.arange(window))
            lengths = lengths.clamp(max=window)
        self._requests = slots.long().contiguous(), lengths.long(), slots.shape[1]
        self._scores = torch.full((len(slots), heads, slots.shape[1]), -torch.inf)

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """`query` is [requests, heads, head_dim], and the caches are [slots, kv_heads, head_dim], all in float32."""
        (requests, heads, size), kv_heads = query.shape, keys.shape[1]
        assert (requests, heads) == self._scores.shape[:2] and keys.shape[2] == size and values.shape == keys.shape
        parts, shape = requests * kv_heads, {"kv_heads": kv_heads, "group": heads // kv_heads, "size": size}
        _score(parts, query.contiguous(), keys, self._scores, *self._requests, **shape, scale=scale)
        weights, result = self._scores.softmax(-1), query.new_empty(query.shape)
        if sinks is not None:
            weights *= (self._scores.logsumexp(-1) - sinks).sigmoid()[..., None]
        _mix(parts, weights, values, result, *self._requests, **shape)
        return result


@Kernel
def _score(
    program: Program,
    queries: Floats,
    keys: Floats,
    scores: Floats,
    slots: Ints,
    lengths: Ints,
    width: Int,
    *,
    kv_heads: int,
    group: int,
    size: int,
    scale: float,
) -> None:
    """A part is the query heads of one request that share a key head."""
    request = program.part // kv_heads
    with program.loop(program.part * group, (program.part + 1) * group) as head:
        query, length = (queries + head * size).load(size) * scale, lengths[request]
        with program.loop(0, length) as place:
            key = _read(program, keys, slots, request * width, place, length, kv_heads, size)
            (scores + head * width + place).store((query * key.load(size)).sum())


@Kernel
def _mix(
    program: Program,
    weights: Floats,
    values: Floats,
    result: Floats,
    slots: Ints,
    lengths: Ints,
    width: Int,
    *,
    kv_heads: int,
    group: int,
    size: int,
) -> None:
    request, total = program.part // kv_heads, program.local(size)
    with program.loop(program.part * group, (program.part + 1) * group) as head:
        length = lengths[request]
        total.store(program.constant(0, size))
        with program.loop(0, length) as place:
            value = _read(program, values, slots, request * width, place, length, kv_heads, size)
            total.store(total.load(size) + value.load(size) * (weights + head * width + place).load())
        (result + head * size).store(total.load(size))


def _read(
    program: Program, cache: Floats, slots: Ints, first: Int, place: Int, length: Int, kv_heads: int, size: int
) -> Floats:
    """Where the part's head is for one of its request's slots. A later slot's is fetched meanwhile."""
    own = cache + (program.part - program.part // kv_heads * kv_heads) * size
    later = own + slots[first + (place + _AHEAD).at_most(length - 1)] * (kv_heads * size)
    for offset in range(0, size, LINE):
        (later + offset).prefetch()
    return own + slots[first + place] * (kv_heads * size)
