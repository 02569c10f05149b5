"""Each process's host memory over 300 real steps, with a checkpoint and an evaluation every 25.

    python -m benchmarks.growth [--device cuda] [--steps N]

On a CPU the model is tiny, so that what a step leaves behind is not lost among the weights.
"""

import argparse
import contextlib
import re
import shutil
import tempfile
from pathlib import Path

import psutil

from benchmarks import workloads
from tests.support.runs import Run
from tests.support.tasks import PLUGINS, learning_task

EVERY = 25


def settings_for(device, steps, scratch):
    task = learning_task(scratch) | {"reward.function": f"{PLUGINS}:varied", "rollout.samples_per_prompt": 4}
    if device == "cuda":  # Its kernels take no heads as small as the tiny model's.
        task |= {"model.path": workloads.MODEL, "reward.function": f"{workloads.__file__}:reward"}
    periodic = {"checkpoint.every": EVERY, "eval.every": EVERY, "eval.path": task["data.path"]}
    # It goes on past the last reading, so that none is of a run that is stopping.
    return (
        task | periodic | {"rollout.max_new_tokens": 8, "optim.lr": 1e-6, "run.device": device, "run.steps": steps + 20}
    )


def private_mib(run):
    """By process. Shared libraries and buffers are left out."""
    found = {}
    for process in [run.process, *run.descendants()]:
        with contextlib.suppress(psutil.Error):
            info, words = process.memory_info(), " ".join(process.cmdline())
            name = re.search(r"(?<= )miles\.[a-z.]+|^(ray|sglang)::\w+|$", words)[0] or process.name()
            found[process.pid] = "driver" if process is run.process else name, (info.rss - info.shared) / 2**20
    return found | {None: ("/dev/shm, all of it", shutil.disk_usage("/dev/shm").used / 2**20)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=300)
    arguments, readings = parser.parse_args(), []
    steps = [max(1, arguments.steps * part // 5) for part in range(1, 6)]
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings_for(arguments.device, arguments.steps, Path(scratch))
        with Run(Path(scratch, "run"), settings) as run:
            for step in steps:
                run.until((run.folder / "samples" / f"step_{step}.jsonl").exists, f"step {step}")
                readings.append(private_mib(run))
            run.finish()
    print(f"| Process | {' | '.join(f'Step {step}, MiB' for step in steps)} |\n|---|{'--:|' * len(steps)}")
    for pid in (pid for pid in readings[0] if pid in readings[-1]):
        print(f"| {readings[0][pid][0]} | {' | '.join(f'{reading[pid][1]:.1f}' for reading in readings)} |")


if __name__ == "__main__":
    main()
