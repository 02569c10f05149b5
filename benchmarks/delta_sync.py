"""The bytes and the time of a weight sync, whole and as a delta, between two hosts that are joined at 1 Gbit/s.

    python -m benchmarks.delta_sync [--steps 8]

The hosts are network namespaces, so it needs root and iproute2. One trains SmolLM2-135M in bfloat16 at a rate of 1e-6,
and the other generates. Every group has a gradient. The first step is left out: the first delta is also checksummed.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks import workloads
from miles.models import fetch_model
from tests.support.hosts import two_nodes

WHOLE_STEPS = 3  # Each sends the same bytes.
SETTINGS = {
    "model.dtype": "bfloat16",
    "optim.lr": 1e-6,
    "reward.function": f"{workloads.__file__}:alternating",
    "rollout.prompts_per_step": 1,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 8,
    "placement.mode": "split",
    "run.device": "cpu",
}


def main(steps: int) -> None:
    model = fetch_model(workloads.MODEL)[0]
    with tempfile.TemporaryDirectory() as scratch, two_nodes(folder := Path(scratch), "1gbit") as start:
        settings = SETTINGS | {"model.path": model, "data.path": workloads.write("short", [], folder)}

        def syncs(transport: str, count: int) -> tuple[list[float], list[float]]:
            """The last one is checksummed, and with it all that the deltas before have built up."""
            own = {"weights.transport": transport, "run.steps": count + 1, "weights.verify_every": count + 1}
            with start(folder / transport, settings | own) as run:
                records = run.finish().steps[1:-1]
            assert all(record["train/grad_norm"] > 0 for record in records), "a step had no gradient"
            return [each["weights/sent_bytes"] / 1e6 for each in records], [each["time/sync"] for each in records]

        results = {"broadcast": syncs("broadcast", WHOLE_STEPS), "auto": syncs("auto", steps)}
    print("| `weights.transport` | MB a sync | Most | Fewer bytes | Sync, s | Longest | Speed-up |\n|---|" + "--:|" * 6)
    whole_size, whole_time = map(statistics.median, results["broadcast"])
    for transport, (sizes, times) in results.items():
        size, time = statistics.median(sizes), statistics.median(times)
        print(
            f"| `{transport}` | {size:.1f} | {max(sizes):.1f} | {whole_size / size:.0f}x "
            f"| {time:.2f} | {max(times):.2f} | {whole_time / time:.1f}x |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8, help="of the run with deltas, at least 2")
    if (steps := parser.parse_args().steps) < 2:
        parser.error("--steps must be at least 2.")
    main(steps)
