"""Times four adapters on one base, against the same four jobs in turn, on the `short` workload.

    python benchmarks/lora_sweep.py

It runs on a CPU, in float32. Times are from launch to exit. Run nothing else meanwhile.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import against_trl
import memory
import workloads
from safetensors.numpy import load_file

from miles.models import fetch_model

RATES = ["1e-5", "3e-5", "1e-4", "3e-4"]


def train(prompts: Path, folder: Path, *words: str) -> memory.Usage:
    command = against_trl.miles_command("short", "cpu", prompts, folder / "metrics.jsonl")
    with (log := folder.with_name(f"{folder.name}.log")).open("wb") as output:
        usage = memory.measure([*command, "lora.rank=16", *words], output)
    if usage.returncode:
        sys.exit(f"exit status {usage.returncode}. See {log}")
    return usage


def is_same(first: Path, second: Path) -> bool:
    ours, theirs = (load_file(each / "adapter" / "adapter_model.safetensors") for each in (first, second))
    return all((ours[name] == theirs[name]).all() for name in ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=15, help="of each job (default: as many as the quick start)")
    steps = parser.parse_args().steps
    fetch_model(workloads.MODEL)
    scratch = Path(tempfile.mkdtemp(prefix="miles-benchmark-"))  # Deleted only on success: an error names logs in it.
    prompts, length = workloads.write("short", [], scratch), f"run.steps={steps}"
    alone = [train(prompts, scratch / rate, length, f"optim.lr={rate}") for rate in RATES]
    shared = train(prompts, scratch / "sweep", length, "-m", f"optim.lr={','.join(RATES)}")
    same = sum(is_same(scratch / rate, scratch / "sweep" / f"optim.lr-{float(rate)}") for rate in RATES)
    shutil.rmtree(scratch)
    seconds, peak = sum(each.seconds for each in alone), max(each.peak_pss_gib for each in alone)
    print("| Four adapters | In all, s | Steps an hour | Peak PSS, GiB |\n|---|--:|--:|--:|")
    for name, time, gib in ("In turn", seconds, peak), ("At once", shared.seconds, shared.peak_pss_gib):
        print(f"| {name} | {time:.0f} | {3600 * steps * len(RATES) / time:,.0f} | {gib:.2f} |")
    print(f"| Ratio | | {seconds / shared.seconds:.2f}x | {shared.peak_pss_gib / peak:.2f}x |")
    print(f"\n{same} of {len(RATES)} adapters have the same bits both ways.")


if __name__ == "__main__":
    main()
