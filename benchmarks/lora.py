"""Times GRPO steps on the `short` workload with all weights trained, with LoRA, and with TRL and PEFT, in turn.

    python benchmarks/lora.py

It runs on a CPU, in float32. A run's first step is a warm-up, and its figures are the means of the next three.
The table has the medians over the rounds. Run nothing else meanwhile.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import against_trl
import workloads

from miles.config.schema import Config
from miles.launch.request import read_request
from miles.models import fetch_model, read_model_spec
from miles.plan.defaults import resolved
from miles.plan.lora import with_adapter
from miles.rundir.journal import read_records
from miles.trainer import Layout, estimate_memory
from miles.trainer.spec import POLICY, Role
from miles.weights.weight_set import WeightSet

RANK = 16
OURS = {
    "miles, all weights": [],
    "miles, LoRA": [f"lora.rank={RANK}"],
    "miles, LoRA, merged for the engine": [f"lora.rank={RANK}", "weights.merge_adapter=true"],
}
THEIRS = "TRL with PEFT"
MIB = 2**20


def sizes(config: Config) -> tuple[float, float]:
    """From the shapes: the trainer's weights, gradients and optimizer, and a sync, in MiB."""
    whole = read_model_spec(fetch_model(workloads.MODEL)[0])
    model = with_adapter(whole, config)
    state = estimate_memory(model, Layout(), config.optim, {POLICY: Role(trained=True)}, "float32", "cpu", 1).state
    return state / MIB, WeightSet.of(whole if config.weights.merge_adapter else model, "float32").nbytes / MIB


def run_ours(name: str, prompts: Path, run: Path) -> list[float]:
    command = against_trl.miles_command("short", "cpu", prompts, run / "metrics.jsonl")
    figures = against_trl.run(name, [*command, *OURS[name]], run / "metrics.jsonl")
    sync = statistics.fmean(record["time/sync"] for record in read_records(run / "metrics.jsonl")[-3:])
    saved = sum(path.stat().st_size for path in (run / "checkpoints" / f"step_{against_trl.STEPS}").rglob("*"))
    config = resolved(read_request(None, ["run.device=cpu", *OURS[name]]).config)
    shutil.rmtree(run)
    return [
        figures.step,
        figures.rollout,
        figures.train,
        figures.peak_pss_gib,
        1000 * sync,
        *sizes(config),
        saved / MIB,
    ]


def run_theirs(python: Path, prompts: Path, metrics: Path) -> list[float]:
    command = against_trl.trl_command(python, "short", "cpu", against_trl.TRL_MICRO_BATCH["short"], prompts, metrics)
    figures = against_trl.run(THEIRS, [*command, f"--lora-rank={RANK}"], metrics)
    return [figures.step, figures.rollout, figures.train, figures.peak_pss_gib]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", type=Path, help="a Python with trl-requirements.txt (default: make .venv-trl)")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 10), help="rounds of runs")
    args = parser.parse_args()
    python = args.peer_python or against_trl.peer_environment()
    fetch_model(workloads.MODEL)
    scratch = Path(tempfile.mkdtemp(prefix="miles-benchmark-"))  # Deleted only on success: an error names logs in it.
    prompts, results = workloads.write("short", [], scratch), {name: [] for name in [*OURS, THEIRS]}
    for _ in range(args.repeats):
        for name in OURS:
            results[name].append(run_ours(name, prompts, scratch / "run"))
        results[THEIRS].append(run_theirs(python, prompts, scratch / "trl.jsonl"))
    shutil.rmtree(scratch)
    print(
        "| | Step, s | Rollout, s | Train, s | Peak PSS, GiB | Sync, ms | Trainer, MiB | Sync, MiB | Checkpoint, MiB |"
    )
    print("|---|" + "--:|" * 8)
    for name, rounds in results.items():
        medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
        cells = [f"{value:,.{1 if place < 4 else 0}f}" for place, value in enumerate(medians)]
        print(f"| {name} | {' | '.join(cells + [''] * (8 - len(cells)))} |")


if __name__ == "__main__":
    main()
