"""The one loop. It has no branch on placement, mode, algorithm or device."""

from miles.job.wiring import Job


async def run(job: Job) -> None:
    async with job.running():  # One bracket loads the model or the checkpoint, and publishes that version.
        await job.end_step(job.trained)
        for step in job.steps:
            batch = await job.next_batch(step)
            with job.step(batch):
                async with job.devices.training() as trainer:  # Engines in the way sleep; onload.
                    await trainer.train(batch)
                    if job.checkpoints.due(step):
                        await job.checkpoints.save(trainer, step)
                    await trainer.publish(version=step)
                # Offload; engines wake.
            del batch  # Or two steps' tokens would be held while the next is generated.
            await job.end_step(step)  # Evaluates, if that is due.
