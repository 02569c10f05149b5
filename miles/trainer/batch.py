"""Turns a step's groups into what each rank computes. Runs in the driver, without torch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from miles.algorithms.catalog import needs_every_trajectory
from miles.errors import MilesError
from miles.sample import COLUMNS, Group, Sample, column
from miles.trainer.distributions import drawn_from
from miles.trainer.layout import data_parallel_rank, data_parallel_size
from miles.trainer.micro_batch import UNROUTED, Line, MicroBatch
from miles.trainer.spec import TrainerSpec
from miles.trainer.trajectories import Trajectory, sample_name, score_trajectories, token_weights
from miles.trainer.trie import Array, distribute, trie_size

_PROBE_TOKENS = 32


@dataclass(frozen=True)
class RankBatch:
    updates: list[list[MicroBatch]]  # For each optimizer step. One whose gradient is 0 has no micro-batch.
    has_gradient: bool  # If not, the micro-batches are a probe that only measures the gap to the engine.
    # Over all ranks.
    lengths: Array  # The scored tokens of each trajectory that is computed.
    metrics: dict[str, float]


def prepare_batch(groups: list[Group], spec: TrainerSpec, world_size: int, version: int) -> list[RankBatch]:
    """Sets each usable sample's advantage, and returns a batch for each rank. The trainer holds weights `version`.

    The ranks of one replica get the same object.
    """
    updates, lengths = _plan_updates(score_trajectories(groups, spec), spec, version)
    if not (has_gradient := any(updates)):
        updates[0] = _probe(groups, version, spec)
    ranks = data_parallel_size(spec.layout, world_size)
    shares, computed = zip(*(_share_out(update, spec, ranks) for update in updates), strict=True)
    metrics: dict[str, float] = {"train/computed_tokens": sum(computed)}
    lines = itertools.chain(*updates)
    if routed := [line.experts[:, 0, 0] != UNROUTED for line in lines if line.experts is not None]:
        metrics["train/replayed_routing"] = float(np.concatenate(routed).mean())
    common = has_gradient, np.array(lengths, np.int64), metrics
    batches = [RankBatch([update[rank] for update in shares], *common) for rank in range(ranks)]
    return [batches[data_parallel_rank(spec.layout, world_size, rank)] for rank in range(world_size)]


def _plan_updates(
    trajectories: list[Trajectory], spec: TrainerSpec, version: int
) -> tuple[list[list[Line]], list[int]]:
    """The lines of each update, and the lengths of the trajectories that they make up."""
    count = max(1, min(spec.algorithm.minibatches, len(trajectories)))
    needs_all = needs_every_trajectory(spec.algorithm)
    updates, lengths, place = [], [], 0
    for number in range(count):
        members = trajectories[len(trajectories) * number // count : len(trajectories) * (number + 1) // count]
        lines = []
        for trajectory, weight in zip(members, token_weights(members, spec), strict=True):
            first = place
            for sample, advantage in zip(trajectory.samples, trajectory.advantages, strict=True):
                if (needs_all or trajectory.has_advantage) and len(kept := _scored(sample)):
                    lines.append(_line(sample, kept, advantage, weight, place, version, spec))
                    place += len(kept)
            lengths += [place - first] if place > first else []
        updates.append(lines)
    return updates, lengths


def _scored(sample: Sample) -> Array:
    """Which of the reply's tokens the loss covers."""
    if len({len(column(sample, name)) for name in COLUMNS}) > 1:
        raise MilesError(
            f"{sample_name(sample)} lacks a loss mask, log-probability or version for some of its tokens. "
            "Add tokens with context.generate() and sample.append_context()."
        )
    return np.flatnonzero(np.array(column(sample, "loss_mask"), np.bool_))


def _line(
    sample: Sample, kept: Array, advantage: float | Array, weight: float, place: int, version: int, spec: TrainerSpec
) -> Line:
    start, model = len(sample.prompt_ids), spec.model
    ids = np.concatenate([np.array(each, np.int32) for each in (sample.prompt_ids, column(sample, "response_ids"))])
    if start + kept[0] == 0:
        raise MilesError(f"{sample_name(sample)} has no prompt_ids, so nothing predicts its first token. Set them.")
    if ids.min() < 0 or ids.max() >= model.vocab_size:
        raise MilesError(
            f"{sample_name(sample)} has token ids outside 0 to {model.vocab_size - 1}. Use the model's own tokenizer."
        )
    ids = ids[: start + kept[-1] + 1]
    is_scored = np.zeros(len(ids), np.bool_)
    is_scored[start:][kept] = True
    experts = None
    if spec.algorithm.replay_routing:
        experts = np.full((len(ids) - 1, model.num_layers, model.experts_per_token), UNROUTED, np.int16)
        if sample.routing is not None:
            known = sample.routing.along(ids[:-1])
            experts[: len(known)] = known.reshape(-1, *experts.shape[1:])
    distributions, engine_logprobs = drawn_from(sample, kept, spec.temperature)
    return Line(
        ids=ids,
        is_scored=is_scored,
        experts=experts,
        first_place=place,
        weight=weight,
        advantages=advantage[kept].astype(np.float32) if isinstance(advantage, np.ndarray) else advantage,
        engine_logprobs=engine_logprobs.astype(np.float32),
        distributions=distributions,
        off_policy=np.array(column(sample, "weight_versions"))[kept] < version,
    )


def _probe(groups: list[Group], version: int, spec: TrainerSpec) -> list[Line]:
    """The start of one reply: on-policy if there is such a reply, and cheap to compute."""
    samples = [sample for group in groups for sample in group.usable if len(_scored(sample))]
    if not samples:
        return []
    sample = min(samples, key=lambda s: (-np.max(column(s, "weight_versions")), len(s.prompt_ids)))
    kept = _scored(sample)
    first = int((np.array(column(sample, "weight_versions"))[kept] >= version).argmax())
    return [_line(sample, kept[: first + _PROBE_TOKENS], 0.0, 0.0, 0, version, spec)]


def _share_out(lines: Sequence[Line], spec: TrainerSpec, ranks: int) -> tuple[list[list[MicroBatch]], int]:
    """One update's micro-batches for each data-parallel rank, and how many tokens they compute."""
    if not lines:
        return [[] for _ in range(ranks)], 0
    trainer, keys = spec.trainer, [line.keys() for line in lines]
    assert trainer.max_tokens_per_microbatch is not None
    share, key_cost = trainer.share_prefix, spec.model.flops_per_key / spec.model.flops_per_token
    by_rank = distribute(keys, share, trainer.max_tokens_per_microbatch, ranks, spec.layout.pp, key_cost)
    sizes = np.array([[trie_size([keys[i] for i in each], share) for each in bins] for bins in by_rank])
    widest = sizes.max(0).tolist()
    batches = [
        [MicroBatch([lines[i] for i in each], share, most) for each, most in zip(bins, widest, strict=True)]
        for bins in by_rank
    ]
    return batches, int(sizes.sum())
