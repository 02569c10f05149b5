"""Puts the tower's outputs in the places of a micro-batch's images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from miles.image import Image
from miles.models.vision.forward import TowerModule, pixels_of
from miles.trainer.rank.attention import Upload
from miles.trainer.trie import Array


@dataclass(frozen=True)
class ImageInputs:
    """A micro-batch's images, and for each of this rank's nodes its image and its row in that, or -1."""

    images: list[Image]
    rows: Array
    upload: Upload


@dataclass(frozen=True)
class Additions:
    """What is added at some of the hidden states' `places` after each of the first layers."""

    places: Tensor
    by_layer: list[Tensor]

    def after(self, layer: int, hidden: Tensor) -> Tensor:
        return hidden.index_add(0, self.places, self.by_layer[layer]) if layer < len(self.by_layer) else hidden


def with_images(
    hidden: Tensor, inputs: ImageInputs, module: TowerModule, tp_rank: int, recompute: bool
) -> tuple[Tensor, Additions | None]:
    """`hidden` has this tensor-parallel rank's share of the nodes. It computes only the images that lie there."""
    tower, upload = module.tower, inputs.upload
    learns = torch.is_grad_enabled() and next(module.parameters()).requires_grad
    rows = inputs.rows[tp_rank * len(hidden) : (tp_rank + 1) * len(hidden)]
    places = np.flatnonzero(rows[:, 0] >= 0)
    if not (len(places) or learns):
        return hidden, None
    used, which = np.unique(rows[places, 0], return_inverse=True)
    # Megatron waits for a gradient of every parameter, so a tower that learns runs even without an image.
    blank = torch.zeros(1, tower.sizing.cell, tower.sizing.cell, 3, dtype=torch.uint8)
    outputs = [
        checkpoint(module, upload(each), use_reentrant=False, preserve_rng_state=False)
        if learns and recompute
        else module(upload(each))
        for each in (pixels_of(tower, [inputs.images[i] for i in used]) if len(used) else [blank])
    ]
    sources = np.cumsum([0, *map(len, outputs)])[which] + rows[places, 1]
    at, features = upload(torch.tensor(places)), torch.cat(outputs).index_select(0, upload(torch.tensor(sources)))
    hidden, deep = hidden.index_copy(0, at, features[:, :1]), features[:, 1:]
    by_layer = [deep[:, i : i + 1].detach().requires_grad_(learns) for i in range(deep.shape[1])]
    if learns and by_layer:
        hidden = _CollectGradients.apply(hidden, deep, by_layer)
    return hidden, Additions(at, by_layer)


class _CollectGradients(torch.autograd.Function):
    """Hands the tower the gradients that the layers have left in detached copies of its deep outputs.

    A recomputed layer has a backward pass of its own, which would otherwise go through the tower each time.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, deep: Tensor, copies: list[Tensor]) -> Tensor:
        context.copies = copies
        return hidden.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, torch.cat([each.grad for each in context.copies], 1), None
