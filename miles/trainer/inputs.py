"""A micro-batch as one rank's tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from miles.devices.runtime import Device
from miles.trainer.attention import Attend, BlockedAttention, FlexAttention
from miles.trainer.micro_batch import MicroBatch
from miles.trainer.rope import rotation
from miles.trainer.spec import TrainerSpec
from miles.trainer.trie import Array


@dataclass(frozen=True)
class Inputs:
    # For each of this rank's nodes.
    tokens: Tensor
    cos: Tensor
    sin: Tensor
    attend: Attend
    experts: Tensor | None
    trie_order: Tensor  # Where each node of the trie is once the context-parallel ranks' nodes are concatenated.
    head_rows: Tensor  # The nodes that predict a scored token.
    # For each of this rank's scored tokens.
    rows: Tensor  # An index into `head_rows`.
    targets: Tensor
    places: Tensor
    advantages: Tensor
    weights: Tensor
    engine_logprobs: Tensor
    off_policy: Tensor


def context_spans(length: int, cp: int, cp_rank: int) -> list[range]:
    """A rank's nodes. Later nodes see more keys, so each rank takes an early stretch and a late one."""
    if cp == 1:
        return [range(length)]
    size = length // (2 * cp)
    return [range(part * size, (part + 1) * size) for part in (cp_rank, 2 * cp - 1 - cp_rank)]


def rank_inputs(batch: MicroBatch, spec: TrainerSpec, device: Device, cp_rank: int) -> Inputs:
    def tensor(array: Array) -> Tensor:
        return torch.tensor(array, dtype=torch.long if array.dtype.kind == "i" else None, device=device.torch_device)

    cp = spec.trainer.cp
    trie = batch.trie.padded(spec.trainer.tp * (2 * cp if cp > 1 else 1))
    spans = [context_spans(len(trie), cp, rank) for rank in range(cp)]
    nodes = np.concatenate([np.arange(span.start, span.stop) for own in spans for span in own]).reshape(cp, -1)
    trie_order = nodes.argsort(axis=None)
    owners, rows = np.divmod(trie_order[batch.scored.rows], nodes.shape[1])
    scored = batch.scored.select(owners == cp_rank)
    head_rows, rows = np.unique(rows[owners == cp_rank], return_inverse=True)
    cos, sin = rotation(spec.model.rope, spec.model.head_dim, tensor(trie.positions[nodes[cp_rank]]))
    attend: Attend
    if spec.trainer.attention == "flex":
        attend = FlexAttention(trie.ends, spans[cp_rank], device.torch_device)
    else:
        attend = BlockedAttention(trie.ends, spans[cp_rank], device.attention, device.torch_device)
    experts = None
    if spec.algorithm.replay_routing:
        padded = batch.experts(len(trie), spec.model.num_layers, spec.model.experts_per_token)
        experts = torch.tensor(padded[nodes[cp_rank]], device=device.torch_device)
    return Inputs(
        tokens=tensor(trie.tokens[nodes[cp_rank]]),
        cos=cos,
        sin=sin,
        attend=attend,
        experts=experts,
        trie_order=tensor(trie_order),
        head_rows=tensor(head_rows),
        rows=tensor(rows),
        targets=tensor(scored.targets),
        places=tensor(scored.places),
        advantages=tensor(scored.advantages),
        weights=tensor(scored.weights),
        engine_logprobs=tensor(scored.engine_logprobs),
        off_policy=tensor(scored.off_policy),
    )
