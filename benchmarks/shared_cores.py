"""A step of the quick start while other programs keep cores busy.

python -m benchmarks.shared_cores 0 1 2
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import workloads
from miles.rundir.journal import read_records


def step_seconds(programs: int) -> float:
    """The mean of three steps, after a warm-up. Each program has a session of its own, as another user's would."""
    with contextlib.ExitStack() as stack:
        for _ in range(programs):
            busy = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
            stack.enter_context(busy)
            stack.callback(busy.kill)
        run = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        words = ["run.steps=4", "run.device=cpu", "eval.path=null", f"reward.function={workloads.__file__}:reward"]
        command = [sys.executable, "-m", "miles", "train", "quickstart", *words, f"run.dir={run}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return statistics.fmean(record["time/step"] for record in read_records(run / "metrics.jsonl")[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", type=int, default=[0, 1, 2])
    print("| Busy programs | Step, s |\n|--:|--:|")
    for count in parser.parse_args().programs:
        print(f"| {count} | {step_seconds(count):.1f} |", flush=True)
