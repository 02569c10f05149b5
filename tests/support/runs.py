"""Runs the command line as a user would, and reads what it leaves."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.support.reference import load_model, replay

DEADLINE_S = 400


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def read_lines(path):
    lines = Path(path).read_text().splitlines(keepends=True) if Path(path).exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def weights_of(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def wait_until(condition, what, seconds=DEADLINE_S):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def miles(*arguments, cwd=None):
    command = [sys.executable, "-m", "miles", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=DEADLINE_S)


class Run:
    """`miles train` in the background. Use it in a `with`."""

    arguments = ("train",)

    def __init__(self, folder, settings, env=None, prefix=()):
        self.folder = Path(folder)
        self._output = self.folder.with_name(f"{self.folder.name}-{time.monotonic_ns()}.out")
        command = [*prefix, sys.executable, "-m", "miles", *self.arguments, *words(settings), f"run.dir={folder}"]
        with self._output.open("w") as output:
            self.process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))
        self.seen = set()

    @classmethod
    def of(cls, folder):
        """For reading a run that has ended."""
        run = cls.__new__(cls)
        run.folder = Path(folder)
        return run

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def steps(self):
        return [record for record in self.metrics if record["step"]]

    @property
    def ledger(self):
        return read_lines(self.folder / "ledger.jsonl")

    def samples(self, step):
        return read_lines(self.folder / "samples" / f"step_{step}.jsonl")

    def samples_with_files(self, step):
        def files(row):
            return [(self.folder / "images" / name).read_bytes() for name in row.get("images", ())]

        return [row | {"files": files(row)} for row in self.samples(step)]

    def descendants(self):
        found = self.process.children(recursive=True)
        self.seen.update(found)
        return found

    def signal_everything(self, number):
        """As systemd stops a service."""
        for process in [self.process, *self.descendants()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def until(self, condition, what):
        def reached():
            found = condition()
            assert found or self.process.poll() is None, f"ended before {what}:\n{self.output}"
            return found

        return wait_until(reached, what)

    def until_step(self, step):
        self.until(lambda: re.search(rf"step +{step}/", self.output), f"step {step}")

    def worker(self, name):
        """The newest process of a worker, which writes its id to its log."""
        return psutil.Process(
            int(re.findall(r"is process (\d+)", (self.folder / "logs" / f"{name}.log").read_text())[-1])
        )

    def scheduler(self, engine):
        processes = self.worker(f"engine-{engine}").children(recursive=True)
        return next(process for process in processes if process.name().startswith("sglang::sched"))

    def finish(self, status=0):
        assert self.process.wait(DEADLINE_S) == status, self.output[-20_000:]
        return self

    def assert_nothing_left(self, shared_files_before):
        assert len(self.seen) > 3
        wait_until(lambda: not any(map(is_running, self.seen)), "its processes to end", 30)
        wait_until(lambda: not shared_files() - shared_files_before, "its shared memory and scratch to go", 30)

    def assert_each_prompt_once(self):
        numbers = sorted(entry["group"] for entry in self.ledger)
        assert numbers == list(range(len(numbers)))
        assert [record["step"] for record in self.steps] == list(range(1, len(self.steps) + 1))
        for record in self.steps:
            entries = [
                entry for entry in self.ledger if entry["step"] == record["step"] and entry["outcome"] == "trained"
            ]
            assert {entry["group"] for entry in entries} == {row["group"] for row in self.samples(record["step"])}

    def assert_equals_plain_training(self, model, lr, trains_tower=False, **settings):
        """The same samples through transformers and AdamW give the same gradient norms and weights."""
        steps = [self.samples_with_files(record["step"]) for record in self.steps]
        reference, norms = replay(model, steps, lr, model=load_model(model, trains_tower), **settings)
        assert min(norms) > 0
        torch.testing.assert_close([record["train/grad_norm"] for record in self.steps], norms, rtol=1e-4, atol=0)
        trained = load_model(self.folder / "hf")
        torch.testing.assert_close(trained.state_dict(), reference.state_dict(), rtol=0, atol=lr / 20)
        # The engines served those weights: what they sampled at each version has the trainer's log-probabilities.
        gaps = [record.get("train/on_policy_logprob_abs_diff", 0) for record in self.steps]
        assert 0 < max(gaps) < 1e-5


def train(folder, settings, status=0, env=None):
    with Run(folder, settings, env) as run:
        return run.finish(status)


def shared_files():
    return {*Path("/dev/shm").iterdir(), *Path("/tmp").glob("miles-*")}
