"""Turns a step's groups into what each rank computes. Runs in the driver, without torch."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from miles.algorithms.advantages import grpo_advantages
from miles.errors import MilesError
from miles.sample import Group, Sample
from miles.trainer.layout import data_parallel_rank, data_parallel_size
from miles.trainer.spec import TrainerSpec
from miles.trainer.trie import Array, Trie, build_trie, distribute

_PROBE_TOKENS = 32


@dataclass(frozen=True)
class Scored:
    """The tokens that the loss covers. Each array has one entry for each."""

    rows: Array  # The input that predicts the token: its place in a sequence, or its node in a trie.
    targets: Array
    advantages: Array
    weights: Array  # The token's share in the step's loss, which is then a plain sum however the batch is cut.
    engine_logprobs: Array
    off_policy: Array

    def arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    def select(self, which: Array | slice) -> "Scored":
        return Scored(*(array[which] for array in self.arrays()))


_NOTHING = Scored(*(np.empty(0, kind) for kind in (np.int32, np.int32, np.float32, np.float32, np.float32, np.bool_)))


@dataclass(frozen=True)
class MicroBatch:
    trie: Trie
    scored: Scored


@dataclass(frozen=True)
class RankBatch:
    micro_batches: list[MicroBatch]
    has_gradient: bool  # If not, the micro-batches are a probe that only measures the gap to the engine.
    computed_tokens: int  # Over all ranks.


@dataclass(frozen=True)
class _Sequence:
    inputs: Array
    scored: Scored


def prepare_batch(groups: list[Group], spec: TrainerSpec, world_size: int, version: int) -> list[RankBatch]:
    """Sets each usable sample's advantage, and returns a batch for each rank. The trainer holds weights `version`."""
    trajectories = [trajectory for group in groups for trajectory in _score_trajectories(group)]
    sequences = []
    for trajectory in trajectories:
        if trajectory[0].advantage:
            share = len(trajectories) * sum(sum(sample.loss_mask) for sample in trajectory)
            sequences += [_sequence(s, 1 / share, version, spec) for s in trajectory if any(s.loss_mask)]
    has_gradient = bool(sequences)
    sequences = sequences or _probe(groups, version, spec)

    trainer, ranks = spec.trainer, data_parallel_size(spec.trainer, world_size)
    assert trainer.max_tokens_per_microbatch is not None
    inputs = [sequence.inputs for sequence in sequences]
    shares = [
        [_micro_batch([sequences[i] for i in members], trainer.share_prefix) for members in bins]
        for bins in distribute(inputs, trainer.share_prefix, trainer.max_tokens_per_microbatch, ranks, trainer.pp)
    ]
    computed = sum(len(micro_batch.trie) for micro_batches in shares for micro_batch in micro_batches)
    batches = [RankBatch(micro_batches, has_gradient, computed) for micro_batches in shares]
    return [batches[data_parallel_rank(trainer, world_size, rank)] for rank in range(world_size)]


def _score_trajectories(group: Group) -> list[list[Sample]]:
    by_index: dict[int, list[Sample]] = {}
    for sample in group.usable:
        by_index.setdefault(sample.index, []).append(sample)
    trajectories = list(by_index.values())
    rewards = [statistics.mean(map(_reward, trajectory)) for trajectory in trajectories]
    for trajectory, advantage in zip(trajectories, grpo_advantages(rewards), strict=True):
        for sample in trajectory:
            sample.advantage = advantage
    return trajectories


def _reward(sample: Sample) -> float:
    if sample.reward is None:
        raise MilesError(f"{_name(sample)} has no reward. Give it one, or call sample.fail().")
    return float(sample.reward)


def _sequence(sample: Sample, weight: float, version: int, spec: TrainerSpec) -> _Sequence:
    ids = np.array(sample.prompt_ids + sample.response_ids, np.int32)
    _check(sample, ids, spec.model.vocab_size)
    places = np.flatnonzero(sample.loss_mask)
    rows = (places + len(sample.prompt_ids) - 1).astype(np.int32)
    scored = Scored(
        rows=rows,
        targets=ids[rows + 1],
        advantages=np.full(len(rows), sample.advantage, np.float32),
        weights=np.full(len(rows), weight, np.float32),
        engine_logprobs=np.array(sample.logprobs, np.float32)[places],
        off_policy=np.array(sample.weight_versions)[places] < version,
    )
    return _Sequence(ids[: rows[-1] + 1], scored)


def _check(sample: Sample, ids: Array, vocab_size: int) -> None:
    if {len(sample.loss_mask), len(sample.logprobs), len(sample.weight_versions)} != {len(sample.response_ids)}:
        raise MilesError(
            f"{_name(sample)} lacks a loss mask, log-probability or version for some of its tokens. "
            "Add tokens with sample.append_sampled() and sample.append_context()."
        )
    if not sample.prompt_ids and sample.loss_mask[0]:
        raise MilesError(f"{_name(sample)} has no prompt_ids, so nothing predicts its first token. Set them.")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise MilesError(f"{_name(sample)} has token ids outside 0 to {vocab_size - 1}. Use the model's own tokenizer.")


def _name(sample: Sample) -> str:
    return f"Sample {sample.index} of row {sample.row}"


def _probe(groups: list[Group], version: int, spec: TrainerSpec) -> list[_Sequence]:
    """The start of one reply: on-policy if there is such a reply, and cheap to compute."""
    samples = [sample for group in groups for sample in group.usable if any(sample.loss_mask)]
    if not samples:
        return []
    sample = min(samples, key=lambda s: (-max(s.weight_versions), len(s.prompt_ids)))
    whole = _sequence(sample, 0.0, version, spec)
    first = int(whole.scored.off_policy.argmin())
    scored = whole.scored.select(slice(first + _PROBE_TOKENS))
    return [_Sequence(whole.inputs[: scored.rows[-1] + 1], scored)]


def _micro_batch(sequences: Sequence[_Sequence], share: bool) -> MicroBatch:
    trie, paths = build_trie([sequence.inputs for sequence in sequences], share)
    parts = [dataclasses.replace(s.scored, rows=path[s.scored.rows]) for s, path in zip(sequences, paths, strict=True)]
    columns = zip(*(part.arrays() for part in [_NOTHING, *parts]), strict=True)
    return MicroBatch(trie, Scored(*map(np.concatenate, columns)))
