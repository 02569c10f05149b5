"""The LM head: log-probabilities of given tokens, from one tile of the vocabulary at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from miles.trainer.layers import add_weight_gradient
from miles.trainer.memory import KEPT_LOGITS

_TILE_STEP = 256


@dataclass(frozen=True)
class Head:
    vocabulary: range  # The ids of this rank's rows. Rows after them are padding, and are never read.
    temperature: float
    tile: int  # Logits computed at once.
    group: dist.ProcessGroup | None = None  # The ranks that share the vocabulary, if there are several.
    kept: int = KEPT_LOGITS

    def score(
        self, weight: Tensor, hidden: Tensor, rows: Tensor, targets: Tensor, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The log-probability of `targets[i]` after `hidden[rows[i]]`, and the entropy of all that could follow it.

        The gradient of `hidden` covers this rank's vocabulary only.
        """
        kept = self.kept if torch.is_grad_enabled() else 0
        return _Logprobs.apply(self, kept, with_entropy, weight, hidden, rows, targets - self.vocabulary.start)

    def tiles(self, rows: int) -> list[slice]:
        size, width = len(self.vocabulary), max(1, self.tile // max(1, rows) // _TILE_STEP) * _TILE_STEP
        return [slice(start, min(start + width, size)) for start in range(0, size, width)]

    def logits(self, weight: Tensor, hidden: Tensor) -> Tensor:
        logits = (hidden @ weight.T).float()
        return logits if self.temperature == 1 else logits.div_(self.temperature)


def _locate(tile: slice, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Where each target is among a tile's flattened logits, and whether it is in the tile at all."""
    columns = targets.clamp(tile.start, tile.stop - 1)
    return rows * (tile.stop - tile.start) + columns - tile.start, columns == targets


def _entropy_part(entropy: Tensor, share: Tensor) -> Tensor:
    """What a set of tokens adds to the entropy, given its share of the probability and the entropy within it."""
    return share * entropy - torch.xlogy(share, share)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        room: int,
        with_entropy: bool,
        weight: Tensor,
        hidden: Tensor,
        rows: Tensor,
        targets: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        chosen = hidden.new_zeros(len(targets), dtype=torch.float32)
        normalizer = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        entropy = torch.zeros_like(normalizer) if with_entropy else None  # Of the tiles so far.
        ctx.kept = {}
        for tile in head.tiles(len(hidden)):
            logits = head.logits(weight[tile], hidden)
            places, inside = _locate(tile, rows, targets)
            chosen = torch.where(inside, logits.view(-1)[places], chosen)
            largest = logits.amax(1)
            exponentials = logits.sub_(largest[:, None]).exp_()
            total, before = exponentials.sum(1), normalizer
            normalizer = torch.logaddexp(normalizer, total.log().add_(largest))
            if entropy is not None:
                own = total.log() - torch.xlogy(exponentials, exponentials).sum(1) / total
                earlier = _entropy_part(entropy, (before - normalizer).exp())
                entropy = earlier + _entropy_part(own, total * (largest - normalizer).exp())
            room -= exponentials.numel()
            if room >= 0:
                ctx.kept[tile.start] = exponentials, largest
        if head.group is not None and len(hidden):
            normalizers = normalizer.new_empty(head.group.size(), len(hidden))
            dist.all_gather(list(normalizers), normalizer, group=head.group)
            dist.all_reduce(chosen, group=head.group)
            before, normalizer = normalizer, normalizers.logsumexp(0)
            if entropy is not None:
                entropy = _entropy_part(entropy, (before - normalizer).exp())
                dist.all_reduce(entropy, group=head.group)
        ctx.head, ctx.weight = head, weight
        ctx.save_for_backward(hidden, rows, targets, normalizer, entropy)
        return chosen - normalizer[rows], None if entropy is None else entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        head, weight, (hidden, rows, targets, normalizer, entropy) = ctx.head, ctx.weight, ctx.saved_tensors
        grad = grad / head.temperature
        row_grad = torch.zeros_like(normalizer).index_add_(0, rows, grad)
        if entropy is not None:  # Its derivative by a logit is -p * (log p + entropy).
            entropy_grad = torch.zeros_like(normalizer).index_add_(0, rows, entropy_grad / head.temperature)
            row_grad += entropy_grad * entropy
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        for tile in head.tiles(len(hidden)):
            exponentials, shift = ctx.kept.pop(tile.start, (None, normalizer))
            if exponentials is None:
                exponentials = head.logits(weight[tile], hidden).sub_(shift[:, None]).exp_()
            scale = (shift - normalizer).exp()
            if entropy is None:
                logits_grad = exponentials.mul_((-row_grad * scale)[:, None])
            else:
                chances = exponentials.mul_(scale[:, None])
                logits_grad = torch.xlogy(chances, chances).mul_(-entropy_grad[:, None])
                logits_grad.addcmul_(chances, -row_grad[:, None])
            places, inside = _locate(tile, rows, targets)
            logits_grad.view(-1).index_add_(0, places, grad * inside)
            logits_grad = logits_grad.to(hidden.dtype)
            hidden_grad += logits_grad @ weight[tile]
            add_weight_gradient(hidden, logits_grad, weight.main_grad[tile])
        return None, None, None, None, hidden_grad.to(hidden.dtype), None, None
