"""From a router's float32 logits to each token's experts, and their shares in it."""

import torch
from torch import Tensor

from miles.models.feed_forwards import Experts


def choose(spec: Experts, logits: Tensor, bias: Tensor | None) -> Tensor:
    """`bias` is a sigmoid router's."""
    if not spec.sigmoid or bias is None:
        return logits.topk(spec.per_token).indices
    scores = (logits.sigmoid() + bias).unflatten(1, (spec.sigmoid.groups, -1))
    if left_out := spec.sigmoid.groups - spec.sigmoid.chosen_groups:
        worst = scores.topk(2).values.sum(2).topk(left_out, largest=False).indices
        scores = scores.scatter(1, worst[..., None].expand(-1, -1, scores.shape[2]), -torch.inf)
    return scores.flatten(1).topk(spec.per_token).indices


def shares_of(spec: Experts, logits: Tensor, chosen: Tensor) -> Tensor:
    if spec.sigmoid:
        scores = logits.gather(1, chosen).sigmoid()
        return spec.sigmoid.scale * (scores / (scores.sum(1, keepdim=True) + 1e-20) if spec.normalize else scores)
    return logits.gather(1, chosen).softmax(1) if spec.normalize else logits.softmax(1).gather(1, chosen)
