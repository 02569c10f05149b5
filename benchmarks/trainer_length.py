"""Time and memory of one trainer step on a single sequence, at several lengths. Every token is scored.

python benchmarks/trainer_length.py --layers 2 1000 10000
"""

import argparse
import contextlib
import dataclasses
import functools
import random
import tempfile
import threading
import time
import warnings
from pathlib import Path

from miles.algorithms.catalog import algorithm_of, roles_of
from miles.algorithms.datums import Batcher
from miles.algorithms.plugins import load_step
from miles.config.training import AlgorithmConfig, OptimConfig, TrainerConfig
from miles.models import fetch_model, read_model_spec
from miles.sample import Group, Sample, Status
from miles.trainer import TrainerSpec, pack
from miles.trainer.worker import TrainerWorker

WARM_UP_TOKENS = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", nargs="*", type=int, default=[1000, 10_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="use only the model's first layers")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--attention", choices=["auto", "sdpa"], default="auto")
    parser.add_argument("--recompute", action="store_true")
    return parser.parse_args()


def make_spec(arguments: argparse.Namespace, scratch: Path) -> TrainerSpec:
    model, longest = read_model_spec(fetch_model(arguments.model)[0]), max(arguments.lengths)
    trainer = TrainerConfig(
        max_tokens_per_microbatch=longest, recompute=arguments.recompute, attention=arguments.attention
    )
    return TrainerSpec(
        model=dataclasses.replace(model, layers=model.layers[: arguments.layers or None]),
        dtype=arguments.dtype,
        device=arguments.device,
        trainer=trainer,
        optim=OptimConfig(lr=1e-6),
        roles=roles_of(AlgorithmConfig()),
        load_step=functools.partial(load_step, AlgorithmConfig()),
        temperature=1.0,
        seed=0,
        total_steps=len(arguments.lengths) + 1,
        scratch=scratch,
    )


def step(worker: TrainerWorker, length: int) -> None:
    """The second reply is empty, and is there to give the first an advantage."""
    samples = [Sample("", index=i, prompt_ids=[1], reward=float(i), status=Status.COMPLETED) for i in range(2)]
    ids = random.Random(0).choices(range(worker.spec.model.vocab_size), k=length)
    samples[0].append_sampled(ids, [0.0] * length, [0] * length)
    train(worker, worker.spec, Group(0, samples))


def train(worker: TrainerWorker, spec: TrainerSpec, group: Group) -> dict[str, float]:
    batcher = Batcher(algorithm_of(AlgorithmConfig()), spec.model, spec.temperature, spec.model.context_length)
    metrics = worker.train(pack(batcher([group], 0), spec, 1)[0])
    worker.device.synchronize()
    return metrics


def measure(worker: TrainerWorker, length: int) -> tuple[float, int]:
    """The step's seconds, and the most memory that it added."""
    sizes, done = [worker.device.resident_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(worker.device.resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    step(worker, length)
    seconds = time.perf_counter() - start
    done.set()
    return seconds, max(*sizes, worker.device.resident_bytes()) - sizes[0]


def main() -> None:
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", module="megatron")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(TrainerWorker(make_spec(arguments, Path(folder)), 0, 1)) as worker,
    ):
        worker.start(Path(folder, "store"))
        worker.onload()
        worker.load(None)
        step(worker, WARM_UP_TOKENS)
        print("| Tokens | Step, s | Peak above the model and optimizer, MiB |\n|---|---|---|")
        for length in arguments.lengths:
            worker.device.empty_cache()
            seconds, added = measure(worker, length)
            print(f"| {length:,} | {seconds:.1f} | {added >> 20:,} |")


if __name__ == "__main__":
    main()
