"""Finds and fills in the elements in which two versions of the weights differ, to the bit."""

import numpy as np
import torch
from torch import Tensor

_BITS = {2: torch.int16, 4: torch.int32}
_CHUNK = 1 << 24


def changed_places(new: Tensor, old: Tensor, and_every: int) -> Tensor:
    """The indices at which two vectors differ, and the multiples of `and_every`. On a GPU, the host waits for them."""
    new, old = _bits(new), _bits(old)
    if new.is_cpu:  # numpy takes a quarter of torch's time.
        differs = new.numpy() != old.numpy()
        differs[::and_every] = True
        return torch.from_numpy(np.flatnonzero(differs))
    mask = new != old
    mask[::and_every] = True
    return mask.nonzero()[:, 0]


def fill_in(new: Tensor, old: Tensor) -> None:
    """Replaces each NaN in `new` by its element in `old`, which is used up.

    It is `where(new.isnan(), old, new)`, in operators that have no booleans and so are vectorized on a CPU.
    """
    rows = max(1, _CHUNK * len(new) // new.numel())
    for target, source in zip(new.split(rows), old.split(rows), strict=True):
        is_nan = _bits(torch.ne(target, target, out=torch.empty_like(target))).clamp_(max=1)
        _bits(target).bitwise_xor_(_bits(source).bitwise_xor_(_bits(target)).mul_(is_nan))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize])
