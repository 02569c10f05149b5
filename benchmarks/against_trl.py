"""Times GRPO steps of miles and of TRL in turn, on one device, and prints Markdown tables.

    python benchmarks/against_trl.py [gsm8k/train.jsonl] [--device cuda]

Both sides compute in float32 on a CPU, and in bfloat16 on a GPU. A run's first step is a warm-up, and its figures
are the means of the next three. A table shows the median over the pairs of runs. Run nothing else meanwhile.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import memory
import workloads

from miles.models import fetch_model

HERE = Path(__file__).resolve().parent
STEPS = 4
# TRL's time hardly depends on this on a CPU, but its memory does: 17 GiB on long_prompt at 8.
TRL_MICRO_BATCH = {"short": 8, "long_prompt": 2, "long_reply": 8}


# For the table of limits.py's figures: a heading and a format.
LIMITS = {
    "trainer_gflops": ("Trainer, GFLOP/s", ".0f"),
    "mm_gflops": ("`torch.mm`", ".0f"),
    "matmul_share": ("Share", ".0%"),
    "sync_ms": ("Sync, ms", ".0f"),
    "copy_ms": ("One copy", ".1f"),
    "sync_in_copies": ("Ratio", ".1f"),
    "switch_share": ("Switch", ".2%"),
    "other_share": ("In no phase", ".2%"),
}


class Figures(NamedTuple):
    step: float
    rollout: float
    train: float
    response_tokens: float
    startup: float
    peak_pss_gib: float


class Pair(NamedTuple):
    miles: Figures
    trl: Figures
    limits: dict[str, float]  # From limits.py, between the two runs.


def peer_environment() -> Path:
    venv = HERE.parent / ".venv-trl"
    python = venv / "bin" / "python"
    print(f"Installing TRL in {venv}", file=sys.stderr)
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", HERE / "trl-requirements.txt"], check=True)
    return python


def miles_command(workload: str, device: str, prompts: Path, metrics: Path) -> list[str]:
    shape = workloads.SHAPES[workload]
    settings = {
        "run.dir": metrics.parent,
        "run.steps": STEPS,
        "run.device": device,
        "placement.trainer_devices": 1,
        "placement.rollout_devices": 1,
        "model.path": workloads.MODEL,
        "data.path": prompts,
        "data.shuffle": "false",
        "rollout.prompts_per_step": shape.prompts_per_step,
        "rollout.samples_per_prompt": shape.samples_per_prompt,
        "rollout.max_new_tokens": shape.max_new_tokens,
        "reward.function": f"{HERE / 'workloads.py'}:reward",
    }
    return [sys.executable, "-m", "miles", "train", *(f"{key}={value}" for key, value in settings.items())]


def trl_command(python: Path, workload: str, device: str, micro_batch: int, prompts: Path, metrics: Path) -> list[str]:
    options = [f"--steps={STEPS}", f"--micro-batch={micro_batch}", f"--device={device}"]
    options.append(f"--model={fetch_model(workloads.MODEL)[0]}")
    return [str(python), str(HERE / "trl_peer.py"), workload, str(prompts), str(metrics), *options]


def summarize(records: list[dict[str, float]], peak_pss_gib: float) -> Figures:
    warm_up, *timed = (record for record in records if "time/step" in record)

    def mean(key: str) -> float:
        return statistics.fmean(record[key] for record in timed)

    return Figures(
        step=mean("time/step"),
        rollout=mean("time/rollout"),
        train=mean("time/train"),
        response_tokens=mean("rollout/response_tokens"),
        startup=warm_up["time/startup"],
        peak_pss_gib=peak_pss_gib,
    )


def run(label: str, command: list[str], metrics: Path) -> Figures:
    print(f"{label}: ", end="", file=sys.stderr, flush=True)
    with tempfile.TemporaryFile() as output:
        usage = memory.measure(command, output)
        if usage.returncode:
            output.seek(0)
            sys.exit(f"exit status {usage.returncode}\n{output.read().decode(errors='replace')}")
    figures = summarize(list(map(json.loads, metrics.read_text("utf-8").splitlines())), usage.peak_pss_gib)
    print(f"{figures.step:.1f} s a step", file=sys.stderr)
    return figures


def compare(workload: str, device: str, gsm8k: list[dict[str, str]], peer_python: Path, micro_batch: int) -> Pair:
    # Deleted only on success: an error names log files in here.
    scratch = Path(tempfile.mkdtemp(prefix="miles-benchmark-"))
    prompts = workloads.write(workload, gsm8k, scratch)
    ours, theirs = scratch / "run" / "metrics.jsonl", scratch / "trl.jsonl"
    miles = run(f"{workload}, miles", miles_command(workload, device, prompts, ours), ours)
    limits = json.loads(subprocess.check_output([sys.executable, HERE / "limits.py", ours.parent]))
    trl = run(f"{workload}, TRL", trl_command(peer_python, workload, device, micro_batch, prompts, theirs), theirs)
    shutil.rmtree(scratch)
    return Pair(miles, trl, limits)


def step_table(results: dict[str, list[Pair]]) -> str:
    """A ratio is between two runs made back to back, which a noisy machine slows most alike."""
    lines = [
        "| Workload | Engine | Step, s | Rollout, s | Train, s | Speed-up | In each pair | Reply tokens a step "
        "| Launch to first step, s | Peak PSS, GiB |",
        "|---|---|" + "--:|" * 8,
    ]
    for workload, pairs in results.items():
        ratios = [pair.trl.step / pair.miles.step for pair in pairs]
        gain = f"{statistics.median(ratios):.2f}x | {', '.join(f'{ratio:.2f}' for ratio in ratios)}"
        for name, runs, shown in (
            (f"`{workload}` | miles", [pair.miles for pair in pairs], gain),
            ("| TRL", [pair.trl for pair in pairs], "|"),
        ):
            side = Figures(*map(statistics.median, zip(*runs, strict=True)))
            lines.append(
                f"| {name} | {side.step:.1f} | {side.rollout:.1f} | {side.train:.1f} | {shown} "
                f"| {side.response_tokens:.0f} | {side.startup:.0f} | {side.peak_pss_gib:.1f} |"
            )
    return "\n".join(lines)


def limits_table(results: dict[str, list[Pair]]) -> str:
    lines = [f"| Workload | {' | '.join(title for title, _ in LIMITS.values())} |", "|---|" + "--:|" * len(LIMITS)]
    for workload, pairs in results.items():
        cells = (f"{statistics.median(p.limits[key] for p in pairs):{form}}" for key, (_, form) in LIMITS.items())
        lines.append(f"| `{workload}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def download_gsm8k(folder: Path) -> Path:
    import datasets

    datasets.load_dataset("openai/gsm8k", "main", split="train").to_json(folder / "train.jsonl")
    return folder / "train.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "gsm8k_file", nargs="?", type=Path, help="GSM8K's training split, as JSONL (default: download it)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=workloads.SHAPES, default=list(workloads.SHAPES))
    parser.add_argument("--peer-python", type=Path, help="a Python with trl-requirements.txt (default: make .venv-trl)")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs for each workload")
    parser.add_argument("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16), help=f"default: {TRL_MICRO_BATCH}")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.peer_python and not shutil.which(args.peer_python):
        parser.error(f"--peer-python: {args.peer_python} is not a program. Give the bin/python of an environment.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            gsm8k = workloads.read_gsm8k(args.gsm8k_file or download_gsm8k(Path(folder)))
    except (OSError, ValueError) as error:
        parser.error(f"cannot read GSM8K from {args.gsm8k_file or 'the hub'}: {error}")

    peer_python = args.peer_python or peer_environment()
    # Or the side that runs first would count the download as start-up time.
    fetch_model(workloads.MODEL)
    results: dict[str, list[Pair]] = {workload: [] for workload in args.workloads}
    for _ in range(args.repeats):
        for workload, pairs in results.items():
            micro_batch = args.trl_micro_batch or (TRL_MICRO_BATCH[workload] if args.device == "cpu" else 16)
            pairs.append(compare(workload, args.device, gsm8k, peer_python, micro_batch))
    hardware = f"float32, {len(os.sched_getaffinity(0))} CPU cores" if args.device == "cpu" else "bfloat16, one GPU"
    print(f"{workloads.MODEL}, {hardware}\n\n{step_table(results)}\n\n{limits_table(results)}\n")
    if args.device == "cpu":
        print("On a CPU, TRL also runs the LM head on prompt positions. That part of the lead would not hold on a GPU.")
    else:
        print("TRL keeps float32 weights under autocast, and generates with transformers and not with vLLM.")
        print("PSS counts host memory only.")


if __name__ == "__main__":
    main()
