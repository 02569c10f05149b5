"""Jobs that share a pool, with real Ray, Megatron-Core and SGLang."""

import contextlib
import json
import re
import secrets
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

from tests.end_to_end.test_agents import TWO_TURNS
from tests.end_to_end.test_two_hosts import cluster  # noqa: F401
from tests.support.chat import needs_bubblewrap
from tests.support.hosts import HEAD, OTHER, needs_hosts
from tests.support.pools import Sweep, family, pool_process, status
from tests.support.runs import Run, is_running, miles, shared_files, train, wait_until, weights_of, words

GATED = Path(__file__).parents[1] / "support" / "pool_plugins.py"
EPS = 1e-6  # At its default, Adam magnifies the rounding in a gradient of 1e-9.


@pytest.fixture
def pool():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def settings(task, pool):
    return task | {
        "reward.function": f"{GATED}:gated",
        "reward.timeout_s": 900,
        "rollout.prompts_per_step": 4,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 8,
        "optim.eps": EPS,
        "run.steps": 4,
        "checkpoint.every": 2,
        "pool.name": pool,
    }


@pytest.fixture
def gate(tmp_path):
    """With it, a job waits on its rewards in step 3."""
    return {"GATE_VERSION": "2", "GATE_FILE": str(tmp_path / "gate")}


def waiting_at_the_gate(run, pool, count):
    def shown():
        time.sleep(1)  # Each look starts a Python, and would take a core from the jobs.
        text = status(pool)
        return text if len(re.findall(r"3/\d+ +0/4 +waiting on tools or rewards", text)) == count else None

    return run.until(shown, "the gate")


def assert_gone(processes, files_before):
    wait_until(lambda: not any(map(is_running, processes)), "the processes to end", 40)
    wait_until(lambda: not shared_files() - files_before, "shared memory and scratch to go", 30)


@pytest.mark.slow
def test_a_sweep_shares_one_device_and_outlives_a_killed_job(settings, pool, gate, tmp_path):
    settings |= {"eval.path": settings["data.path"], "eval.every": 4, "pool.devices": 1}
    before = shared_files()
    with Sweep(tmp_path / "sweep", settings | {"optim.lr": "0.001,0.002"}, gate) as sweep:
        shown = waiting_at_the_gate(sweep, pool, 2)
        holder, role = re.search(r"^0 +\S+ +(\S+) +(.*)$", shown, re.MULTILINE).groups()
        assert role == "engines, idle"
        killed = sweep.job(holder)
        [other] = {"optim.lr-0.001", "optim.lr-0.002"} - {holder}
        everyone = family(sweep.process, owner := pool_process(pool))
        workers = family(killed.worker("trainer-0"), killed.worker("engine-0"))
        token = next(filter(None, (each.environ().get("RAY_AUTH_TOKEN") for each in owner.children())))
        assert [path.parent.stat().st_mode & 0o777 for path in Path("/tmp").glob(f"miles-pool-*/{pool}")] == [0o700]
        listeners = [each for process in everyone for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listeners} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        psutil.Process(int(re.search(rf"^{holder} +(\d+)", shown, re.MULTILINE)[1])).kill()
        Path(gate["GATE_FILE"]).touch()
        survivor = sweep.job(other)
        sweep.until(lambda: len(survivor.steps) >= 3, "the neighbour's next step")
        assert not any(map(is_running, workers))
        sweep.finish(1)
    assert f"{holder}: was killed" in sweep.output and f"{other}: finished" in sweep.output
    assert "Resume with: miles train --multirun" in sweep.output
    assert "raylet" not in sweep.output
    assert_gone(everyone, before)
    survivor.assert_each_prompt_once()
    survivor.assert_equals_plain_training(settings["model.path"], float(other.removeprefix("optim.lr-")), eps=EPS)
    assert [record.get("eval/eval/weight_version") for record in survivor.metrics] == [0, None, None, None, 4]
    assert all(record["train/offloaded_bytes"] and "time/wait" in record for record in survivor.steps)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(token.encode() in content for content in written)


@pytest.mark.slow
def test_a_later_job_joins_and_a_resumed_one_ends_with_the_weights_that_it_reaches_alone(
    settings, pool, gate, tmp_path
):
    alone = train(tmp_path / "alone", settings | {"pool.name": "null"})
    with Run(tmp_path / "first", settings | {"run.grace_s": 0}, gate) as first:
        waiting_at_the_gate(first, pool, 1)
        owner = pool_process(pool)
        with Run(tmp_path / "second", settings | {"run.seed": 7}, gate) as second:
            waiting_at_the_gate(second, pool, 2)
            first.process.terminate()
            first.finish(75)
            train(first.folder, {})  # Its saved config names the pool.
            scored = miles("eval", first.folder, f"pool.name={pool}", cwd=tmp_path)
            assert json.loads(scored.stdout.splitlines()[-1])["eval/eval/weight_version"] == 4, scored.stderr
            assert pool_process(pool) == owner
            Path(gate["GATE_FILE"]).touch()
            second.finish()
    assert not is_running(owner)
    torch.testing.assert_close(weights_of(first.folder / "hf"), weights_of(alone.folder / "hf"), rtol=0, atol=0)
    second.assert_equals_plain_training(settings["model.path"], settings["optim.lr"], eps=EPS)


@pytest.mark.slow
def test_a_sweep_that_is_stopped_saves_and_the_same_command_finishes_it(settings, pool, gate, tmp_path):
    settings |= {"run.seed": "1,2", "pool.jobs_per_device": 1, "run.grace_s": 0, "checkpoint.every": 1000}
    with Sweep(tmp_path / "sweep", settings, gate) as sweep:
        waiting_at_the_gate(sweep, pool, 1)
        for process in [sweep.process, *family(pool_process(pool))]:  # The launcher tells its jobs.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        sweep.finish(75)
    assert [path.name for path in sweep.folder.glob("*/checkpoints/*")] == ["step_2"]
    with Sweep(sweep.folder, settings) as sweep:
        sweep.finish()
    assert sorted(path.name for path in sweep.folder.iterdir() if path.is_dir()) == ["run.seed-1", "run.seed-2"]
    for name in ("run.seed-1", "run.seed-2"):
        sweep.job(name).assert_each_prompt_once()
        assert len(sweep.job(name).steps) == 4


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["launcher", "pool"])
def test_nothing_outlives_a_killed_launcher_or_pool(settings, pool, gate, tmp_path, victim):
    before = shared_files()
    with Sweep(tmp_path / "sweep", settings, gate) as sweep:
        waiting_at_the_gate(sweep, pool, 1)
        everyone = family(sweep.process, owner := pool_process(pool))
        (owner if victim == "pool" else sweep.process).kill()
        sweep.finish(1 if victim == "pool" else -signal.SIGKILL)
        assert_gone(everyone, before)
    assert victim == "launcher" or re.search(
        r"(?s)has ended.*(Resume from step \d+ with: miles train run\.dir|No step is saved)", sweep.output
    )
    assert miles("status", pool).returncode == 2


@pytest.mark.slow
def test_async_jobs_of_other_layouts_share_two_devices_and_survive_their_workers(settings, pool, gate, tmp_path):
    settings |= {"pool.devices": 2, "rollout.mode": "async", "run.steps": 6, "rollout.max_new_tokens": 64}
    gate["GATE_VERSION"] = "3"
    with ExitStack() as stack:
        split, overlap = runs = [
            stack.enter_context(Run(tmp_path / mode, settings | {"placement.mode": mode}, gate))
            for mode in ("split", "overlap")
        ]
        for run in runs:
            run.until_step(3)
        split.worker("trainer-0").kill()
        overlap.scheduler(1).kill()
        overlap.until(lambda: "engine-1 serves again" in overlap.output, "the engine's restart")
        Path(gate["GATE_FILE"]).touch()
        for run in runs:
            run.finish().assert_each_prompt_once()
            assert max(record.get("train/on_policy_logprob_abs_diff", 0) for record in run.steps) < 1e-5
    assert "Starting again from step" in split.output


@pytest.mark.slow
@needs_hosts
def test_a_pool_on_two_hosts_keeps_trainers_apart_and_clears_a_killed_job_off_both(
    cluster,  # noqa: F811
    settings,
    pool,
    gate,
    tmp_path,
):
    settings |= {"placement.mode": "split"}
    with cluster(tmp_path / "first", settings, **gate) as first:
        first.until(lambda: "Joined pool" in first.output, "its assignment")
        with cluster(tmp_path / "second", settings, **gate) as second:
            waiting_at_the_gate(second, pool, 2)
            assert first.worker("trainer-0") in family(cluster.nodes[HEAD])
            assert second.worker("trainer-0") in family(cluster.nodes[OTHER])
            workers, owner = family(second.worker("trainer-0"), second.worker("engine-0")), pool_process(pool)
        Path(gate["GATE_FILE"]).touch()
        first.finish()
    assert not any(map(is_running, [*workers, owner])) and all(map(is_running, cluster.nodes.values()))
    first.assert_equals_plain_training(settings["model.path"], settings["optim.lr"], eps=EPS)


@pytest.mark.slow
@needs_bubblewrap
def test_an_agent_trains_in_a_pool_and_its_runner_goes_with_a_killed_job(task, pool, tmp_path):
    (tmp_path / "toy.sh").write_text(TWO_TURNS)
    settings = task | {"agent.command": f"bash {tmp_path / 'toy.sh'}", "pool.name": pool, "run.steps": 1000}
    settings |= {"rollout.prompts_per_step": 2, "rollout.samples_per_prompt": 2}
    before = shared_files()
    with Run(tmp_path / "run", settings) as run:
        run.until_step(3)
        everyone = family(run.process, pool_process(pool))
        assert run.worker("runner-0") in everyone
    assert_gone(everyone, before)
    assert all(record["rollout/failed"] == 0 for record in run.steps)


def test_every_jobs_mistakes_are_reported_before_a_pool_starts(settings, tmp_path):
    mistakes = {"optim.lr": "1e-3,-1", "placement.offload": "never", "placement.mode": "colocate,split"}
    sweep = miles("train", "-m", *words(settings | mistakes | {"pool.devices": 1, "run.dir": tmp_path / "sweep"}))
    lines = sweep.stderr.splitlines()
    assert sweep.returncode == 2 and len(lines) == 3, sweep.stderr
    assert any(line.startswith("placement.offload=never") for line in lines)
    assert any(re.match(r"In optim.lr--1_\S+colocate, optim.lr--1_\S+split: optim.lr=-1", line) for line in lines)
    assert any("needs 2, and the pool has pool.devices=1" in line for line in lines)
    assert not (tmp_path / "sweep").exists()
