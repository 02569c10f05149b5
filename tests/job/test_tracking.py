"""Tracking as a job drives it, with the real TensorBoard, W&B offline, and the page's real writer."""

import asyncio
import contextlib
import logging
import socket
import subprocess
import sys
import types

import psutil
import pytest

from miles.cluster.placement import Device, Placement
from miles.config.schema import Config
from miles.config.tracking import TrackingConfig, tracking_problems
from miles.job.tracker import tracked
from miles.rundir.directory import RunDirectory
from miles.rundir.journal import Journal
from miles.tracking.stopwatch import Stopwatch
from tests.support.runs import DEADLINE_S, is_running
from tests.support.watching import tensorboard_curve, timeline_tracks, wandb_history, wandb_records

KEY = "0123456789" * 4
BOTH = TrackingConfig(tensorboard=True, wandb_project="team/project", wandb_offline=True)
WANDB = TrackingConfig(wandb_project="project", wandb_offline=True)


@contextlib.asynccontextmanager
async def job(folder, tracking, checkpoint=0):
    """A journal that has gone back to a checkpoint, and has ended that step."""
    config, directory = Config(tracking=tracking), RunDirectory(folder)
    config = config.updated({"model.path": "model", "reward.token": KEY})
    plan = types.SimpleNamespace(config=config, placement=Placement((), (Device(0, 0),), ()))
    workers, journal = types.SimpleNamespace(stopwatch=Stopwatch()), Journal(folder, 1)
    with directory.owned():
        directory.prepare(config, {})
        async with tracked(plan, directory, journal, workers):
            journal.rewind(checkpoint, {})
            journal.end_step()
            yield journal


def run_job(folder, tracking, rewards, checkpoint=0):
    async def steps():
        async with job(folder, tracking, checkpoint) as journal:
            for step, reward in enumerate(rewards, checkpoint + 1):
                journal.record = {"step": step, "reward/mean": reward, "train/loss": float("nan")}
                journal.end_step()

    asyncio.run(steps())


async def until(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("miles"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def faulty_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    return (tmp_path / "wandb.py").write_text


def test_a_resumed_run_goes_on_in_both_sinks_without_a_request_or_a_key(tmp_path, monkeypatch, warnings):
    folder = tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as recorder:
        for name in ("WANDB_BASE_URL", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{recorder.getsockname()[1]}")
        for name, value in {"no_proxy": "", "NO_PROXY": "", "WANDB_API_KEY": KEY, "HOME": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        run_job(folder, BOTH, [0.1, 0.2, 0.3, 0.4])
        run_job(folder, BOTH, [0.7], checkpoint=2)
        recorder.setblocking(False)
        with pytest.raises(BlockingIOError):
            recorder.accept()
    assert not warnings()
    assert tensorboard_curve(folder, "reward/mean") == [(1, 0.1), (2, 0.2), (3, 0.7)]
    history = [(row["step"], row["reward/mean"]) for row in wandb_history(folder)]
    assert history == [(1, 0.1), (2, 0.2), (3, 0.3), (4, 0.4), (3, 0.7)]
    runs = [(each.run.entity, each.run.project, each.run.run_id) for each in wandb_records(folder) if each.run.run_id]
    assert runs == [("team", "project", RunDirectory(folder).facts["wandb_id"])] * 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_sink_that_is_turned_on_later_gets_the_earlier_steps(tmp_path):
    run_job(tmp_path, TrackingConfig(), [0.1, 0.2])
    run_job(tmp_path, TrackingConfig(tensorboard=True), [0.3], checkpoint=2)
    assert tensorboard_curve(tmp_path, "reward/mean") == [(1, 0.1), (2, 0.2), (3, 0.3)]


def test_steps_that_a_killed_sink_still_held_are_sent_again(tmp_path):
    async def killed():
        async with job(tmp_path, BOTH) as journal:
            journal.record = {"step": 1, "reward/mean": 0.1}
            journal.end_step()
            await until(lambda: any(b"reward/mean" in path.read_bytes() for path in tmp_path.glob("tensorboard/ev*")))
            await until(lambda: any(tmp_path.glob("wandb/*/*.wandb")))
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(killed())
    run_job(tmp_path, BOTH, [0.2], checkpoint=1)
    assert tensorboard_curve(tmp_path, "reward/mean") == [(1, 0.1), (2, 0.2)]
    assert [row["step"] for row in wandb_history(tmp_path)][-2:] == [1, 2]


def test_a_sink_that_fails_is_reported_at_once_without_its_key(tmp_path, faulty_wandb, warnings):
    faulty_wandb("import os; raise OSError(f\"refused {os.environ['WANDB_API_KEY']}\")")

    async def steps():
        async with job(tmp_path / "run", WANDB):
            await until(warnings)

    asyncio.run(steps())
    [warning] = warnings()
    assert "wandb failed" in warning and "OSError: refused <WANDB_API_KEY>" in warning
    assert KEY not in (tmp_path / "run" / "logs" / "wandb.log").read_text()


def test_a_sink_that_hangs_holds_up_no_step_and_is_stopped(tmp_path, faulty_wandb, warnings, monkeypatch):
    monkeypatch.setattr("miles.rundir.reporters._FINISH_S", 0.1)
    faulty_wandb(f"import time; open({str(tmp_path / 'hangs')!r}, 'w'); time.sleep(3600)")

    async def steps():
        before = set(psutil.Process().children(recursive=True))
        async with job(tmp_path / "run", WANDB) as journal:
            await until((tmp_path / "hangs").exists)
            for step in range(1, 2000):
                journal.record = {"step": step} | {f"metric/{number}": 1 for number in range(20)}
                journal.end_step()
            return set(psutil.Process().children(recursive=True)) - before

    started = asyncio.run(steps())
    assert started and not any(map(is_running, started))
    assert any("wandb had not finished" in warning for warning in warnings())


def test_the_page_is_written_while_the_run_goes_on_and_again_when_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("miles.rundir.reporters._REPORT_EVERY_S", 0.01)

    async def steps():
        async with job(tmp_path, TrackingConfig()) as journal:
            await until((tmp_path / "report.html").exists)
            journal.record = {"step": 1, "last/metric": 1}
            journal.end_step()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        asyncio.run(steps())
    assert "last/metric" in (tmp_path / "report.html").read_text()


def test_the_timeline_has_a_step_before_its_checkpoint_appears_and_its_loss_stops_nothing(tmp_path, warnings):
    async def steps():
        async with job(tmp_path, TrackingConfig()) as journal:
            journal.record = {"step": 1, "reward/mean": 1}
            journal.sync()
            stretches = timeline_tracks(tmp_path / "timeline.json")["driver/steps"]
            assert [each["name"] for each in stretches] == ["start", "step 1"]
            (tmp_path / "timeline.json").unlink()
            journal.end_step()

    asyncio.run(steps())
    [warning] = warnings()
    assert "timeline.json ends here" in warning


def test_a_sink_that_is_not_installed_is_a_config_error_with_the_fix(tmp_path):
    (tmp_path / "wandb").mkdir()  # W&B's own logs, which Python takes for a package.
    script = (
        "import sys; from miles.config.tracking import *; sys.path[:] = ['.']; "
        "print(*tracking_problems(TrackingConfig(True, 'project')))"
    )
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "-m pip install tensorboard" in output and "-m pip install wandb" in output


@pytest.mark.parametrize(
    "config", [TrackingConfig(wandb_project="https://example.com/a/b"), TrackingConfig(wandb_offline=True)]
)
def test_a_project_that_wandb_would_refuse_or_none_is_a_config_error(config):
    [problem] = tracking_problems(config)
    assert "tracking.wandb_project" in problem
