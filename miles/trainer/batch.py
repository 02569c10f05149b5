"""Shares a step's datums out among the ranks. Runs in the driver, without torch."""

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from miles.trainer.datum import AnyDatum, Datum, StepBatch
from miles.trainer.layout import data_parallel_rank, data_parallel_size
from miles.trainer.micro_batch import MicroBatch, RankBatch, trie_keys
from miles.trainer.spec import TrainerSpec
from miles.trainer.trie import distribute, trie_size


def pack(batch: StepBatch[AnyDatum], spec: TrainerSpec, world_size: int) -> list[RankBatch]:
    """A batch for each rank. The ranks of one replica get the same object."""
    replicas, shares, computed, first = data_parallel_size(spec.layout, world_size), [], 0, 0
    for datums in batch.updates:
        places = list(itertools.accumulate((datum.count for datum in datums), initial=first))
        by_replica, tokens = _share_out(datums, places, spec, replicas)
        shares.append(by_replica)
        computed, first = computed + tokens, places[-1]
    metrics = {"train/computed_tokens": computed} | batch.metrics
    common = batch.lengths, batch.has_gradient, metrics, batch.carried, batch.is_last
    batches = [StepBatch(list(own), *common) for own in zip(*shares, strict=True)]
    return [batches[data_parallel_rank(spec.layout, world_size, rank)] for rank in range(world_size)]


def _share_out(
    datums: Sequence[AnyDatum], places: Sequence[int], spec: TrainerSpec, replicas: int
) -> tuple[list[list[MicroBatch]], int]:
    """One update's micro-batches for each replica, and how many tokens they compute.

    A stored reply counts as sharing nothing after its first few tokens, so a trie may come out smaller.
    """
    if not datums:
        return [[] for _ in range(replicas)], 0
    trainer, keys = spec.trainer, list(map(trie_keys, datums))
    assert trainer.max_tokens_per_microbatch is not None
    share, key_cost = trainer.share_prefix, spec.model.flops_per_key / spec.model.flops_per_token
    lengths, budget = [datum.inputs for datum in datums], trainer.max_tokens_per_microbatch
    by_replica = distribute(keys, share, budget, replicas, spec.layout.pp, key_cost, lengths)

    def size(members: list[int]) -> int:
        return trie_size([keys[i] for i in members], share) + sum(lengths[i] - len(keys[i]) for i in members)

    sizes = np.array([list(map(size, bins)) for bins in by_replica])
    types = {name: str(getattr(values, "dtype", "float32")) for name, values in datums[0].arrays.items()}
    widest = sizes.max(0).tolist()

    def micro_batch(members: list[int], most: int) -> MicroBatch:
        own = cast(list[Datum], [datums[i] for i in members])  # The rank fetches any that are stored.
        return MicroBatch(own, [places[i] for i in members], types, share, most)

    return [list(map(micro_batch, bins, widest)) for bins in by_replica], int(sizes.sum())
