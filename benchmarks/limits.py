"""How near a finished run came to this machine's limits, as JSON.

    python benchmarks/limits.py RUN

It times torch.mm and one copy of the model on the run's kind of device, so run it straight after, on a quiet machine.
The run must be of a dense model on one device, with its samples saved. Its first step is left out as a warm-up.
"""

import argparse
import ctypes
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import yaml

from miles.files import stream_records
from miles.models import ModelSpec, find_model
from miles.trainer.trie import build_trie

MATRIX = {"cpu": 2048, "cuda": 8192}
TIMING_S = 10  # A shared machine can be a third slower for seconds on end.


def useful_flops(model: ModelSpec, samples: list[dict]) -> float:
    """In the products of a forward and a backward pass over one trie. Masked and repeated work does not count."""
    trained = [sample for sample in samples if sample["advantage"]]
    trie, paths = build_trie([np.array(s["prompt_ids"] + s["response_ids"][:-1], np.int32) for s in trained], True)
    scored = {node for s, path in zip(trained, paths, strict=True) for node in path[len(s["prompt_ids"]) - 1 :]}
    layers = sum(tensor.size for name, tensor in model.tensors().items() if name.endswith("_proj.weight"))
    head = model.vocab_size * model.hidden_size
    attention = model.flops_per_key // 2  # For each pair of a token and one that it sees.
    return 6.0 * (layers * len(trie) + head * len(scored) + attention * int((trie.positions + 1).sum()))


def median_seconds(work: Callable[[], object], device: str) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    once()
    trials, end = [once()], time.perf_counter() + TIMING_S
    while time.perf_counter() < end:
        trials.append(once())
    return statistics.median(trials)


def matmul_rate(device: str, dtype: torch.dtype) -> float:
    size = MATRIX[device]
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2 * size**3 / median_seconds(lambda: torch.mm(a, b, out=out), device)


def copy_seconds(device: str, nbytes: int) -> float:
    source, target = torch.ones(2, nbytes, device=device, dtype=torch.uint8)
    if device == "cuda":
        return median_seconds(lambda: target.copy_(source), device)
    return median_seconds(lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), nbytes), device)


def measure(run: Path) -> dict[str, float]:
    config = yaml.safe_load((run / "config.yaml").read_bytes())
    model, _ = find_model(config["model"]["path"], config["model"]["revision"])
    device, dtype = config["run"]["device"], getattr(torch, config["model"]["dtype"])
    steps = [record for record in stream_records(run / "metrics.jsonl") if record["step"] > 1]

    def total(*phases: str) -> float:
        return sum(record[f"time/{phase}"] for record in steps for phase in phases)

    files = (run / "samples" / f"step_{record['step']}.jsonl" for record in steps)
    rate = sum(useful_flops(model, list(stream_records(file))) for file in files) / total("train")
    peak, copy = matmul_rate(device, dtype), copy_seconds(device, model.num_parameters * dtype.itemsize)
    return {
        "trainer_gflops": rate / 1e9,
        "mm_gflops": peak / 1e9,
        "matmul_share": rate / peak,
        "sync_ms": 1000 * total("sync") / len(steps),
        "copy_ms": 1000 * copy,
        "sync_in_copies": total("sync") / len(steps) / copy,
        "switch_share": total("switch") / total("step"),
        "other_share": 1 - total("rollout", "train", "sync", "switch") / total("step"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the run's folder")
    if not ((run := parser.parse_args().run) / "samples" / "step_2.jsonl").is_file():
        parser.error(f"{run} has no samples/step_2.jsonl. Name a run of at least two steps, with its samples.")
    print(json.dumps(measure(run)))
