"""The bracket, with a real trainer and a real engine."""

import asyncio
from unittest import mock

import pytest

from miles.cluster.in_process import InProcessHandle
from miles.engine.client import EngineClient
from miles.errors import BracketError, MilesError, WorkerError
from miles.job import wiring
from miles.job.bracket import Trainer
from miles.plan.memory import Offload
from miles.trainer.worker import TrainerWorker
from tests.support.stack import gap


@pytest.fixture
def calls(monkeypatch):
    """The worker methods and control routes that are called, without repeats in a row."""
    seen, control, invoke = [], EngineClient.control, InProcessHandle._invoke

    def note(call):
        if call not in seen[-1:] and call not in (
            "/abort_request",  # Only if a finished stream has not closed yet.
            "is_running",
            "resident_bytes",
            "stage",
            "host_checksums",
            "host_handles",
        ):
            seen.append(call)

    async def spy_control(client, route, **body):
        note(" ".join([route, *body.get("tags", [])]))
        return await control(client, route, **body)

    async def spy_invoke(handle, method, args, kwargs):
        note(method)
        return await invoke(handle, method, args, kwargs)

    monkeypatch.setattr(EngineClient, "control", spy_control)
    monkeypatch.setattr(InProcessHandle, "_invoke", spy_invoke)
    return seen


def test_a_step_keeps_the_order_that_lets_both_sides_fit(stack, calls):
    stack.run(stack.step())
    assert calls == [
        "/pause_generation",
        "/release_memory_occupation kv_cache weights",
        "onload",
        "train",
        "offload_optimizer",
        "/resume_memory_occupation weights",
        "/begin_weight_update",
        "/update_weights_from_tensor",
        "finish_sync",
        "/end_weight_update",
        "/weights_checker",
        "offload",
        "/resume_memory_occupation kv_cache",
        "/continue_generation",
    ]


def test_the_trainer_is_useless_outside_the_bracket(stack, tmp_path):
    async def escape():
        async with stack.job.devices.training() as trainer:
            return trainer

    trainer = stack.run(escape())
    for work in (
        trainer.train(None),
        trainer.save_model(tmp_path, background=False),
        trainer.export_hf(tmp_path),
        trainer.publish(9),
    ):
        with pytest.raises(BracketError):
            stack.run(work)
    with pytest.raises(BracketError):  # Nor does going round the driver's check help.
        stack.run(stack.job.ranks.all(TrainerWorker.save_model, tmp_path))


def test_a_failed_step_unwinds_in_order_and_publishes_nothing(stack, calls, monkeypatch):
    def broken(worker, batch):
        raise ZeroDivisionError("in the worker")

    async def failing_step():
        async with stack.job.devices.training() as trainer:
            await stack.job.ranks.all(TrainerWorker.train, None)
            await trainer.publish(version=99)

    before = stack.run(stack.generate())
    broken.__name__ = "train"
    monkeypatch.setattr(TrainerWorker, "train", broken)
    with pytest.raises(WorkerError, match=r"(?s)in broken.*ZeroDivisionError: in the worker"):
        stack.run(failing_step())
    assert calls[2:6] == ["onload", "train", "offload", "/resume_memory_occupation kv_cache weights"]
    after = stack.run(stack.generate())
    assert (after.ids, after.versions) == (before.ids, before.versions)


def test_hooks_hear_of_a_bracket_that_fails_on_an_early_part(stack, monkeypatch):
    hook = mock.Mock()
    monkeypatch.setattr(stack.job.hooks, "_hooks", [hook])
    monkeypatch.setattr(type(stack.job.plan), "early_start", True)
    monkeypatch.setattr(wiring, "EarlyParts", mock.Mock())  # It always has a part.
    monkeypatch.setattr(stack.job, "next_batch", lambda _: asyncio.Event().wait())
    monkeypatch.setattr(Trainer, "accumulate", mock.AsyncMock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        stack.run(stack.step())
    step = stack.job.trained + 1
    hook.after_training.assert_called_once_with(step, {"step": step})


def test_memory_leaves_both_sides_and_comes_back(stack):
    async def measure():
        awake = await stack.engine._resident_bytes()
        async with stack.job.devices.training():
            asleep = await stack.engine._resident_bytes()
        return awake, asleep, await stack.engine._resident_bytes()

    stack.run(stack.step())
    awake, asleep, woken = stack.run(measure())
    memory = stack.job.plan.memory
    held = memory.engine_weight_bytes + memory.cache_tokens * memory.cache_bytes_per_token
    assert min(awake, woken) - asleep > 0.9 * held
    assert stack.job.journal.record["train/offloaded_bytes"] >= 3 * memory.engine_weight_bytes


def test_a_release_that_frees_nothing_is_an_error(stack, monkeypatch):
    control = EngineClient.control

    async def pretend(client, route, **body):
        return None if "memory_occupation" in route else await control(client, route, **body)

    async def enter():
        async with stack.job.devices.training():
            pytest.fail("the trainer got a device that the engine still fills")

    with monkeypatch.context() as patch:
        patch.setattr(EngineClient, "control", pretend)
        with pytest.raises(MilesError, match=r"was to release \d+ MiB, and freed -?\d\."):
            stack.run(enter())
        stack.run(stack.job.workers.pool._wake([stack.engine]))


def test_when_everything_fits_no_bytes_move(stack, calls, monkeypatch):
    monkeypatch.setattr(stack.job.devices, "offload", Offload())
    assert stack.run(stack.step())["train/offloaded_bytes"] == 0
    assert not [call for call in calls if "memory_occupation" in call or call == "offload_optimizer"]


def test_a_call_across_the_switch_waits_and_its_deadline_stops(stack):
    async def call():
        async with stack.job.workers.pool.router.clock.timeout(1.5):
            return await stack.generate(2)

    async def across():
        async with stack.job.devices.training():
            waiting = asyncio.create_task(call())
            await asyncio.sleep(2)
            assert not waiting.done()
        return await waiting

    request = stack.run(across())
    assert gap(stack.run(stack.trainer_model()), request) < 1e-4
