"""Kills parts of an async run at random, then checks its ledger. First it times the replacement of an engine.

    python -m benchmarks.chaos [--kills 20] [--seed 0]

The stack is real and the model is tiny. One engine shares the trainer's device, and one is apart.
"""

import argparse
import collections
import contextlib
import random
import re
import signal
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.runs import Run, shared_files, train
from tests.support.tasks import PLUGINS, learning_task

SETTINGS = {
    "reward.function": f"{PLUGINS}:slow_sometimes",
    "rollout.mode": "async",
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 32,
    "optim.lr": 1e-5,
    "placement.mode": "overlap",
    "placement.offload": "always",
    "checkpoint.every": 1,
    "run.steps": 100_000,
}
VICTIMS = {
    "driver": lambda run, engine: run.process,
    "trainer": lambda run, engine: run.worker("trainer-0"),
    "engine's scheduler": lambda run, engine: run.scheduler(engine),
    "engine's HTTP server": lambda run, engine: run.scheduler(engine).parent(),
    "engine's worker": lambda run, engine: run.worker(f"engine-{engine}"),
}


def wait_for_more(run, pattern, more):
    count = len(re.findall(pattern, run.output))
    run.until(lambda: len(re.findall(pattern, run.output)) >= count + more, pattern)


def time_replacement(run, engine):
    wait_for_more(run, "tokens/s", 2)
    began = time.monotonic()
    run.scheduler(engine).kill()
    wait_for_more(run, f"engine-{engine} serves again", 1)
    return time.monotonic() - began


def kill_one(run, chance):
    """At a random moment of a step. An engine that is still starting again may have no such process yet."""
    wait_for_more(run, "tokens/s", 2)
    time.sleep(chance.random())
    while True:
        name = chance.choice(list(VICTIMS))
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):
            run.descendants()
            VICTIMS[name](run, chance.randrange(2)).kill()
            return name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, killed, before = random.Random(arguments.seed), collections.Counter(), shared_files()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as drivers:
        folder, settings = Path(scratch, "run"), learning_task(Path(scratch)) | SETTINGS
        run = drivers.enter_context(Run(folder, settings))
        for engine, where in enumerate(["shares the trainer's device", "is apart"]):
            print(f"An engine that {where} serves again {time_replacement(run, engine):.1f} s after its death.")
        for _ in range(arguments.kills):
            killed[victim := kill_one(run, chance)] += 1
            print(f"Killed the {victim} after step {len(run.steps)}.")
            if victim == "driver":
                run.assert_nothing_left(before)
                run = drivers.enter_context(Run(folder, settings))
        wait_for_more(run, "tokens/s", 2)
        run.process.send_signal(signal.SIGTERM)
        run.finish(75).assert_nothing_left(before)
        run = train(folder, settings | {"run.steps": len(run.steps) + 3})
        run.assert_each_prompt_once()
        outcomes = collections.Counter(entry["outcome"] for entry in run.ledger)
        failed = sum(entry["failed_samples"] for entry in run.ledger)
        print(f"Kills: {dict(killed)}")
        print(f"{len(run.steps)} steps. Each prompt is in the ledger once: {dict(outcomes)}. Failed samples: {failed}.")


if __name__ == "__main__":
    main()
