"""The LM head: log-probabilities of given tokens, from one tile of the vocabulary at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from miles.devices.kernels.plain import Kernels, SoftmaxGradient, locate
from miles.trainer.memory import KEPT_LOGITS
from miles.trainer.rank.operators import main_grad

_TILE_STEP = 256


@dataclass(frozen=True)
class Supports:
    """The ids that top-p or top-k left for some of the targets to be drawn from."""

    ids: Tensor
    owners: Tensor  # For each id, its target's index.
    is_cut: Tensor  # For each target, whether it has a support.


@dataclass(frozen=True)
class Head:
    """A rank's part of the head. The weight is given to each call, because it may be the embedding's."""

    kernels: Kernels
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

    def score_within(
        self, weight: Tensor, hidden: Tensor, rows: Tensor, targets: Tensor, supports: Supports, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        """As `score`, with each distribution renormalised over its support, whose ids are scored as more targets."""
        count, owners = len(targets), supports.owners
        all_rows, all_targets = torch.cat([rows, rows[owners]]), torch.cat([targets, supports.ids])
        found, entropy = self.score(weight, hidden, all_rows, all_targets, with_entropy)
        logprobs, members = found[:count], found[count:]
        largest = logprobs.detach().scatter_reduce(0, owners, members.detach(), "amax")
        totals = torch.zeros_like(largest).index_add(0, owners, (members - largest[owners]).exp())
        masses = torch.where(supports.is_cut, (totals + ~supports.is_cut).log() + largest, 0.0)
        if entropy is not None:
            within = members - masses[owners]
            cut_entropy = torch.zeros_like(largest).index_add(0, owners, -within.exp() * within)
            entropy = torch.where(supports.is_cut, cut_entropy, entropy[:count])
        return logprobs - masses, entropy

    def tiles(self, rows: int) -> list[range]:
        ids, width = range(len(self.vocabulary)), max(1, self.tile // max(1, rows) // _TILE_STEP) * _TILE_STEP
        return [ids[start : start + width] for start in ids[::width]]


def _joined(normalizers: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The log-sum-exp and the entropy of a whole, from those of its parts: [parts, rows]."""
    normalizer = normalizers.logsumexp(0)
    if entropies is None:
        return normalizer, None
    shares = (normalizers - normalizer).exp()
    return normalizer, torch.where(shares > 0, shares * entropies - torch.xlogy(shares, shares), 0.0).sum(0)


def _from_all(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    everyone = own.new_empty(group.size(), len(own))
    dist.all_gather(list(everyone), own, group=group)
    return everyone


class _Logprobs(torch.autograd.Function):
    """`Head.score` and its gradient. Tiles of logits that there was no room to keep are computed again."""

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
        tiles, chosen = head.tiles(len(hidden)), hidden.new_zeros(len(targets), dtype=torch.float32)
        normalizers = chosen.new_empty(len(tiles), len(hidden))
        entropies = torch.empty_like(normalizers) if with_entropy else None
        ctx.kept = {}
        for number, tile in enumerate(tiles):
            logits = hidden @ weight[tile.start : tile.stop].T
            places, inside = locate(tile, rows, targets)
            chosen = torch.where(inside, logits.view(-1)[places], chosen)
            normalizers[number], entropy = head.kernels.softmax_tile(logits, head.temperature, with_entropy)
            if entropies is not None and entropy is not None:
                entropies[number] = entropy
            room -= logits.numel()
            if room >= 0:
                ctx.kept[tile] = logits
            del logits
        normalizer, entropy = _joined(normalizers, entropies)
        if head.group is not None and len(hidden):
            dist.all_reduce(chosen, group=head.group)
            entropies = None if entropy is None else _from_all(entropy, head.group)
            normalizer, entropy = _joined(_from_all(normalizer, head.group), entropies)
        ctx.head, ctx.weight = head, weight
        ctx.save_for_backward(hidden, rows, targets, normalizer, entropy)
        return chosen / head.temperature - normalizer[rows], None if entropy is None else entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        head, weight, (hidden, rows, targets, normalizer, entropy) = ctx.head, ctx.weight, ctx.saved_tensors
        grad, kernels, weight_grad = (
            grad / head.temperature,
            head.kernels,
            main_grad(weight) if weight.requires_grad else None,
        )
        of_row, of_entropy = torch.zeros_like(normalizer).index_add_(0, rows, grad), None
        if entropy is not None:  # Its derivative by a logit is -p * (log p + entropy).
            of_entropy = torch.zeros_like(normalizer).index_add_(0, rows, entropy_grad / head.temperature)
            of_row += of_entropy * entropy
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(len(hidden) + 1, device=rows.device), out_int32=True)
        gradient = SoftmaxGradient(normalizer, of_row, of_entropy, rows, targets[order], grad[order], starts)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        for tile in head.tiles(len(hidden)):
            own = weight[tile.start : tile.stop]
            logits = ctx.kept.pop(tile) if tile in ctx.kept else hidden @ own.T
            logits = kernels.softmax_tile_backward(logits, head.temperature, tile.start, gradient)
            kernels.add_product(hidden_grad, logits, own)
            if weight_grad is not None:
                kernels.add_product(weight_grad[tile.start : tile.stop], logits.T, hidden)
            del logits
        return None, None, None, None, hidden_grad.to(hidden.dtype), None, None
