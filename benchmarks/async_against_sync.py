"""Groups trained per second in sync and async mode, on the same two devices, when episodes wait on a slow tool.

    python -m benchmarks.async_against_sync

The stack is real and the model is tiny, so that the tool's long tail and not the CPU sets the pace.
"""

import statistics
import tempfile
from pathlib import Path

from tests.support.runs import train
from tests.support.tasks import PLUGINS, learning_task

STEPS = 20
WORKLOAD = {
    "rollout.generate": f"{Path(__file__).with_name('tool_waits.py')}:episode",
    "reward.function": f"{PLUGINS}:varied",
    "rollout.prompts_per_step": 8,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 8,
    "optim.lr": 1e-5,
    "placement.mode": "split",
    "run.steps": STEPS,
}
MODES = {
    "sync": {},
    "async, `target_lag=1`": {"rollout.mode": "async"},
    "async, `target_lag=3`": {"rollout.mode": "async", "rollout.target_lag": 3},
}


def main():
    print(
        "| Mode | Groups trained per second | Speed-up | Mean staleness | Largest | Groups lost "
        "|\n|---|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        task, baseline = learning_task(Path(scratch)), None
        for number, (name, settings) in enumerate(MODES.items()):
            run = train(Path(scratch, f"run{number}"), task | WORKLOAD | settings)
            trained = sum(entry["outcome"] == "trained" for entry in run.ledger)
            rate = trained / sum(record["time/step"] for record in run.steps)
            baseline = baseline or rate
            mean = statistics.fmean(record["rollout/staleness_mean"] for record in run.steps)
            largest = max(record["rollout/staleness_max"] for record in run.steps)
            print(
                f"| {name} | {rate:.2f} | {rate / baseline:.2f}x | {mean:.2f} | {largest} | "
                f"{len(run.ledger) - trained} |"
            )


if __name__ == "__main__":
    main()
