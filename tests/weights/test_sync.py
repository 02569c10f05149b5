"""Weights are proven: through a real trainer and a real engine."""

import asyncio

import pytest

from miles.engine.client import EngineClient
from miles.errors import MilesError
from miles.weights.buckets import plan_buckets
from miles.weights.delivery import Delivery
from miles.weights.sender import SendingWorker
from miles.weights.transports import Transport
from miles.weights.weight_set import WeightSet
from tests.support.stack import gap


def checksums(stack):
    return stack.run(stack.engine.client.control("/weights_checker", action="checksum"))["ranks"][0]["checksums"]


def whole(stack):
    return WeightSet.of(stack.job.plan.model, "float32")


async def republish(stack):
    async with stack.job.devices.training() as trainer:
        await trainer.publish(version=stack.job.trained)


def test_after_a_step_the_engine_serves_the_new_weights_and_no_old_cache(stack):
    old = stack.run(stack.trainer_model())
    stack.run(stack.generate())  # Leaves the prompt in the prefix cache.
    record = stack.run(stack.step())
    request = stack.run(stack.generate())
    assert gap(stack.run(stack.trainer_model()), request) < 1e-4 < 1e-2 < gap(old, request)
    assert request.versions == [record["step"]] * len(request.ids)


def test_the_prefix_cache_is_emptied_by_the_update_itself(stack, monkeypatch):
    from miles.plan.memory import Offload

    monkeypatch.setattr(stack.job.devices, "offload", Offload())
    stack.run(stack.generate())
    stack.run(stack.step())
    request = stack.run(stack.generate())
    assert gap(stack.run(stack.trainer_model()), request) < 1e-4


def test_the_trainer_agrees_with_the_engine_at_the_runs_temperature(stack):
    record = stack.run(stack.step())
    assert 0 < record["train/logprob_abs_diff"] < 1e-5
    assert record["train/logprob_alarm"] == 0


def test_logprobs_from_other_weights_raise_the_alarm(stack, monkeypatch):
    next_batch = stack.job.source.next_batch

    async def shifted(step):
        batch = await next_batch(step)
        for sample in (sample for group in batch.groups for sample in group.samples):
            sample.logprobs = [value - 0.01 for value in sample.logprobs]
        return batch

    monkeypatch.setattr(stack.job.source, "next_batch", shifted)
    assert stack.run(stack.step())["train/logprob_alarm"] == 1


def test_a_reply_that_spans_an_update_carries_both_versions(stack):
    async def across():
        before = await stack.trainer_model()
        batch = await stack.job.next_batch(stack.job.trained + 1)
        request, waiting = await stack.started(150, temperature=0.01)
        with stack.job.step(batch):
            async with stack.job.devices.training() as trainer:
                await trainer.train(batch)
                await trainer.publish(version=batch.step)
        await waiting
        return before, request, batch.step

    before, request, step = stack.run(across())
    old = request.versions.count(step - 1)
    assert 0 < old < len(request.ids)
    assert request.versions == [step - 1] * old + [step] * (len(request.ids) - old)
    request.ids, request.logprobs = request.ids[:old], request.logprobs[:old]
    assert gap(before, request) < 1e-2  # The temperature magnifies rounding a hundredfold.


@pytest.mark.parametrize("mib", [1e-6, 3, 1 << 20], ids=["one tensor", "a few", "all"])
@pytest.mark.parametrize("kind", Transport.__subclasses__(), ids=lambda kind: kind.name)
def test_every_transport_and_bucket_size_gives_the_same_weights(stack, monkeypatch, kind, mib):
    expected, job = checksums(stack), stack.job
    worker = job.ranks.handles[0]._worker.result()
    buckets, transport = plan_buckets(whole(stack), mib, 1), kind(stack.engine, job.plan.placement, job.ranks)
    for target, name, value in [
        (job.workers.host_copy, "buckets", buckets),
        (job.workers.publisher, "_transports", {stack.engine: transport}),
        (worker, "_buckets", buckets),
        (worker, "_made", None),
    ]:
        monkeypatch.setattr(target, name, value)
    stack.run(republish(stack))  # The bracket zeroes the engine's weights first.
    stack.run(transport.disconnect())
    assert checksums(stack) == expected and not worker._channels


def test_a_tensor_that_sglang_skips_is_caught_by_the_checksums(stack, monkeypatch):
    from miles.weights.buffers import Buffers, serialize

    def misnamed(value):
        for entry in value["metadata"]:
            entry.name = entry.name.replace("layers.1.mlp.down_proj", "layers.1.mlp.unknown")
        return serialize(value)

    with monkeypatch.context() as patch:
        patch.setattr(f"{Buffers.__module__}.serialize", misnamed)
        with pytest.raises(MilesError, match=r"differs in model\.layers\.1\.mlp\.down_proj\.weight\."):
            stack.run(republish(stack))
    assert stack.engine.version is None and not stack.job.workers.pool.router.queues[0].open
    stack.run(republish(stack))
    assert stack.run(stack.generate()).ids


def test_an_update_that_leaves_out_a_bucket_is_never_confirmed(stack):
    version = stack.engine.version
    try:
        with pytest.raises(MilesError, match="without model"):
            stack.run(Delivery(stack.engine, whole(stack), version + 1).confirm(None))
        assert stack.engine.version is None
    finally:
        stack.engine.version = version


def test_an_evaluation_waits_for_a_late_engine_and_has_the_version_that_it_names(stack, monkeypatch):
    control = EngineClient.control

    async def late(client, route, **body):
        await asyncio.sleep(0.3 if route == "/end_weight_update" else 0)
        return await control(client, route, **body)

    async def evaluate_during_the_sync():
        job = stack.job
        batch = await job.next_batch(job.trained + 1)
        with job.step(batch):
            async with job.devices.training() as trainer:
                await trainer.train(batch)
                evaluating = asyncio.create_task(job.evaluation.run(version=batch.step))
                await trainer.publish(version=batch.step)
                await asyncio.sleep(0)
            await evaluating
        return job.journal.record

    monkeypatch.setattr(EngineClient, "control", late)
    record = stack.run(evaluate_during_the_sync())
    assert record["eval/eval/weight_version"] == record["step"]
    with pytest.raises(MilesError, match="sampled from versions"):
        stack.run(stack.job.evaluation.run(version=record["step"] - 1))


def test_export_is_refused_outside_the_bracket(stack):
    with pytest.raises(MilesError, match=r"bracket|onload"):
        stack.run(stack.job.ranks.all(SendingWorker.stage, 0, frozenset(), frozenset()))
