"""From a step's groups to its datums. Runs in the driver."""

import statistics
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from miles.algorithms.advantages import overlong_penalty
from miles.algorithms.catalog import Algorithm
from miles.algorithms.plugins import plugin_advantages
from miles.errors import MilesError
from miles.image import Image
from miles.models import ModelSpec
from miles.models.vision.places import Placed, place
from miles.sample import COLUMNS, Group, Sample, scored_tokens, stored_reply
from miles.trainer.datum import UNROUTED, AnyDatum, Datum, Distributions, StepBatch, StoredDatum
from miles.trainer.trie import Array

_PROBE_TOKENS = 32

# A group's usable samples with the same index, each with one advantage, or one for each of its response tokens.
Trajectory = list[tuple[Sample, float | Array]]


@dataclass(frozen=True)
class Batcher:
    """Makes an algorithm's datums for a model."""

    algorithm: Algorithm
    model: ModelSpec
    temperature: float
    max_new_tokens: int

    def __call__(self, groups: Sequence[Group], version: int) -> StepBatch[AnyDatum]:
        """Also sets each usable sample's advantage. The trainer holds weights `version`."""
        batch = self.part(groups, version, None)
        return batch if batch.has_gradient else self.probe(groups, version)

    def divisor(self, groups: Sequence[Group]) -> int:
        """What the sum of these groups' losses is divided by, were they one update: their tokens, or trajectories."""
        if self.algorithm.config.reduction == "token":
            return max(1, sum(scored_tokens(sample) for group in groups for sample in group.usable))
        return max(1, _count_trajectories(groups))

    def part(self, groups: Sequence[Group], version: int, divisor: int | None) -> StepBatch[AnyDatum]:
        """Only what has a gradient. With no `divisor`, each update has its own."""
        config, needs_all = self.algorithm.config, self.algorithm.needs_every_trajectory
        trajectories = [trajectory for group in groups for trajectory in self._trajectories(group)]
        count = max(1, min(config.minibatches, len(trajectories)))
        updates: list[list[AnyDatum]] = [[] for _ in range(count)]
        lengths = []
        numbers: dict[Image, int] = {}
        for number, datums in enumerate(updates):
            members = trajectories[len(trajectories) * number // count : len(trajectories) * (number + 1) // count]
            for trajectory, weight in zip(members, self._token_weights(members, divisor), strict=True):
                if not (needs_all or _has_advantage(trajectory)):
                    continue
                length = 0
                for sample, advantage in trajectory:
                    if stored := self._stored_datum(sample, advantage, weight, version):
                        datums.append(stored)
                        length += stored.count
                    elif len(kept := _scored(sample)):
                        datums.append(self._datum(sample, kept, advantage, weight, version, numbers))
                        length += len(kept)
                lengths += [length] if length else []
        return _batch_of(updates, lengths)

    def probe(self, groups: Sequence[Group], version: int) -> StepBatch[AnyDatum]:
        """For a step with no gradient. To measure the gap to the engine, it has the start of one reply."""
        later = min(self.algorithm.config.minibatches, _count_trajectories(groups)) - 1
        return _batch_of([self._probe(groups, version), *([] for _ in range(later))], [])

    def _trajectories(self, group: Group) -> list[Trajectory]:
        """With what the rewards alone say of each."""
        by_index: dict[int, list[Sample]] = {}
        for sample in group.usable:
            by_index.setdefault(sample.index, []).append(sample)
        episodes, config = list(by_index.values()), self.algorithm.config
        soft_tokens = int((config.overlong_share or 0) * self.max_new_tokens)
        masks = ((sample.column("loss_mask") for sample in samples) for samples in episodes)
        penalties = [overlong_penalty(each, self.max_new_tokens, soft_tokens) for each in masks]
        if config.advantage and episodes:
            return _by_plugin(config.advantage, episodes, penalties)
        if not self.algorithm.advantages:
            return [[(sample, 0.0) for sample in samples] for samples in episodes]
        rewards = [statistics.mean(map(_reward, e)) - less for e, less in zip(episodes, penalties, strict=True)]
        advantages = self.algorithm.advantages(rewards)
        return [[_noted(s, each) for s in samples] for samples, each in zip(episodes, advantages, strict=True)]

    def _token_weights(self, trajectories: Sequence[Trajectory], divisor: int | None) -> list[float]:
        """For each trajectory of one update, the share that each of its scored tokens has in the loss."""
        reduction, count = self.algorithm.config.reduction, divisor or len(trajectories)
        if reduction == "constant":
            return [1 / (count * self.max_new_tokens) for _ in trajectories]
        tokens = [sum(scored_tokens(sample) for sample, _ in each) for each in trajectories]
        if reduction == "token":
            return [1 / (divisor or max(1, sum(tokens)))] * len(trajectories)
        return [1 / (count * max(1, each)) for each in tokens]

    def _datum(
        self,
        sample: Sample,
        kept: Array,
        advantage: float | Array,
        weight: float,
        version: int,
        numbers: dict[Image, int],
    ) -> Datum:
        """`numbers` has those of the batch's images so far, and gets this one's."""
        start, model = len(sample.prompt_ids), self.model
        ids = np.concatenate([np.array(each, np.int32) for each in (sample.prompt_ids, sample.column("response_ids"))])
        if start + kept[0] == 0:
            raise MilesError(f"{_name(sample)} has no prompt_ids, so nothing predicts its first token. Set them.")
        self._check_ids(sample, ids)
        placed = (each for each in self._placed(sample, ids) if each.stop <= start + kept[-1])
        images = tuple((numbers.setdefault(each.image, len(numbers)), each) for each in placed)
        ids = ids[: start + kept[-1] + 1]
        is_scored = np.zeros(len(ids), np.bool_)
        is_scored[start:][kept] = True
        experts = None
        if self.algorithm.config.replay_routing:
            experts = np.full((len(ids) - 1, model.num_layers, model.experts_per_token), UNROUTED, np.int16)
            if sample.routing is not None:
                known = sample.routing.along(ids[:-1])
                experts[: len(known)] = known.reshape(-1, *experts.shape[1:])
        distributions, engine_logprobs = drawn_from(sample, kept, self.temperature)
        arrays: dict[str, Array | float] = {
            "weights": weight,  # With these the loss is a plain sum, however the batch is cut.
            "advantages": advantage[kept].astype(np.float32) if isinstance(advantage, np.ndarray) else advantage,
            "engine": engine_logprobs.astype(np.float32),
            "off_policy": sample.column("weight_versions")[kept] < version,
        }
        return Datum(ids, is_scored, arrays, experts, distributions, images)

    def _stored_datum(
        self, sample: Sample, advantage: float | Array, weight: float, version: int
    ) -> StoredDatum | None:
        """What `_datum` would come to, for a reply that can stay in its depot."""
        reply, start = stored_reply(sample), len(sample.prompt_ids)
        if not (reply and start) or sample.images or isinstance(advantage, np.ndarray):
            return None
        self._check_ids(sample, ids := np.frombuffer(array("i", sample.prompt_ids).tobytes() + reply.opening, np.int32))
        is_stale = np.bool_(reply.version < version)
        arrays = {"weights": weight, "advantages": advantage, "engine": 0.0, "off_policy": is_stale}
        return StoredDatum(ids, start, reply.ticket, arrays, "engine")

    def _check_ids(self, sample: Sample, ids: Array) -> None:
        size = self.model.vocab_size
        if ids.min() < 0 or ids.max() >= size:
            raise MilesError(f"{_name(sample)} has token ids outside 0 to {size - 1}. Use the model's own tokenizer.")

    def _placed(self, sample: Sample, ids: Array) -> list[Placed]:
        try:
            return place(self.model.tower, ids, sample.images, sample.prompt_ids)
        except ValueError as error:
            raise MilesError(f"{_name(sample)} cannot be trained. {error}") from None

    def _probe(self, groups: Sequence[Group], version: int) -> list[AnyDatum]:
        """An on-policy reply if there is one, and one that is cheap to compute."""
        samples = [each for group in groups for each in group.usable if stored_reply(each) or len(_scored(each))]
        if not samples:
            return []
        sample = min(samples, key=lambda s: (-np.max(s.column("weight_versions")), len(s.prompt_ids)))
        kept = _scored(sample)
        first = int((sample.column("weight_versions")[kept] >= version).argmax())
        return [self._datum(sample, kept[: first + _PROBE_TOKENS], 0.0, 0.0, version, {})]


def _count_trajectories(groups: Sequence[Group]) -> int:
    return sum(len({sample.index for sample in group.usable}) for group in groups)


def _batch_of(updates: list[list[AnyDatum]], lengths: list[int]) -> StepBatch[AnyDatum]:
    routed = [d.experts[:, 0, 0] != UNROUTED for datums in updates for d in datums if d.experts is not None]
    metrics = {"train/replayed_routing": float(np.concatenate(routed).mean())} if routed else {}
    return StepBatch(updates, np.array(lengths, np.int64), has_gradient=bool(lengths), metrics=metrics)


def _by_plugin(name: str, episodes: list[list[Sample]], penalties: list[float]) -> list[Trajectory]:
    shown = [
        replace(sample, reward=_reward(sample) - penalty) if penalty else sample
        for samples, penalty in zip(episodes, penalties, strict=True)
        for sample in samples
    ]
    results = iter(plugin_advantages(name, shown))
    return [[_noted(sample, next(results)) for sample in samples] for samples in episodes]


def _noted(sample: Sample, advantage: float | Array) -> tuple[Sample, float | Array]:
    """Sets the sample's own `advantage`: the mean over its scored tokens."""
    if isinstance(advantage, np.ndarray):
        scored = advantage[np.flatnonzero(sample.column("loss_mask"))]
        sample.advantage = float(scored.mean()) if len(scored) else 0.0
    else:
        sample.advantage = advantage
    return sample, advantage


def _has_advantage(trajectory: Trajectory) -> bool:
    return any(each.any() if isinstance(each, np.ndarray) else each for _, each in trajectory)


def _reward(sample: Sample) -> float:
    if sample.reward is None:
        raise MilesError(f"{_name(sample)} has no reward. Give it one, or call sample.fail().")
    return float(sample.reward)


def _scored(sample: Sample) -> Array:
    """Which of the reply's tokens the loss covers."""
    if len({len(sample.column(name)) for name in COLUMNS}) > 1:
        raise MilesError(
            f"{_name(sample)} lacks a loss mask, log-probability or version for some of its tokens. "
            "Add tokens with context.generate() and sample.append_context()."
        )
    return np.flatnonzero(sample.column("loss_mask"))


def drawn_from(sample: Sample, kept: Array, temperature: float) -> tuple[Distributions | None, Array]:
    """Of the reply's tokens at `kept`: the distributions, unless all are plain, and the engine's log-probabilities."""
    logprobs = sample.column("logprobs").astype(np.float64, copy=False)
    if not sample.draws:
        return None, logprobs[kept]
    ids, within = sample.column("response_ids"), logprobs.copy()
    parts, count, sources = [Distributions.plain(1, temperature)], 1, np.zeros(len(ids), np.int64)
    for draws in sample.draws:
        places = np.arange(len(draws.ids)) + draws.start - len(sample.prompt_ids)
        own = np.flatnonzero((places >= 0) & (places < len(ids)))
        is_same = ids[places[own]] == np.array(draws.ids)[own]
        own = own[is_same & (logprobs[places[own]] == np.array(draws.logprobs)[own])]
        sources[places[own]], count = count + own, count + len(draws.ids)
        part = Distributions.plain(len(draws.ids), draws.temperature)
        if draws.sizes:
            part = Distributions(part.temperatures, np.array(draws.sizes), np.array(draws.supports))
            within[places[own]] = np.array(draws.support_logprobs)[own]
        parts.append(part)
    return Distributions.join(parts).select(sources[kept]), within[kept]


def _name(sample: Sample) -> str:
    return f"Sample {sample.index} of row {sample.row}"
