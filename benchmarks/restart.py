"""Seconds from the death of one of an engine's processes until the engine serves again, at a proven version.

    python -m benchmarks.restart [--device cuda] [--model PATH] [--repeats 3] [--kill scheduler server worker]

The run is real, and generates and trains throughout. On a CPU its model is tiny unless you name one.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import workloads
from benchmarks.growth import settings_for
from tests.support.runs import Run

VICTIMS = {
    "scheduler": lambda run: run.scheduler(0),
    "server": lambda run: run.scheduler(0).parent(),
    "worker": lambda run: run.worker("engine-0"),
}
SERVES = "engine-0 serves again"


def seconds_to_serve(run, victim):
    steps, count = len(run.steps), run.output.count(SERVES)
    run.until(lambda: len(run.steps) >= steps + 2, "two more steps")
    process, began = VICTIMS[victim](run), time.monotonic()
    process.kill()
    run.until(lambda: run.output.count(SERVES) > count, "the engine's restart")
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kill", nargs="+", choices=list(VICTIMS), default=list(VICTIMS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings_for(arguments.device, 100_000, Path(scratch))
        settings |= {"checkpoint.every": 100_000, "eval.every": 100_000}
        if arguments.model:
            settings |= {"model.path": arguments.model, "reward.function": f"{workloads.__file__}:reward"}
        with Run(Path(scratch, "run"), settings) as run:
            seconds = {name: [seconds_to_serve(run, name) for _ in range(arguments.repeats)] for name in arguments.kill}
            steps = len(run.steps)
            run.until(lambda: len(run.steps) > steps + 1, "a step on the last engine")
            assert not any(record["train/logprob_alarm"] for record in run.steps)
            print(f"The run took {run.steps[0]['time/startup']} s to start.")
            run.process.terminate()
            run.finish(75)
    print("| Killed | Median, s | Each |\n|---|--:|---|")
    for name, each in seconds.items():
        print(f"| {name} | {statistics.median(each):.1f} | {', '.join(f'{one:.1f}' for one in each)} |")


if __name__ == "__main__":
    main()
