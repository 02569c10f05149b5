"""The trainer's half of a delta: what has changed in a bucket since the version in the host copy."""

import torch
import torch.distributed as dist
from torch import Tensor

from miles.devices.changes import changed_places
from miles.weights.buckets import Bucket

_LONGEST_GAP = 2**15 - 1  # An element is sent at least this often, changed or not, so that a gap fits in an int16.
_CHUNK = 256 * _LONGEST_GAP  # Elements that are compared at once.
_LARGEST_SHARE = 0.5  # Of the bytes that a delta stands for. A larger one is not worth its work at both ends.


def encode(bucket: Bucket, new: Tensor, old: Tensor) -> Tensor | None:
    """The bytes of `bucket.as_delta`, or None if the bucket is to go whole. `old` may be in host memory."""
    if not bucket.patched:
        return None
    start, dtype = bucket.patched_start, getattr(torch, bucket.dtypes[bucket.patched[0]])
    now, before = new[start:].view(dtype), old[start:].view(dtype)
    room = _LARGEST_SHARE * now.nbytes
    values, gaps, last = [], [], new.new_zeros(1, dtype=torch.int64)
    for offset in range(0, len(now), _CHUNK):
        part = now[offset : offset + _CHUNK]
        places = changed_places(part, before[offset : offset + _CHUNK].to(new.device, non_blocking=True), _LONGEST_GAP)
        if (room := room - len(places) * (dtype.itemsize + 2)) < 0:
            return None
        values.append(part[places])
        gaps.append(places.diff(prepend=last).to(torch.int16))
        last = places[-1:] - _CHUNK
    changed = torch.cat(values)
    if changed.isnan().any():  # To an engine, that means no change.
        return None
    return torch.cat([new[:start], changed.view(torch.uint8), torch.cat(gaps).view(torch.uint8)])


def from_owner(delta: Tensor | None, owner: int, device: torch.device) -> Tensor | None:
    """Collective. Gives every rank the delta that the bucket's owner has made, or has not."""
    size = torch.full((1,), 0 if delta is None else len(delta), device=device)
    dist.broadcast(size, owner)
    if not (nbytes := int(size)):
        return None
    if delta is None:
        delta = torch.empty(nbytes, dtype=torch.uint8, device=device)
    dist.broadcast(delta, owner)
    return delta
