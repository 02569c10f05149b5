"""A micro-batch as one rank's tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from miles.devices.kernels.plain import Kernels
from miles.models.mixers import DeltaNet
from miles.models.rope import Rope
from miles.trainer.micro_batch import IMAGE_KEYS, MicroBatch
from miles.trainer.rank.attention import Attend, Upload, plan_attention
from miles.trainer.rank.head import Supports
from miles.trainer.rank.images import ImageInputs
from miles.trainer.rank.recurrence import Recurrence
from miles.trainer.rank.rope import rotations
from miles.trainer.spec import TrainerSpec
from miles.trainer.trie import Array


@dataclass(frozen=True)
class Inputs:
    """What a forward pass reads, on the device."""

    # For each of this rank's nodes.
    tokens: Tensor
    rotations: dict[Rope, tuple[Tensor, Tensor]]
    attend: dict[int | None, Attend]  # By window.
    recur: Recurrence | None
    experts: Tensor | None
    images: ImageInputs | None  # If the model has a tower.
    expert_rows: int  # The tokens that each rank brings to the experts, with padding.
    trie_order: Tensor  # Where each node of the trie is once the context-parallel ranks' nodes are concatenated.
    head_rows: Tensor  # The nodes that predict a scored token.
    row_scales: Tensor | None  # The run's temperature over that of each of `head_rows`, where any differs.
    supports: Supports | None
    # For each of this rank's scored tokens.
    rows: Tensor  # An index into `head_rows`.
    targets: Tensor
    places: Tensor
    arrays: dict[str, Tensor]  # The datums' named ones.


def context_spans(length: int, cp: int, cp_rank: int) -> list[range]:
    """A rank's nodes. Later nodes see more keys, so each rank takes an early stretch and a late one."""
    if cp == 1:
        return [range(length)]
    size = length // (2 * cp)
    return [range(part * size, (part + 1) * size) for part in (cp_rank, 2 * cp - 1 - cp_rank)]


def rank_inputs(
    batch: MicroBatch, spec: TrainerSpec, kernels: Kernels, upload: Upload, cp_rank: int, with_experts: bool
) -> Inputs:
    def tensor(array: Array) -> Tensor:
        return upload(torch.tensor(array, dtype=torch.long if array.dtype.kind == "i" else None))

    model, tp, cp = spec.model, spec.layout.tp, spec.layout.cp
    multiple = tp * (2 * cp if cp > 1 else 1)
    trie = batch.trie.padded(multiple)
    widest = max(len(trie), batch.widest + -batch.widest % multiple) if spec.layout.ep > 1 else len(trie)
    spans = [context_spans(len(trie), cp, rank) for rank in range(cp)]
    nodes = np.concatenate([np.arange(span.start, span.stop) for own in spans for span in own]).reshape(cp, -1)
    trie_order = nodes.argsort(axis=None)
    owners, rows = np.divmod(trie_order[batch.scored["nodes"]], nodes.shape[1])
    is_own = owners == cp_rank
    scored = {name: tensor(each[is_own]) for name, each in batch.scored.items() if name != "nodes"}
    drawn = batch.distributions(spec.temperature)
    drawn = drawn and drawn.select(np.flatnonzero(is_own))
    head_rows, rows, scales = _head_rows(rows[is_own], spec.temperature / drawn.temperatures if drawn else None)
    supports = None
    if drawn and len(drawn.supports):
        members_of = np.repeat(np.arange(len(rows)), drawn.sizes)
        supports = Supports(tensor(drawn.supports), tensor(members_of), tensor(drawn.sizes > 0))
    experts = None
    if with_experts and (padded := batch.experts(len(trie))) is not None:
        experts = upload(torch.tensor(padded[nodes[cp_rank]]))
    mixers = [layer.mixer for layer in model.layer_counts]
    windows = dict.fromkeys(mixer.window for mixer in mixers if not isinstance(mixer, DeltaNet))
    taps = max((mixer.taps for mixer in mixers if isinstance(mixer, DeltaNet)), default=0)
    tokens, positions, axes, images = trie.tokens, trie.positions, [], None
    if tower := model.tower:
        shown, image_rows = batch.image_rows(len(trie))
        tokens, axes = np.where(tokens < IMAGE_KEYS, tokens, tower.pad_id), tower.axes
        positions = batch.positions(len(trie)) if axes else positions
        images = ImageInputs(shown, image_rows[nodes[cp_rank]], upload)
    return Inputs(
        tokens=tensor(tokens[nodes[cp_rank]]),
        rotations=rotations(model.layer_counts, tensor(positions[nodes[cp_rank]]), upload, axes),
        images=images,
        attend={window: plan_attention(trie, spans[cp_rank], window, kernels.attention, upload) for window in windows},
        recur=Recurrence(trie, trie_order, taps, kernels.delta_net, upload) if taps else None,
        experts=experts,
        expert_rows=widest // (tp * cp),
        trie_order=tensor(trie_order),
        head_rows=tensor(head_rows),
        row_scales=None if scales is None else tensor(scales),
        supports=supports,
        rows=tensor(rows),
        targets=scored.pop("targets"),
        places=scored.pop("places"),
        arrays=scored,
    )


def _head_rows(nodes: Array, scales: Array | None) -> tuple[Array, Array, Array | None]:
    """A row for each node and scale: the rows' nodes, each token's row, and the rows' scales unless all are 1."""
    if scales is None or (scales == 1).all():
        return *np.unique(nodes, return_inverse=True), None
    pairs, rows = np.unique(np.stack([nodes, scales], 1), axis=0, return_inverse=True)
    return pairs[:, 0].astype(nodes.dtype), rows.reshape(-1), pairs[:, 1].astype(np.float32)
