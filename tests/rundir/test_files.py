"""The run's folder under kills, other owners and a full disk."""

import errno
import os
import tempfile
import time

import pytest

from miles.cli import main
from miles.errors import ConfigError, MilesError
from miles.job.checkpoints import save_interval
from miles.rundir.journal import Journal, read_records
from miles.rundir.lock import EXPIRY_S, locked
from miles.trainer.worker import TrainerWorker
from tests.support.runs import words


def test_a_live_owner_on_another_host_keeps_the_lock_and_a_dead_one_loses_it(tmp_path):
    (lock := tmp_path / "lock").write_text("elsewhere 123\n")
    with pytest.raises(ConfigError, match="process 123 on elsewhere"), locked(lock):
        pass
    os.utime(lock, (0, time.time() - EXPIRY_S - 1))
    with locked(lock), pytest.raises(ConfigError, match=f"process {os.getpid()}"), locked(lock):
        pass


def test_a_step_that_only_its_checkpoint_remembers_is_written_once(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "a": 1}\n{"step": 2, "a"')
    for _ in range(2):
        journal = Journal(tmp_path, 1)
        journal.rewind(2, {"a": float("nan")})
        journal.end_step()
    assert read_records(tmp_path / "metrics.jsonl") == [{"step": 1, "a": 1}, {"step": 2, "a": None}]


def test_saves_take_a_fiftieth_of_the_time_and_are_never_over_half_an_hour_apart():
    assert [cost / (cost + save_interval(cost)) for cost in (0.1, 30)] == pytest.approx([0.02, 0.02])
    assert save_interval(300) == 30 * 60


def test_a_full_temporary_disk_is_named(task, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda buffering: open("/dev/full", "wb", buffering))  # noqa: SIM115
    assert main(["plan", *words(task)]) == 1
    error = capsys.readouterr().err
    assert f"in {tempfile.gettempdir()}: No space left" in error and "TMPDIR" in error and "Traceback" not in error


def test_a_full_disk_fails_the_save_plainly_and_keeps_the_last_checkpoint(stack, monkeypatch):
    def half_saved(worker, folder, background):
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def save(step):
        async with stack.job.devices.training() as trainer:
            await stack.job.checkpoints.save(trainer, step)

    stack.run(save(1))
    folder = stack.job.directory.checkpoint(1).parent
    before = {path: path.stat().st_size for path in folder.rglob("*")}
    monkeypatch.setattr(TrainerWorker, "save_model", half_saved)
    monkeypatch.setattr(half_saved, "__name__", "save_model")
    with pytest.raises(MilesError, match=r"The disk is full.*Earlier checkpoints are whole"):
        stack.run(save(2))
    assert {path: path.stat().st_size for path in folder.rglob("*")} == before


@pytest.mark.parametrize("victim", ["scheduler", "server", pytest.param("fork server", marks=pytest.mark.slow)])
def test_a_real_engine_that_is_killed_comes_back_with_the_current_weights(stack, victim):
    import psutil

    from tests.support.stack import gap

    def processes():
        children = psutil.Process().children(recursive=True)
        scheduler = next(child for child in children if child.name().startswith("sglang::sched"))
        return dict(zip(["scheduler", "server", "fork server"], [scheduler, *scheduler.parents()], strict=False))

    async def kill_and_finish():
        await stack.step()
        request, waiting = await stack.started(60, temperature=0.5)
        before[victim].kill()
        await waiting
        return request

    starts, before = stack.engine.starts, processes()
    request = stack.run(kill_and_finish())
    kept = [name for name, process in before.items() if process.is_running()]
    assert kept == ["fork server"] * (victim != "fork server")
    assert stack.engine.starts == starts + 1 and set(request.versions) == {stack.job.trained}
    assert gap(stack.run(stack.trainer_model()), request) < 1e-4
