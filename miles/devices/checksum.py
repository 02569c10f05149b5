"""A checksum of weights that does not depend on how they are sharded, fused, padded or widened."""

import torch

_CHUNK = 1 << 20
MODULUS = 1 << 64


def checksum(tensor: torch.Tensor) -> int:
    """The sum of the elements' bit patterns in float32. It is exact on any device, and the parts' sums add up."""
    # In chunks, because torch widens all of its input before it sums.
    chunks = tensor.detach().reshape(-1).split(_CHUNK)
    if tensor.dtype == torch.bfloat16:  # It is the upper half of a float32.
        return (int(sum(chunk.view(torch.int16).sum(dtype=torch.int64) for chunk in chunks)) << 16) % MODULUS
    return int(sum(chunk.float().view(torch.int32).sum(dtype=torch.int64) for chunk in chunks)) % MODULUS
