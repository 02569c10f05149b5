"""Wires a plan's parts into a job, and takes them apart again."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

from miles.cluster.signals import Stop
from miles.errors import Interrupted
from miles.job.arrival import Arrival
from miles.job.bracket import Devices
from miles.job.checkpoints import Checkpoints
from miles.job.evaluation import Evaluation
from miles.job.parts import make_sampler, make_source
from miles.job.tracker import tracked
from miles.job.validation import measure_losses
from miles.job.workers import Workers
from miles.plan.plan import Plan
from miles.resume.changes import rewind_changes
from miles.resume.rosters import drawn_before
from miles.rollout.batches import Batch
from miles.rollout.early import EarlyParts
from miles.rollout.hooks import AllHooks
from miles.rollout.progress import Progress
from miles.rundir.directory import RunDirectory
from miles.rundir.journal import Journal
from miles.rundir.state import TRAINER_FOLDER, find_checkpoint, read_state
from miles.tracking.stopwatch import Stopwatch
from miles.weights.sender import SendingWorker

log = logging.getLogger(__name__)


class Job:
    """One set of workers, from the newest checkpoint in the run's folder. Its start counts from `began`, or now."""

    def __init__(self, plan: Plan, workers: Workers, directory: RunDirectory, stop: Stop, began: float = 0) -> None:
        config, self._began = plan.config, began or time.time()
        self.plan, self.directory, self.stop = plan, directory, stop
        self.workers, self.ranks, self.lease, self.stopwatch = workers, workers.ranks, workers.lease, workers.stopwatch
        changes = rewind_changes(directory, directory.last_step)
        self.journal = Journal(directory.path, config.run.save_samples_every, [each["step"] for each in changes])
        # Progress is last, so that it ends first.
        hooks = [self.lease, *plan.plugins.hooks, Progress(config.run.steps)]
        self.hooks = AllHooks(hooks, directory.path.name if plan.model.adapter else None)
        workers.on_preempt = self.hooks.report_preempt
        sampler = make_sampler(plan, workers.router)
        assert plan.prompts.training
        self.source = make_source(plan, sampler, self.hooks, drawn_before(directory, changes, plan.prompts.training))
        self.evaluation = Evaluation(plan, sampler, workers, self.journal)
        self.devices = Devices(workers, plan.batcher, plan.memory.offload, self.journal)
        self.checkpoints = Checkpoints(config, directory, self.devices, self.source.dispatcher.state)
        self.trained = self.devices.step = self.checkpoints.last_step
        self._startup: dict[str, float] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Starts the workers and serves the starting version. On a signal or a failure, saves the last whole step."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(tracked(self.plan, self.directory, self.journal, self.workers))
            await stack.enter_async_context(self.lease.kept())
            stack.push_async_callback(self.workers.stop)
            stack.push_async_callback(self.source.dispatcher.close)
            await self.stop.within_grace(self.workers.start(), at_once=True)
            await self.stop.within_grace(self._load(), at_once=True)
            stack.callback(asyncio.create_task(self._stop_generating_with_others()).cancel)
            try:
                yield
            except Interrupted:
                await self._save_and_leave()
                raise
            except (Exception, SystemExit, asyncio.CancelledError):
                if (task := asyncio.current_task()) and task.cancelling():  # Otherwise a plug-in let its own escape.
                    raise
                try:
                    await self._save_and_leave()
                except Exception as error:  # The first error is the one to report.
                    log.warning("The last step could not be saved: %s", error)
                raise
            await self.checkpoints.finish(block=True)

    @property
    def steps(self) -> Iterator[int]:
        self.stopwatch.lap()
        self._startup = {"time/startup": round(time.time() - self._began, 1)}
        for step in range(self.trained + 1, self.plan.config.run.steps + 1):
            self.stop.check()
            yield step

    @asynccontextmanager
    async def arriving(self, step: int) -> AsyncIterator[Arrival]:
        """Around a step. It begins once there is something to train on."""
        dispatcher, rule = self.source.dispatcher, self.plan.early_start
        early = EarlyParts(rule, dispatcher, step, self.workers.is_out_of_the_way) if rule else None
        with ExitStack() as stack:

            def begin(batch: Batch) -> None:
                stack.enter_context(self.step(batch))
                if step < self.plan.config.run.steps:
                    stack.callback(asyncio.create_task(self.source.prepare()).cancel)

            def end_early() -> None:
                if not arrival.is_whole:  # The bracket was open for a part, and no `begin` has come to end.
                    self.hooks.after_training(step, {"step": step})

            arrival = Arrival(self.next_batch(step), early, dispatcher.pace.groups_per_step, self.stopwatch, begin)
            try:
                await arrival.wait()
                stack.callback(end_early)
                yield arrival
            finally:
                await arrival.close()

    async def next_batch(self, step: int) -> Batch:
        with self.lease.generating():
            batch = await self.stop.within_grace(self.source.next_batch(step))
        if self.stop.reached_others.is_set():
            self.stop.check()
        return batch

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        """From a whole batch until its bracket has closed: the step's metrics, and the hooks."""
        self.journal.begin_step(batch)
        with self.hooks.training(batch.step, batch.groups, self.journal.record):
            yield
            self.trained = batch.step
            self.journal.record |= (
                self.stopwatch.lap() | self._startup | {"engine/restarts": self.workers.engine_restarts}
            )
            self._startup = {}

    async def end_step(self, step: int) -> None:
        try:
            if self.evaluation.due(step):
                began = time.perf_counter()
                losses = await measure_losses(self.plan.prompts.evaluation, self.devices, step, self.stop.check)
                with self.lease.generating(evaluation=True):
                    await self.stop.within_grace(self.evaluation.run(step, losses), at_once=True)
                self.journal.record["time/eval"] = round(time.perf_counter() - began, 4)
            self.journal.record |= self.hooks.extra_metrics(step, self.journal.record)
        finally:
            self.journal.end_step()
        if self.checkpoints.lacks_best(step):
            async with self.devices.training() as trainer:
                await self.checkpoints.save(trainer, step)
        await self.checkpoints.finish(block=False)

    async def _load(self) -> None:
        step, run = self.trained, self.plan.config.run
        checkpoint = find_checkpoint(run.fork_from, "run.fork_from") if run.fork_from and not step else None
        state: dict[str, Any] = {}
        if step:
            checkpoint = self.directory.checkpoint(step)
            state = read_state(checkpoint)
            self.source.dispatcher.restore(state["rollout"], afresh=step in self.journal.changed_at)
        log.info("Loading %s", checkpoint or self.plan.config.model.path)
        async with self.devices.training() as trainer:
            await trainer.load(checkpoint and checkpoint / TRAINER_FOLDER, weights_only=not step)
            await self.checkpoints.complete_exports(trainer, step)
            await trainer.publish(version=step)
        self.journal.rewind(step, Stopwatch().lap() | state["metrics"] if step else {})

    async def _stop_generating_with_others(self) -> None:
        await self.stop.reached_others.wait()
        await self.source.dispatcher.close()

    async def _save_and_leave(self) -> None:
        await self.source.dispatcher.close()
        if self.checkpoints.has_failed or self.ranks.lost or self.ranks.stuck:
            return
        await self.workers.stop_engines()
        await self.checkpoints.finish(block=True)
        step = self.devices.step
        if step is None and all(await self.ranks.all(SendingWorker.is_untouched)):
            step = self.trained
        if step is not None and step > self.checkpoints.last_step:
            log.info("Saving step %d", step)
            self.source.dispatcher.take_back(step)
            self.journal.return_to(step)
            async with self.devices.training() as trainer:
                await self.checkpoints.save(trainer, step)
            await self.checkpoints.finish(block=True)
