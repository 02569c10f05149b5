"""A gated delta net's convolution and recurrence, which continue from what an engine has kept of each request."""

import torch
import torch.nn.functional as F
from torch import Tensor

from miles.devices.delta_rule import Bounds, DeltaKernel, unit_length

_KERNEL = DeltaKernel()


def convolve(x: Tensor, taps: Tensor, tails: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """The result for [tokens, channels], and the new `tails`: each request's last inputs, as [channels, width - 1]."""
    if len(x) == len(sizes):
        inputs = torch.cat([tails, x[..., None]], -1)
        return F.silu((inputs.float() * taps).sum(-1)).to(x.dtype), inputs[..., 1:]
    rows, kept = [torch.cat([tail.T, own]) for tail, own in zip(tails, x.split(sizes), strict=True)], tails.shape[-1]
    results = [_KERNEL.convolve(each, taps)[kept:] for each in rows]
    return torch.cat(results), torch.stack([each[len(each) - kept :].T for each in rows])


def recur(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, states: Tensor, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    """As `DeltaKernel.recur`, but a decode step takes all requests at once."""
    if len(query) > len(sizes):
        return _KERNEL.recur(query, key, value, decay, strength, states, Bounds.of(sizes, lambda on_host: on_host))
    repeats = value.shape[1] // key.shape[1]
    q, k = (unit_length(x.float()).repeat_interleave(repeats, 1)[:, :, None] for x in (query, key))
    states = states * decay.exp()[..., None, None]
    states.addcmul_(k.mT, strength[..., None, None] * (value[:, :, None] - k @ states))
    return ((q @ states)[:, :, 0] * q.shape[-1] ** -0.5).to(value.dtype), states
