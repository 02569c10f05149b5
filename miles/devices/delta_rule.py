"""The two kernels of a gated delta net. Unlike the others, autograd knows them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64  # The tokens that the recurrence takes at once.
_NORM_EPS = 1e-6


@dataclass(frozen=True)
class Bounds:
    """Where each of the sequences that lie end to end starts, and then their total: on the device, and on the host."""

    on_device: Tensor
    on_host: Tensor
    chunks: Tensor  # On the device: each chunk's sequence, and its number within that.

    @classmethod
    def of(cls, lengths: Sequence[int], upload: Callable[[Tensor], Tensor]) -> "Bounds":
        starts = torch.tensor([0, *itertools.accumulate(lengths)])
        chunks = [(index, at // CHUNK) for index, length in enumerate(lengths) for at in range(0, length, CHUNK)]
        return cls(upload(starts), starts, upload(torch.tensor(chunks)))


class DeltaKernel:
    """The plain twin, which computes in float32."""

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """SiLU after a causal convolution of each column of [rows, channels]. `taps` is [channels, width]."""
        padded = F.pad(x.float(), (0, 0, taps.shape[1] - 1, 0))
        total = padded[: len(x)] * taps[:, 0]
        for delay, tap in enumerate(taps.T[1:].contiguous(), 1):
            total = total.addcmul(padded[delay : delay + len(x)], tap)
        return F.silu(total).to(x.dtype)

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, states: Tensor, bounds: Bounds
    ) -> tuple[Tensor, Tensor]:
        """Each token's result, and each sequence's last state, from its first in `states`.

        A token does `S *= exp(decay)`, then `S += outer(k, strength * (v - k @ S))`, and gives `q @ S / sqrt(key_dim)`.
        Queries and keys are [tokens, key heads, key_dim], and are brought to unit length here. Values are
        [tokens, value heads, value_dim], and states [sequences, value heads, key_dim, value_dim] in float32.
        """
        repeats = value.shape[1] // key.shape[1]
        query, key = (unit_length(x.float()).repeat_interleave(repeats, 1) for x in (query, key))
        inputs = query * query.shape[2] ** -0.5, key, value.float(), decay[..., None], strength.float()[..., None]
        spans = itertools.pairwise(bounds.on_host.tolist())
        sizes = [[min(CHUNK, stop - at) for at in range(start, stop, CHUNK)] for start, stop in spans]
        chunks = zip(*(x.transpose(0, 1).split(list(itertools.chain(*sizes)), 1) for x in inputs), strict=True)
        results, last = [], []
        for state, own in zip(states.unbind(), sizes, strict=True):
            for chunk in itertools.islice(chunks, len(own)):
                result, state = _recur_at_once(state, *chunk)
                results.append(result.transpose(0, 1))
            last.append(state)
        return torch.cat(results).to(value.dtype), torch.stack(last)


def unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt()


def _recur_at_once(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """For [heads, tokens, ...]. What each token writes depends on what those before it wrote: a triangular system."""
    fallen = decay.cumsum(1)
    is_later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1)
    between = (fallen - fallen.mT).masked_fill(is_later, -torch.inf).exp()  # Masked after exp, the gradient is NaN.
    wanted = strength * (v - fallen.exp() * (k @ state))
    written = torch.linalg.solve_triangular(strength * (k @ k.mT) * between, wanted, upper=False, unitriangular=True)
    result = fallen.exp() * (q @ state) + (q @ k.mT * between) @ written
    return result, fallen[:, -1:].exp() * state + (k * (fallen[:, -1:] - fallen).exp()).mT @ written
