"""Turns a step's groups into what each rank computes. Runs in the driver, without torch."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from miles.algorithms.catalog import needs_every_trajectory, reshapes_advantages
from miles.errors import MilesError
from miles.sample import Group, Sample
from miles.trainer.layout import data_parallel_rank, data_parallel_size
from miles.trainer.spec import TrainerSpec
from miles.trainer.trajectories import Trajectory, sample_name, score_trajectories, token_weights
from miles.trainer.trie import Array, Trie, build_trie, distribute

_PROBE_TOKENS = 32
UNROUTED = -1


@dataclass(frozen=True)
class Scored:
    """The tokens that the loss covers. Each array has one entry for each."""

    rows: Array  # The input that predicts the token: its place in a sequence, or its node in a trie.
    targets: Array
    places: Array  # Among the scored tokens of the whole step, which are numbered one trajectory after another.
    advantages: Array
    weights: Array  # The token's share in its update's loss, which is then a plain sum however the batch is cut.
    engine_logprobs: Array
    off_policy: Array

    def arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    def select(self, which: Array | slice) -> "Scored":
        return Scored(*(array[which] for array in self.arrays()))


_NOTHING = Scored(*(np.empty(0, kind) for kind in (*[np.int32] * 3, *[np.float32] * 3, np.bool_)))


@dataclass(frozen=True)
class MicroBatch:
    trie: Trie
    scored: Scored
    experts: Array | None  # The engine's choices, by node and layer, if they are replayed.


@dataclass(frozen=True)
class RankBatch:
    updates: list[list[MicroBatch]]  # For each optimizer step. One whose gradient is 0 has no micro-batch.
    has_gradient: bool  # If not, the micro-batches are a probe that only measures the gap to the engine.
    # Over all ranks.
    lengths: Array  # The scored tokens of each trajectory that is computed.
    scores: Array | None  # Every token's entry in `Scored.advantages`, if the ranks are to reshape them.
    engine_logprobs: Array  # Every token's, for what looks at whole trajectories.
    metrics: dict[str, float]


@dataclass(frozen=True)
class _Sequence:
    inputs: Array
    scored: Scored
    experts: Array | None

    @functools.cached_property
    def keys(self) -> Array:
        """Tokens in the low 32 bits. A digest of the experts above them keeps differently routed tokens apart."""
        if self.experts is None:
            return self.inputs
        rows = self.experts.reshape(len(self.inputs), -1)
        return (rows @ _digest_factors(rows.shape[1]) << 32) | self.inputs


@functools.cache
def _digest_factors(count: int) -> Array:
    return np.random.default_rng(0).integers(2**32, size=count) | 1


def prepare_batch(groups: list[Group], spec: TrainerSpec, world_size: int, version: int) -> list[RankBatch]:
    """Sets each usable sample's advantage, and returns a batch for each rank. The trainer holds weights `version`."""
    updates, lengths = _plan_updates(score_trajectories(groups, spec), spec, version)
    sequences, has_gradient = list(itertools.chain(*updates)), any(updates)
    scores = None
    if reshapes_advantages(spec.algorithm):
        scores = np.concatenate([_NOTHING.advantages, *(sequence.scored.advantages for sequence in sequences)])
    engine = np.concatenate([_NOTHING.engine_logprobs, *(sequence.scored.engine_logprobs for sequence in sequences)])
    if not has_gradient:
        sequences = updates[0] = _probe(groups, version, spec)

    ranks = data_parallel_size(spec.trainer, world_size)
    shares = [_share_out(update, spec, ranks) for update in updates]
    computed = sum(len(batch.trie) for update in shares for share in update for batch in share)
    metrics: dict[str, float] = {"train/computed_tokens": computed}
    if routed := [each.experts[:, 0, 0] != UNROUTED for each in sequences if each.experts is not None]:
        metrics["train/replayed_routing"] = float(np.concatenate(routed).mean())
    common = has_gradient, np.array(lengths, np.int64), scores, engine, metrics
    batches = [RankBatch([update[rank] for update in shares], *common) for rank in range(ranks)]
    return [batches[data_parallel_rank(spec.trainer, world_size, rank)] for rank in range(world_size)]


def _plan_updates(
    trajectories: list[Trajectory], spec: TrainerSpec, version: int
) -> tuple[list[list[_Sequence]], list[int]]:
    """The sequences of each update, and the lengths of the trajectories that they make up."""
    count = max(1, min(spec.algorithm.minibatches, len(trajectories)))
    needs_all = needs_every_trajectory(spec.algorithm)
    updates, lengths, place = [], [], 0
    for number in range(count):
        members = trajectories[len(trajectories) * number // count : len(trajectories) * (number + 1) // count]
        sequences = []
        for trajectory, weight in zip(members, token_weights(members, spec), strict=True):
            first = place
            for sample, advantage in zip(trajectory.samples, trajectory.advantages, strict=True):
                if (needs_all or trajectory.has_advantage) and any(sample.loss_mask):
                    sequences.append(_sequence(sample, advantage, weight, place, version, spec))
                    place += len(sequences[-1].scored.rows)
            lengths += [place - first] if place > first else []
        updates.append(sequences)
    return updates, lengths


def _sequence(
    sample: Sample, advantage: float | Array, weight: float, place: int, version: int, spec: TrainerSpec
) -> _Sequence:
    ids = np.array(sample.prompt_ids + sample.response_ids, np.int32)
    _check(sample, ids, spec.model.vocab_size)
    kept = np.flatnonzero(sample.loss_mask)
    rows = (kept + len(sample.prompt_ids) - 1).astype(np.int32)
    scored = Scored(
        rows=rows,
        targets=ids[rows + 1],
        places=np.arange(place, place + len(rows), dtype=np.int32),
        advantages=np.full(len(sample.response_ids), advantage, np.float32)[kept],
        weights=np.full(len(rows), weight, np.float32),
        engine_logprobs=np.array(sample.logprobs, np.float32)[kept],
        off_policy=np.array(sample.weight_versions)[kept] < version,
    )
    inputs = ids[: rows[-1] + 1]
    experts = _unrouted(len(inputs), spec)
    if experts is not None and sample.routing is not None:
        known = sample.routing.along(inputs)
        experts[: len(known)] = known.reshape(-1, *experts.shape[1:])
    return _Sequence(inputs, scored, experts)


def _unrouted(length: int, spec: TrainerSpec) -> Array | None:
    shape = (length, spec.model.num_layers, spec.model.experts_per_token)
    return np.full(shape, UNROUTED, np.int16) if spec.algorithm.replay_routing else None


def _check(sample: Sample, ids: Array, vocab_size: int) -> None:
    name = sample_name(sample)
    if {len(sample.loss_mask), len(sample.logprobs), len(sample.weight_versions)} != {len(sample.response_ids)}:
        raise MilesError(
            f"{name} lacks a loss mask, log-probability or version for some of its tokens. "
            "Add tokens with sample.append_sampled() and sample.append_context()."
        )
    if not sample.prompt_ids and sample.loss_mask[0]:
        raise MilesError(f"{name} has no prompt_ids, so nothing predicts its first token. Set them.")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise MilesError(f"{name} has token ids outside 0 to {vocab_size - 1}. Use the model's own tokenizer.")


def _probe(groups: list[Group], version: int, spec: TrainerSpec) -> list[_Sequence]:
    """The start of one reply: on-policy if there is such a reply, and cheap to compute."""
    samples = [sample for group in groups for sample in group.usable if any(sample.loss_mask)]
    if not samples:
        return []
    sample = min(samples, key=lambda s: (-max(s.weight_versions), len(s.prompt_ids)))
    whole = _sequence(sample, 0.0, 0.0, 0, version, spec)
    first = int(whole.scored.off_policy.argmin())
    scored = whole.scored.select(slice(first + _PROBE_TOKENS))
    start = slice(scored.rows[-1] + 1)
    return [_Sequence(whole.inputs[start], scored, None if whole.experts is None else whole.experts[start])]


def _share_out(sequences: Sequence[_Sequence], spec: TrainerSpec, ranks: int) -> list[list[MicroBatch]]:
    """One update's micro-batches, for each data-parallel rank."""
    if not sequences:
        return [[] for _ in range(ranks)]
    trainer, keys = spec.trainer, [sequence.keys for sequence in sequences]
    assert trainer.max_tokens_per_microbatch is not None
    return [
        [_micro_batch([sequences[i] for i in members], spec) for members in bins]
        for bins in distribute(keys, trainer.share_prefix, trainer.max_tokens_per_microbatch, ranks, trainer.pp)
    ]


def _micro_batch(sequences: Sequence[_Sequence], spec: TrainerSpec) -> MicroBatch:
    trie, paths = build_trie([sequence.keys for sequence in sequences], spec.trainer.share_prefix)
    parts = [dataclasses.replace(s.scored, rows=path[s.scored.rows]) for s, path in zip(sequences, paths, strict=True)]
    columns = zip(*(part.arrays() for part in [_NOTHING, *parts]), strict=True)
    if (experts := _unrouted(len(trie), spec)) is not None:
        for sequence, path in zip(sequences, paths, strict=True):
            experts[path] = sequence.experts
    return MicroBatch(trie, Scored(*map(np.concatenate, columns)), experts)
