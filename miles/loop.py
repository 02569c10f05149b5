"""The one loop. It has no branch on placement, mode, algorithm or device: the job's wiring has made those choices."""

from miles.job.wiring import Job
from miles.rollout.batches import Batch


async def run(job: Job) -> None:
    async with job.running():  # One bracket loads the model or the checkpoint, and publishes that version.
        await job.end_step(job.trained)
        for step in job.steps:
            await train_on(job, await job.next_batch(step))  # From its source: rollouts, a data set or a replay.
            await job.end_step(step)  # Evaluates, if that is due.


async def train_on(job: Job, batch: Batch) -> None:
    with job.step(batch):
        async with job.devices.training() as trainer:  # Takes the lease; engines in the way sleep; onload.
            await trainer.train(batch)
            if job.checkpoints.due(batch.step):
                await job.checkpoints.save(trainer, batch.step)
            await trainer.publish(version=batch.step)
        # Offload; engines wake.
