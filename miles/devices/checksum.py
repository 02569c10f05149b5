"""A checksum of weights that does not depend on how they are sharded, fused or padded."""

import torch

_BITS = {2: torch.int16, 4: torch.int32}
_CHUNK = 1 << 20
MODULUS = 1 << 64


def checksum(tensor: torch.Tensor) -> int:
    """The sum of the elements' bit patterns. It is exact on any device, and the parts' sums add up to the whole's."""
    bits = tensor.detach().reshape(-1).view(_BITS.get(tensor.element_size(), torch.uint8))
    # In chunks, because torch widens all of its input before it sums.
    return int(sum(chunk.sum(dtype=torch.int64) for chunk in bits.split(_CHUNK))) % MODULUS
