"""The onload -> train, save_model -> offload bracket: the only way to the trainer."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from miles.algorithms.datums import Batcher
from miles.errors import BracketError, MilesError
from miles.job.packer import Packer
from miles.job.workers import Workers
from miles.plan.memory import Offload
from miles.rollout.batches import Batch
from miles.rundir.journal import Journal
from miles.sample import Group
from miles.stored import DepotLost
from miles.trainer import TrainerSpec, pack
from miles.trainer.group import RankGroup, TrainerLost
from miles.trainer.micro_batch import RankBatch
from miles.weights.sender import SendingWorker

log = logging.getLogger(__name__)

_DEFAULT_MAX_GAP = {"float32": 1e-3, "bfloat16": 0.1}
_TURNS_TO_CALL = 16  # Of the event loop, in which calls leave for the ranks. Packing then holds it.
_UNWIND_S = 60.0  # After an error on one rank, the others may be stuck in a collective.


class Trainer:
    """The trainer, for as long as it holds its devices."""

    def __init__(self, devices: "Devices") -> None:
        self._devices = devices
        self.is_held = True
        self._packer: Packer | None = None

    @property
    def _ranks(self) -> RankGroup[SendingWorker]:
        if not self.is_held:
            raise BracketError("The trainer was used outside its bracket. Use `async with devices.training()`.")
        return self._devices.ranks

    async def load(self, checkpoint: Path | None, *, weights_only: bool) -> None:
        await self._ranks.all(SendingWorker.load, checkpoint, weights_only=weights_only)

    async def accumulate(self, step: int, groups: Sequence[Group]) -> None:
        """Adds up the gradient of some of a step's groups. It changes no weight, and `train` does the rest."""
        with self._devices.stopwatch.phase("train"):
            await self._add(self._packer_of(step).early(groups))

    async def train(self, batch: Batch) -> None:
        ranks, devices, packer = self._ranks, self._devices, self._packer_of(batch.step)
        self._packer = None
        with devices.stopwatch.phase("train"):
            parts = await self._pack_rest(packer, batch.groups)
            devices.step = None
            staging = asyncio.create_task(devices.journal.stage_samples(batch, devices.workers.depots))
            try:  # If the samples cannot be written, the step still counts, so that it can be saved.
                metrics = (await ranks.each(SendingWorker.train, parts))[0] | packer.metrics
                devices.journal.record |= metrics | {"train/logprob_alarm": int(_raises_alarm(metrics, devices.spec))}
                devices.journal.add_batch(batch)
                devices.step = batch.step
                await staging
            except DepotLost:  # But a restart can do the step again, with its samples.
                devices.step = None
                raise
            finally:
                staging.cancel()
                await asyncio.gather(staging, return_exceptions=True)
        devices.journal.commit_samples(batch)
        if metrics["train/skipped"]:
            log.warning("Step %d had a gradient that is not finite, and changed no weight.", batch.step)

    async def losses(self, groups: Sequence[Group]) -> list[float]:
        """For each trajectory, the negative log-likelihood of its scored tokens, added up."""
        ranks, devices = self._ranks, self._devices
        parts = pack(devices.batcher(groups, 0), devices.spec, len(ranks))
        return (await ranks.each(SendingWorker.losses, parts))[0]

    async def save_model(self, folder: Path, *, background: bool) -> None:
        await self._ranks.all(SendingWorker.save_model, folder, background)

    async def export_hf(self, folder: Path) -> None:
        await self._ranks.all(SendingWorker.export_hf, folder)

    async def publish(self, version: int) -> None:
        ranks, devices = self._ranks, self._devices
        if devices.offload.trainer:  # Makes room for the engine's weights.
            await ranks.all(SendingWorker.offload_optimizer)
        with devices.stopwatch.phase("sync"):
            devices.journal.record["weights/sent_bytes"] = await devices.workers.publish(version)

    def _packer_of(self, step: int) -> Packer:
        self._packer = self._packer or Packer(self._devices.batcher, self._devices.spec, len(self._ranks), step - 1)
        return self._packer

    async def _add(self, parts: Sequence[RankBatch] | None) -> None:
        if parts:
            await self._ranks.each(SendingWorker.train, parts)

    async def _pack_rest(self, packer: Packer, groups: Sequence[Group]) -> list[RankBatch]:
        if not (head := packer.head(groups)):
            return packer.last(groups)
        adding = asyncio.create_task(self._add(packer.early(head)))
        try:
            for _ in range(_TURNS_TO_CALL):
                await asyncio.sleep(0)
            return packer.last(groups)
        finally:
            await adding


class Devices:
    """The job's devices, which `training` hands to the trainer and takes back.

    `step` is the one that the trainer holds and the journal has, or None during an update.
    """

    def __init__(self, workers: Workers, batcher: Batcher, offload: Offload, journal: Journal) -> None:
        self.workers, self.batcher, self.offload, self.journal = workers, batcher, offload, journal
        self.spec, self.ranks, self.stopwatch = workers.spec, workers.ranks, workers.stopwatch
        self.step: int | None = 0

    @asynccontextmanager
    async def training(self) -> AsyncIterator[Trainer]:
        with self.stopwatch.phase("switch"):
            engines_asleep = self.workers.engines_asleep(self.offload)
            async with self.workers.lease.training(), engines_asleep, self._onloaded() as trainer:
                yield trainer

    @asynccontextmanager
    async def _onloaded(self) -> AsyncIterator[Trainer]:
        trainer = Trainer(self)
        try:
            await self.ranks.all(SendingWorker.onload)
            yield trainer
        except Exception as error:
            await self._unwind(error)
            raise
        finally:
            trainer.is_held = False
        moved = await self.ranks.all(SendingWorker.offload, self.offload.trainer)
        self.journal.record["train/offloaded_bytes"] = sum(moved)

    async def _unwind(self, error: Exception) -> None:
        """The first error is the one to report, unless it turns out to come from a rank's death."""
        try:
            await asyncio.wait_for(self.ranks.all(SendingWorker.offload, self.offload.trainer), _UNWIND_S)
        except TrainerLost as lost:
            if not isinstance(error, TrainerLost):
                raise lost from error
        except (MilesError, TimeoutError):
            self.ranks.stuck = True
        finally:
            if self.ranks.lost or self.ranks.stuck:  # It may still fill the devices, so no engine is to wake.
                await self.workers.stop_engines()


def _raises_alarm(metrics: dict[str, float], spec: TrainerSpec) -> bool:
    """Only tokens sampled from the trainer's own version count. Older ones are meant to differ."""
    gap = metrics.get("train/on_policy_logprob_abs_diff", 0.0)
    limit = spec.trainer.max_logprob_diff or _DEFAULT_MAX_GAP[spec.dtype]
    if gap <= limit:
        return False
    log.warning(
        "ALARM: the trainer's log-probabilities differ from the engine's by %.2g, above trainer.max_logprob_diff=%g. "
        "They do not see the same weights or tokens: check engine.args and rollout plug-ins, and run `miles doctor`.",
        gap,
        limit,
    )
    return True
