"""Async runs through the real stack, and what happens when things die."""

import os
import signal
import statistics
import subprocess

import pytest

from miles.cli import main
from tests.support.models import write_model
from tests.support.runs import Run, read_lines, shared_files, train, words
from tests.support.tasks import PLUGINS
from tests.support.watching import assert_timeline_agrees

ASYNC = {"rollout.mode": "async"}


@pytest.fixture(scope="module")
def survivor(task, tmp_path_factory):
    """The learning task in async mode. Its engine is killed, and later its trainer."""
    folder, before = tmp_path_factory.mktemp("survivor"), shared_files()
    settings = {
        "placement.mode": "split",
        "checkpoint.every": 4,
        "rollout.hooks": f"{PLUGINS}:Recorder",
        "run.steps": 45,
        "rollout.samples_per_prompt": 48,  # Timing varies the samples. With 16, a run now and then never learns a key.
    }
    with Run(folder / "run", task | ASYNC | settings, {"HOOK_LOG": str(folder / "hooks")}) as run:
        run.until_step(5)
        run.descendants()
        run.scheduler(0).kill()
        run.until_step(14)
        run.descendants()
        run.worker("trainer-0").kill()
        run.finish()
    run.assert_nothing_left(before)
    run.calls = read_lines(folder / "hooks")
    return run


def test_the_task_is_learned_in_async_mode(survivor):
    assert statistics.fmean(record["reward/mean"] for record in survivor.steps[35:40]) >= 0.9
    assert {record["rollout/staleness_max"] for record in survivor.steps} >= {0, 1}


def test_a_dead_engine_is_replaced_and_costs_no_sample(survivor):
    assert "engine-0 serves again" in survivor.output
    assert not any(record["rollout/failed"] or record["train/logprob_alarm"] for record in survivor.steps)


def test_a_dead_trainer_restarts_from_the_last_checkpoint(survivor):
    assert "(restart 1 of 3)" in survivor.output
    assert len(survivor.steps) == 45 and len(survivor.ledger) == 45 * 8
    survivor.assert_each_prompt_once()
    assert_timeline_agrees(survivor)


def test_every_hook_that_begins_ends(survivor):
    edges = [call[0] for call in survivor.calls if call[0] != "bump"]
    assert edges == ["begin", "end", "before", "after"] * (len(edges) // 4)
    batches = [call for call in survivor.calls if call[0] == "begin"]
    assert sum(call[3] for call in batches) + sum(call[0] == "bump" for call in survivor.calls) == 8 * len(batches)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["colocate", "overlap", "split"])
def test_async_with_slow_prompts_survives_a_kill_and_equals_plain_training(task, tmp_path, mode):
    model = write_model(tmp_path / "model")
    settings = (
        task
        | ASYNC
        | {
            "model.path": model,
            "placement.mode": mode,
            "placement.offload": "always",
            "reward.function": f"{PLUGINS}:slow_sometimes",
            "rollout.prompts_per_step": 3,
            "rollout.samples_per_prompt": 4,
            "rollout.max_new_tokens": 60,
            "rollout.max_off_policy_steps": 2,
            "optim.lr": 1e-4,
            "optim.eps": 1e-6,
            "eval.holdout": 4,
            "eval.every": 3,
            "checkpoint.every": 1,
            "run.steps": 7,
        }
    )
    with Run(tmp_path / "run", settings) as run:
        run.until(lambda: (run.folder / "checkpoints" / ".partial-step_4").exists(), "the fourth save")
        run.process.kill()
    run = train(tmp_path / "run", settings)
    run.assert_each_prompt_once()
    assert_timeline_agrees(run)
    assert [entry["outcome"] for entry in run.ledger] == ["trained"] * 21
    assert 1 <= max(record["rollout/staleness_max"] for record in run.steps) <= 2
    assert [record["eval/eval/weight_version"] for record in run.metrics if "eval/eval/reward" in record] == [
        0,
        3,
        6,
        7,
    ]
    run.assert_equals_plain_training(model, 1e-4, eps=1e-6)


def test_a_reward_that_always_raises_exits_1_with_its_traceback(task, tmp_path, capsys):
    settings = {"reward.function": f"{PLUGINS}:raises", "cluster.backend": "in_process", "run.dir": tmp_path / "run"}
    assert main(["train", *words(task | ASYNC | settings)]) == 1
    error = capsys.readouterr().err
    assert "return 1 / 0" in error and "ZeroDivisionError" in error and f"Logs: {tmp_path / 'run' / 'logs'}" in error
    assert not (tmp_path / "run" / "samples").exists()


@pytest.mark.slow
def test_a_frozen_rank_ends_the_run_with_its_name(task, tmp_path):
    before = shared_files()
    with Run(tmp_path / "run", task | {"run.timeout_s": 40, "run.max_restarts": 0, "run.steps": 1000}) as run:
        run.until_step(2)
        run.descendants()
        run.worker("trainer-0").suspend()
        run.finish(1)
    assert "trainer-0 did not finish" in run.output and "run.timeout_s" in run.output
    run.assert_nothing_left(before)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(task, tmp_path):
    before = shared_files()
    with Run(tmp_path / "run", task | {"run.steps": 1000}) as run:
        run.until_step(2)
        run.descendants()
        run.worker("trainer-0").suspend()  # So that the first one cannot finish its save.
        run.process.send_signal(signal.SIGINT)
        run.until(lambda: "Ctrl-C again" in run.output, "the first signal")
        run.process.send_signal(signal.SIGINT)
        run.finish(1)
    run.assert_nothing_left(before)


@pytest.mark.slow
def test_a_closed_terminal_a_frozen_engine_and_too_few_prompts_do_not_stop_a_run(task, tmp_path):
    (data := tmp_path / "three.jsonl").write_text("".join(task["data.path"].read_text().splitlines(True)[:3]))
    settings = task | ASYNC | {"data.path": data, "engine.timeout_s": 40, "run.steps": 1000}
    with Run(tmp_path / "run", settings, prefix=["bash", "-c", 'exec "$@" > >(head -n 1) 2>&1', "-"]) as run:
        run.until(lambda: len(run.steps) >= 2, "step 2")
        run.scheduler(0).suspend()
        run.until(lambda: run.steps[-1]["engine/restarts"] == 1, "a new engine")
        run.process.send_signal(signal.SIGUSR1)
        run.finish(75)
    run.assert_each_prompt_once()
    assert (run.folder / "checkpoints" / f"step_{len(run.steps)}").exists()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small file system")
def test_a_disk_that_really_fills_leaves_a_checkpoint_that_loads(task, tmp_path, capsys):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2500k", "tmpfs", disk], check=True)
    try:
        settings = {"checkpoint.every": 1, "run.save_samples_every": 0, "cluster.backend": "in_process"}
        assert main(["train", *words(task | settings), f"run.dir={disk / 'run'}"]) == 1
        assert "The disk is full" in capsys.readouterr().err
        assert main(["export", str(disk / "run"), str(tmp_path / "out")]) == 0
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
