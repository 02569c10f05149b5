"""The whole stack under Ray, from the command line."""

import os
import socket
import statistics

import psutil
import pytest
import yaml

from miles.tracking.diagnosis import diagnose_run
from tests.support.runs import Run, miles, shared_files
from tests.support.tasks import PLUGINS


@pytest.fixture(scope="module")
def watched(task, tmp_path_factory):
    """One run of the learning task, with a fresh home, a recording proxy, and a look at its sockets on the way."""
    folder = tmp_path_factory.mktemp("learning")
    (home := folder / "home").mkdir()
    proxy = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    env = {name: url for scheme in ("http", "https", "all") for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")}
    env |= {"no_proxy": "", "NO_PROXY": "", "HOME": str(home), "GATE_STEP": "3", "GATE_FILE": str(folder / "go")}
    settings = task | {
        "eval.path": task["data.path"],
        "eval.every": 15,
        "run.plugin_args.scale": 2,
        "checkpoint.every": 5,
        "rollout.hooks": f"{PLUGINS}:Gate",
    }
    before = shared_files()
    with proxy, Run(folder / "run", settings, env) as run:
        run.until_step(2)
        processes = [run.process, *run.descendants()]
        run.sockets = [each for process in processes for each in process.net_connections("inet")]
        run.commands = [" ".join(process.cmdline()) for process in processes]
        run.second_driver = miles("train", f"run.dir={run.folder}")
        (folder / "go").touch()
        run.finish()
        run.assert_nothing_left(before)
        proxy.setblocking(False)
        run.proxy, run.home = proxy, home
        yield run


def test_the_task_is_learned(watched):
    assert statistics.fmean(record["reward/mean"] for record in watched.steps[-5:]) >= 0.9
    assert watched.steps[0]["reward/mean"] < 0.25


def test_every_step_has_its_metrics_and_a_small_gap(watched):
    keys = {"reward/mean", "train/loss", "train/grad_norm", "rollout/response_tokens", "rollout/failed"}
    keys |= {f"time/{name}" for name in ("rollout", "train", "sync", "switch", "step")}
    for record in watched.steps:
        assert keys <= record.keys()
        assert record["train/logprob_abs_diff"] < 1e-5 and record["rollout/staleness_max"] == 0
        assert record["rollout/response_tokens"] == sum(
            len(row["response_ids"]) for row in watched.samples(record["step"])
        )


def test_samples_hold_the_whole_batch_at_the_version_before_their_step(watched):
    for step in (1, 40):
        rows = watched.samples(step)
        assert len(rows) == 8 * 16
        assert {version for row in rows for version in row["weight_versions"]} == {step - 1}
        assert {"row", "epoch", "prompt", "response", "label", "reward", "advantage", "status", "logprobs"} <= rows[
            0
        ].keys()
    watched.assert_each_prompt_once()


def test_evaluation_runs_first_periodically_and_last_on_the_version_that_it_names(watched):
    versions = {
        record["step"]: record["eval/eval/weight_version"] for record in watched.metrics if "eval/eval/reward" in record
    }
    assert versions == {0: 0, 15: 15, 30: 30, 40: 40}
    assert watched.metrics[-1]["eval/eval/reward"] > watched.metrics[0]["eval/eval/reward"] + 0.5


@pytest.mark.slow
def test_a_replay_makes_the_same_updates_with_no_engine(watched, tmp_path):
    command = (
        "train",
        watched.folder / "config.yaml",
        f"run.replay_from={watched.folder}",
        f"run.dir={tmp_path / 'run'}",
    )
    refused = miles(*command, "run.steps=41")
    assert refused.returncode == 2 and "Set run.steps=40" in refused.stderr
    result = miles(*command, "run.steps=4", "rollout.hooks=[]", "cluster.backend=in_process")
    assert result.returncode == 0 and "0 engines" in result.stdout, result.stderr
    replay = Run.of(tmp_path / "run")
    replay.assert_each_prompt_once()
    for key in ("train/grad_norm", "reward/mean"):
        assert [each[key] for each in replay.steps] == pytest.approx(
            [each[key] for each in watched.steps[:4]], rel=1e-4
        )
    assert all(record["train/logprob_abs_diff"] < 1e-5 for record in replay.steps)


def test_two_checkpoints_and_the_best_evaluated_are_kept(watched):
    scores = {record["step"]: record["eval/eval/reward"] for record in watched.steps if "eval/eval/reward" in record}
    best = max((15, 30), key=lambda step: (scores[step], step))  # Step 40 is evaluated after the last pruning.
    assert set(os.listdir(watched.folder / "checkpoints")) == {f"step_{step}" for step in (best, 35, 40)}


def test_the_terminal_has_progress_and_no_worker_noise(watched):
    lines = watched.output.splitlines()
    assert all(line.startswith("[") for line in lines) and len(lines) < 70
    assert lines[-1].endswith(f"Model: {watched.folder / 'hf'}")
    assert "tokens/s" in watched.output and "Held-out" in lines[-2]
    assert "better by" in lines[-2] and lines[-2].endswith("beyond the noise")


def test_a_run_that_learns_is_named_no_cause_though_its_replies_are_cut_short(watched):
    assert watched.steps[-1]["rollout/truncated"] > 0.9 and diagnose_run(watched.folder) == []


def test_every_socket_is_on_loopback(watched):
    assert sum(each.status == psutil.CONN_LISTEN for each in watched.sockets) > 3
    addresses = {address.ip for each in watched.sockets for address in (each.laddr, each.raddr) if address}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_rays_reporting_server_never_starts(watched):
    """It is the part of Ray that asks the cloud metadata addresses, and that sends usage reports."""
    assert any("raylet" in command for command in watched.commands)
    assert not [command for command in watched.commands if "dashboard.py" in command or "ray-dashboard" in command]


def test_the_proxy_sees_nothing_and_ray_leaves_the_home_alone(watched):
    with pytest.raises(BlockingIOError):
        watched.proxy.accept()
    assert not [name for name in os.listdir(watched.home) if "ray" in name]


def test_a_folder_in_use_is_refused(watched):
    assert watched.second_driver.returncode == 2
    assert f"in use by process {watched.process.pid}" in watched.second_driver.stderr


def test_the_saved_config_is_resolved(watched):
    saved = yaml.safe_load((watched.folder / "config.yaml").read_text())
    assert (saved["model"]["dtype"], saved["optim"]["lr"]) == ("float32", 3e-3)
    assert "token" not in saved["reward"]


@pytest.mark.slow
def test_eval_scores_a_run_as_the_run_did(watched, tmp_path):
    import json

    overrides = "cluster.backend=in_process", f"reward.function={PLUGINS}:scaled"  # By the run's plugin_args.
    result = miles("eval", watched.folder / "checkpoints" / "step_35", *overrides, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    scores = json.loads(result.stdout.splitlines()[-1])
    assert scores["eval/eval/weight_version"] == 35 and scores["eval/eval/reward"] >= 2 * 0.9
    [folder] = tmp_path.glob("runs/eval-*")
    assert json.loads((folder / "scores.json").read_text()) == scores and "eval/eval/reward_stderr" in scores
    assert json.loads((folder / "model.json").read_text())["step"] == 35 and (folder / "eval.jsonl").exists()
    assert yaml.safe_load((folder / "config.yaml").read_text())["model"]["path"].endswith("checkpoints/step_35")
