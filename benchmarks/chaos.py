"""Strikes an async run with faults at random, then checks its ledger. First it times the replacement of an engine.

    python -m benchmarks.chaos [--faults 200] [--seed 0] [--placement colocate]

The stack is real, the model is tiny, and saves come at their default pace. With `--placement overlap`, a second engine
is apart from the trainer. Filling the disk needs root, to mount a small one.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import re
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import faults
from tests.support.damage import cut, zero
from tests.support.runs import Run, shared_files, train
from tests.support.tasks import learning_task

SETTINGS = {
    "reward.function": "remote",
    "rollout.mode": "async",
    "rollout.generate": f"{faults.__file__}:episode",
    "rollout.hooks": f"{faults.__file__}:Hooks",
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 32,
    "optim.lr": 1e-5,
    "placement.offload": "always",
    "run.steps": 100_000,
}
LONGEST_CALM_S, LONGEST_OUTAGE_S = 6, 12


class Chaos:
    """One run, the drivers that work on it in turn, and the ways to hurt it."""

    def __init__(self, scratch, placement, chance, exits):
        self.scratch, self.folder, self.chance, self._exits = scratch, scratch / "run", chance, exits
        self.replaced = 0  # Engines, by the drivers that have ended.
        self.engines = 2 if placement == "overlap" else 1
        self._outage_until, self._shared_before, self._earlier_steps = 0, shared_files(), []
        grader = exits.enter_context(faults.Grader(lambda: time.monotonic() < self._outage_until))
        self.settings = learning_task(scratch) | SETTINGS | {"reward.url": grader.url, "placement.mode": placement}
        self.kinds = {
            "Driver killed": self.kill_driver,
            "Trainer killed": self.kill_trainer,
            "Engine killed": self.kill_engine,
            "Grader's outage": self.outage,
            "Episode raises": self.episode_error,
            "Hook raises": self.hook_error,
            "Signal to every process": self.signal_everything,
            "Checkpoint damaged": self.damage,
        }
        if os.geteuid() == 0:
            self.folder.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=500m", "tmpfs", self.folder], check=True)
            exits.callback(subprocess.run, ["umount", "--lazy", self.folder], check=True)
            self.kinds["Disk full"] = self.fill_disk
        self._start()

    @property
    def steps_shown(self):
        """Every step that a driver has reported, repeats included."""
        return self._earlier_steps + [int(step) for step in re.findall(r"step +(\d+)/", self.run.output)]

    def wait_for_steps(self, more):
        count = len(self.steps_shown)
        self.run.until(lambda: len(self.steps_shown) >= count + more, "more steps")

    def kill_driver(self):
        self.run.process.kill()
        self._resume(-signal.SIGKILL)

    def kill_trainer(self):
        with self._until_said("Starting again from step"):
            self.run.worker("trainer-0").kill()

    def kill_engine(self, engine=None):
        """Its scheduler, its HTTP server or its worker."""
        engine = self.chance.randrange(self.engines) if engine is None else engine
        scheduler = self.run.until(lambda: self._scheduler(engine), "the engine's scheduler")
        with self._until_said(f"engine-{engine} serves again"):
            self.chance.choice([scheduler, scheduler.parent(), self.run.worker(f"engine-{engine}")]).kill()

    def outage(self):
        self._outage_until = time.monotonic() + (seconds := self.chance.uniform(1, LONGEST_OUTAGE_S))
        time.sleep(seconds)

    def episode_error(self):
        (self.scratch / "episode").touch()
        self.run.until(lambda: not (self.scratch / "episode").exists(), "the episode's error")

    def hook_error(self):
        (self.scratch / self.chance.choice(["before_training", "after_training", "extra_metrics"])).touch()
        self._resume(1)

    def signal_everything(self):
        self.run.signal_everything(signal.SIGTERM)
        self._resume(75)

    def damage(self):
        """The newest one, after a clean stop."""
        self.stop()
        newest = max(self.folder.glob("checkpoints/step_*"), key=lambda path: int(path.name[5:]))
        file = self.chance.choice(["trainer/__0_0.distcp"] * 3 + ["trainer/.metadata", "state.json"])
        self.chance.choice([zero, cut])(newest / file)
        self._resume(75)
        self.run.until(lambda: "Going back to step" in self.run.output, "the damage to be found")

    def fill_disk(self):
        with (filler := self.folder / "filler").open("wb", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        self.run.finish(1)
        assert "Traceback" not in self.run.output.rpartition("s/step")[2], self.run.output
        filler.unlink()
        self._resume(1)

    def stop(self):
        self.run.process.send_signal(signal.SIGTERM)
        self.run.finish(75)

    def _scheduler(self, engine):
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):
            return self.run.scheduler(engine)
        print(f"engine-{engine} has no scheduler. The run's last line: {self.run.output.splitlines()[-1]}")
        time.sleep(1)

    def _resume(self, status):
        self.replaced += self.run.output.count("serves again")
        self.run.finish(status).assert_nothing_left(self._shared_before)
        self._earlier_steps = self.steps_shown
        self._start()

    def _start(self):
        self.run = self._exits.enter_context(Run(self.folder, self.settings, {"FAULTS": str(self.scratch)}))

    @contextlib.contextmanager
    def _until_said(self, text):
        count = self.run.output.count(text)
        yield
        self.run.until(lambda: self.run.output.count(text) > count, text)


def strike(chaos, name):
    """Returns the steps that were trained again, and the seconds until the next one ended."""
    time.sleep(chaos.chance.uniform(0, LONGEST_CALM_S))
    chaos.run.descendants()
    before, began = len(chaos.steps_shown), time.monotonic()
    chaos.kinds[name]()
    chaos.wait_for_steps(1)
    steps = chaos.steps_shown[before - 1 :]
    return sum(max(0, a + 1 - b) for a, b in itertools.pairwise(steps)), time.monotonic() - began


def check_ledger(run, prompts):
    """No prompt is lost or trained twice, in the ledger or in the samples that were trained."""
    ledger, steps = run.ledger, [record["step"] for record in run.steps]
    assert steps == list(range(1, len(steps) + 1))
    assert sorted(entry["group"] for entry in ledger) == list(range(len(ledger)))
    assert {entry["outcome"] for entry in ledger} == {"trained"}
    drawn = [(entry["epoch"], entry["row"]) for entry in ledger]
    assert len(set(drawn)) == len(drawn) and max(drawn)[0] == (len(drawn) - 1) // prompts
    trained = {(step, row["epoch"], row["row"]) for step in steps for row in run.samples(step)}
    assert trained == {(entry["step"], entry["epoch"], entry["row"]) for entry in ledger}
    assert not any(record["train/logprob_alarm"] for record in run.steps)
    failed = sum(entry["failed_samples"] for entry in ledger)
    print(f"{len(steps)} steps. Each of {len(ledger)} prompts was trained once. Failed samples: {failed}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--placement", choices=["colocate", "overlap"], default="colocate")
    arguments, results = parser.parse_args(), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as exits:
        chaos = Chaos(Path(scratch), arguments.placement, random.Random(arguments.seed), exits)
        for engine, where in zip(range(chaos.engines), ["shares the trainer's device", "is apart"], strict=False):
            chaos.wait_for_steps(2)
            began = time.monotonic()
            chaos.kill_engine(engine)
            print(f"An engine that {where} serves again {time.monotonic() - began:.1f} s after its death.")
        chaos.run.until(lambda: "Saved" in chaos.run.output, "a first checkpoint")
        began, first = time.monotonic(), chaos.steps_shown[-1]
        for number in range(1, arguments.faults + 1):
            name = chaos.chance.choice(list(chaos.kinds))
            results[name].append(strike(chaos, name))
            print("{}. {}: {} steps lost, {:.0f} s.".format(number, name, *results[name][-1]), flush=True)
        seconds, last = time.monotonic() - began, chaos.steps_shown[-1]
        chaos.stop()
        replaced = chaos.replaced + chaos.run.output.count("serves again")
        print(f"Engines that died without being killed: {replaced - chaos.engines - len(results['Engine killed'])}.")
        run = train(chaos.folder, chaos.settings | {"run.steps": chaos.steps_shown[-1] + 10})
        check_ledger(run, len(chaos.settings["data.path"].read_text().splitlines()))
        step_s = statistics.median(record["time/step"] for record in run.steps)
        saving = sum(record.get("time/save", 0) for record in run.steps)
    print("| Fault | Times | Steps lost | Most at once | Median seconds to the next step |\n|---|--:|--:|--:|--:|")
    for name in filter(results.get, chaos.kinds):
        lost, waits = zip(*results[name], strict=True)
        print(f"| {name} | {len(lost)} | {sum(lost)} | {max(lost)} | {statistics.median(waits):.0f} |")
    useful = (last - first) * step_s
    print(f"{last - first} steps were kept in {seconds:.0f} s. At the median step's {step_s:.2f} s, they are ", end="")
    print(f"{useful / max(seconds, 1):.0%} of the time. The saves that were due took {saving:.0f} s.")


if __name__ == "__main__":
    main()
