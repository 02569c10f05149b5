"""Lending a real engine's device, and taking it back."""

import pytest

from miles.weights.host_copy import HostCopy
from tests.support.stack import gap


@pytest.fixture
def job(stack, monkeypatch):
    """It publishes as in a pool."""
    job, buckets = stack.job, stack.job.workers.host_copy.buckets
    monkeypatch.setattr(job.workers.publisher, "_lends", True)
    monkeypatch.setattr(job.workers.publisher, "_published", {})
    monkeypatch.setattr(
        job.workers, "host_copy", HostCopy(job.ranks, job.workers.host_copy.weights, buckets, job.directory.scratch)
    )
    stack.run(stack.step())
    return job


def test_a_reply_that_is_preempted_twice_has_the_same_tokens_and_the_trainer_is_not_called(stack, job, monkeypatch):
    async def preempted():
        request, waiting = await stack.started(120, seed=5)
        kept, awake = [], await stack.engine._resident_bytes()
        for _ in range(2):
            await job.workers.pool.lend(stack.engine, 60)
            kept.append(list(request.ids))
            assert awake - await stack.engine._resident_bytes() > 0.9 * job.plan.memory.engine_weight_bytes
            await job.workers.pool.take_back([stack.engine], job.workers.publisher.reload, 60)
        await waiting
        return request, kept

    unbroken = stack.run(stack.generate(120, seed=5))
    monkeypatch.setattr(job.ranks, "handles", None)
    request, kept = stack.run(preempted())
    assert all(0 < len(ids) < len(request.ids) and ids == request.ids[: len(ids)] for ids in kept)
    assert (request.ids, request.versions) == (unbroken.ids, unbroken.versions)


def test_an_engine_that_is_lent_misses_an_update_and_wakes_with_it(stack, job):
    async def lent_for_a_step():
        batch = await job.next_batch(job.trained + 1)
        await job.workers.pool.lend(stack.engine, 60)
        await stack.step(batch)
        assert stack.engine.version is None
        await job.workers.pool.take_back([stack.engine], job.workers.publisher.reload, 60)
        return await stack.generate()

    request = stack.run(lent_for_a_step())
    assert set(request.versions) == {job.trained} and gap(stack.run(stack.trainer_model()), request) < 1e-4
