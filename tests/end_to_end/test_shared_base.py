"""Sweeps of adapters on one base. Their ranks, scales and numbers all differ, so any mix-up shows against PEFT."""

import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.adapters import write_adapter
from tests.support.lora_runs import assert_equals_peft, settings_for
from tests.support.models import write_model
from tests.support.pools import Sweep
from tests.support.runs import Run, shared_files, train, weights_of
from tests.support.tasks import PLUGINS

ADAPTERS = {"a": {"r": 8, "use_rslora": True}, "b": {"r": 4, "lora_alpha": 20}, "c": {"r": 2}}


class Adapters:
    def __init__(self, task, folder, letters, family="llama", only=None):
        self.folder, self.letters, self.model = folder, letters, write_model(folder / "model", family)
        paths = [write_adapter(self.model, folder / letter, only, **ADAPTERS[letter]) for letter in letters]
        self.settings = settings_for(task, self.model, ",".join(map(str, paths)))
        self.settings["rollout.hooks"] = f"{PLUGINS}:Scripted"

    def sweep(self, settings=None):
        return Sweep(self.folder / "sweep", self.settings | (settings or {}), {"SCRIPT": str(self.folder)})

    def job(self, letter):
        return Run.of(next((self.folder / "sweep").glob(f"lora.path-{letter}-*")))

    def driver(self, letter):
        return psutil.Process(int((self.job(letter).folder / ".lock").read_text().split()[-1]))

    def script(self, *names):
        for name in names:
            (self.folder / name).touch()

    def go_on(self, sweep, *marks, first=lambda: None):
        """Once the jobs are all held at these steps."""
        sweep.until(lambda: all((self.folder / mark).exists() for mark in marks), marks)
        first()
        for mark in marks:
            (self.folder / f"{mark}.hold").unlink()

    def assert_equal_peft(self, letters=None):
        for letter in letters or self.letters:
            assert_equals_peft(self.job(letter), self.model, self.folder / letter)
            self.job(letter).assert_each_prompt_once()


@pytest.mark.slow
def test_adapters_are_batched_together_and_none_waits_for_one_that_hangs_or_fails(task, tmp_path):
    adapters, before = Adapters(task, tmp_path, "abc"), shared_files()
    adapters.script("a-1.hold", "b-1.hold", "b-2.hold", "c-3.fail")
    with adapters.sweep({"pool.adapters": 2, "rollout.max_new_tokens": 90}) as sweep:
        adapters.go_on(sweep, "a-1", "b-1", first=lambda: sweep.scheduler(0).suspend())
        time.sleep(1)  # For both jobs' requests to reach it.
        sweep.scheduler(0).resume()
        sweep.descendants()
        # Meanwhile a has finished, and c has taken its slot with a lower rank.
        sweep.until(lambda: "the script says so" in sweep.output, "c to fail")
        adapters.go_on(sweep, "b-2")
        sweep.finish(1).assert_nothing_left(before)
    adapters.assert_equal_peft("ab")
    assert re.search(r"lora.path-c-\w+: failed with status 1, and goes on from step 2", sweep.output)
    assert max(record["train/on_policy_logprob_abs_diff"] for record in adapters.job("c").steps) < 1e-5
    logs = {path.name: path.read_text() for path in sweep.folder.rglob("*.log")}
    assert [logs[f"{name}-0.log"].count(" is process ") for name in ("trainer", "engine")] == [1, 1]
    passes = re.findall(r"#new-seq: (\d+).*#running-req: (\d+)", logs["engine-0.log"])
    assert max(int(new) + int(running) for new, running in passes) > 20  # A job has 20 at a time.
    assert not list(sweep.folder.glob("scratch*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_5", "engine.tp=2 trainer.tp=2 placement.mode=split"),
        ("qwen3", "trainer.pp=2 rollout.mode=async placement.mode=split weights.transport=disk"),
        ("olmo3", f"rollout.filter={Path(PLUGINS).with_name('scarce_memory.py')}:keep"),
        ("gemma3", "placement.trainer_devices=2 placement.rollout_devices=3 placement.mode=overlap"),
        (
            "llama",
            f"cluster.backend=in_process rollout.mode=async rollout.top_k=20 rollout.generate={PLUGINS}:two_turns",
        ),
    ],
)
def test_each_adapter_equals_peft(task, tmp_path, family, layout):
    adapters = Adapters(task, tmp_path, "abc", family)
    with adapters.sweep(dict(word.split("=") for word in layout.split())) as sweep:
        assert "share one base, 3 at a time" in sweep.finish().output
    adapters.assert_equal_peft()


@pytest.mark.slow
def test_jobs_outlive_the_engine_the_trainer_and_each_other_and_resume(task, tmp_path):
    adapters = Adapters(task, tmp_path, "abc")
    settings = {"run.steps": 6, "checkpoint.every": 1, "checkpoint.background": False}
    adapters.script(*(f"{letter}-{step}.hold" for letter in "abc" for step in (2, 3, 4)), "a-5.hold", "b-5.hold")
    with adapters.sweep(settings) as sweep:
        adapters.go_on(sweep, "a-2", "b-2", "c-2", first=lambda: sweep.scheduler(0).kill())
        adapters.go_on(sweep, "a-3", "b-3", "c-3", first=lambda: sweep.worker("trainer-0").kill())
        adapters.go_on(sweep, "a-4", "b-4", "c-4", first=lambda: adapters.driver("c").kill())
        adapters.go_on(sweep, "a-5", "b-5", first=lambda: sweep.process.send_signal(signal.SIGTERM))
        assert sweep.finish(1).output.count("Starting again from step 2") == 3
    assert [adapters.job(letter).steps[1]["engine/restarts"] for letter in "abc"] == [1, 1, 1]
    assert [len(adapters.job(letter).steps) for letter in "abc"] == [5, 5, 3]
    (added := tmp_path / "d").symlink_to(tmp_path / "c")  # A new job has no saved config, with its resolved values.
    with adapters.sweep(settings | {"lora.path": f"{adapters.settings['lora.path']},{added}"}) as sweep:
        assert "share one base, 4 at a time" in sweep.finish().output
    adapters.assert_equal_peft()


@pytest.mark.slow
def test_a_job_that_freezes_with_the_trainer_is_put_out(task, tmp_path):
    adapters = Adapters(task, tmp_path, "ab")
    adapters.script("a-1.hold", "b-1.hold")
    with adapters.sweep({"pool.timeout_s": 3}) as sweep:
        sweep.until(lambda: (tmp_path / "b-1").exists(), "b to load")
        trainer, frozen = sweep.worker("trainer-0"), adapters.driver("a")
        adapters.go_on(sweep, "a-1", first=trainer.suspend)  # So that a stays in its turn.
        sweep.until(lambda: frozen.cpu_percent(2) < 1, "a to wait for the trainer")
        frozen.suspend()
        trainer.resume()
        adapters.go_on(sweep, "b-1")
        sweep.until(lambda: (adapters.job("b").folder / "adapter").exists(), "b to finish")
        assert frozen.status() == psutil.STATUS_STOPPED
        frozen.resume()
        assert "has put this job out" in sweep.finish(1).output
    adapters.assert_equal_peft("b")


@pytest.mark.slow
def test_jobs_with_other_algorithms_ranks_and_data_end_as_they_do_alone(task, tmp_path):
    settings = task | {"run.steps": 3, "algorithm.kl_loss_coef": 0.1, "eval.path": task["data.path"]}
    with Sweep(tmp_path / "sweep", settings | {"algorithm.name": "grpo,ppo", "lora.rank": "2,8"}) as sweep:
        assert "share one base, 4 at a time" in sweep.finish().output
    for name, rank in ("grpo", 2), ("ppo", 8):
        own = {"algorithm.name": name, "lora.rank": rank, "cluster.backend": "in_process"}
        alone, shared = train(tmp_path / name, settings | own), sweep.job(f"algorithm.name-{name}_lora.rank-{rank}")
        torch.testing.assert_close(*(weights_of(run.folder / "adapter") for run in (shared, alone)), rtol=0, atol=1e-6)
        assert shared.metrics[-1]["eval/eval/reward"] == alone.metrics[-1]["eval/eval/reward"]
