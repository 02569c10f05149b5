"""Steps per second of two jobs on a pool of one device, against the same two in turn, when rewards are slow.

    python -m benchmarks.pool_against_turns [STEPS]

The stack is real. The model is small, so that the rewards set the pace, but large enough for every offload to be
measured. Alone, a job offloads nothing. Exits 1 if a job's weights in the pool differ in any bit from its own alone.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.support.models import write_model
from tests.support.pools import Sweep
from tests.support.runs import Run, weights_of
from tests.support.tasks import write_prompts

RATES = ["0.0001", "0.0003"]
SHAPE = {"vocab_size": 256, "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 4}
WORKLOAD = {
    "reward.function": f"{Path(__file__).with_name('slow_reward.py')}:reward",
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 16,
    "run.device": "cpu",
}


def timed(run):
    began = time.monotonic()
    with run:
        assert run.process.wait() == 0, run.output
    return time.monotonic() - began


def stepping_s(*runs):
    """From the start of the first one's first step to the training of the last step of all."""

    def trained_at(run, step):
        return (run.folder / "samples" / f"step_{step}.jsonl").stat().st_mtime

    began = min(trained_at(run, 1) - run.steps[0]["time/step"] for run in runs)
    return max(trained_at(run, len(run.steps)) for run in runs) - began


def describe(name, runs, spans_s):
    steps = [record for run in runs for record in run.steps]
    rates = [f"{len(steps) / seconds:.3f} ({seconds:.0f} s)" for seconds in spans_s]
    means = [statistics.fmean(each.get(f"time/{key}", 0) for each in steps) for key in ("step", "switch", "wait")]
    moved = statistics.fmean(each["train/offloaded_bytes"] for each in steps) / 2**20
    return f"| {' | '.join([name, *rates, *(f'{mean:.2f} s' for mean in means)])} | {moved:.0f} MiB |"


def report(alone, in_turn_s, pooled, pooled_s):
    slow, fast = [sum(map(stepping_s, alone)), in_turn_s], [stepping_s(*pooled), pooled_s]
    print("| Two jobs | Steps per second | With start-up | A step | Its switching | Its waiting | Offloaded in it |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    print(describe("in turn", alone, slow), describe("in a pool", pooled, fast), sep="\n")
    print(f"| gain | {slow[0] / fast[0]:.2f}x | {slow[1] / fast[1]:.2f}x | | | | |")


def is_same(first, second):
    first, second = weights_of(first.folder / "hf"), weights_of(second.folder / "hf")
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def main(steps):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = WORKLOAD | {
            "model.path": write_model(folder / "model", noise=0.01, **SHAPE),
            "data.path": write_prompts(folder / "prompts.jsonl"),
            "run.steps": steps,
        }
        sweep = Sweep(folder / "sweep", settings | {"optim.lr": ",".join(RATES), "pool.devices": 1})
        pooled_s, pooled = timed(sweep), [sweep.job(f"optim.lr-{rate}") for rate in RATES]
        in_turn_s = sum(timed(Run(folder / rate, settings | {"optim.lr": rate})) for rate in RATES)
        alone = [Run.of(folder / rate) for rate in RATES]
        report(alone, in_turn_s, pooled, pooled_s)
        same = list(map(is_same, alone, pooled))
        print(f"\nJobs with the same weights as alone: {sum(same)} of {len(same)}.")
        return 0 if all(same) and not is_same(*alone) else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 30))
