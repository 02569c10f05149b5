"""The one loop. It has no branch on placement, mode, algorithm or device: the job's wiring has made those choices."""

from miles.job.wiring import Job


async def run(job: Job) -> None:
    async with job.running():  # One bracket loads the model or the checkpoint, and publishes that version.
        await job.end_step(job.trained)
        for step in job.steps:
            await train_step(job, step)
            await job.end_step(step)  # Evaluates, if that is due.


async def train_step(job: Job, step: int) -> None:
    async with (
        job.arriving(step) as arrival,  # Waits for its source: rollouts, a data set or a replay.
        job.devices.training() as trainer,  # Takes the lease; engines in the way sleep; onload.
    ):
        while groups := await arrival.next_part():  # Those that come early, while the tail generates.
            await trainer.accumulate(step, groups)
        await trainer.train(arrival.batch)  # The rest, and the optimizer's step.
        if job.checkpoints.due(step):
            await job.checkpoints.save(trainer, step)
        await trainer.publish(version=step)
    # Offload; engines wake.
