"""The trainer's time for ten-turn attempts as token tries, against one sample for each call.

python -m benchmarks.agent_turns
"""

import argparse
import contextlib
import copy
import dataclasses
import random
import tempfile
import time
import warnings
from pathlib import Path

from benchmarks.trainer_length import make_spec, step, train
from miles.agents.gateway.trace import Trace
from miles.sample import Group, Sample, Status
from miles.trainer.worker import TrainerWorker

TURNS, TASK, REPLY, TOOL = 10, 100, 16, 32
MICROBATCH = 2048


def attempt(index: int, vocabulary: int) -> tuple[list[Sample], list[Sample]]:
    """An attempt's samples from its trace, and one for each of its calls. Attempts share only the task."""
    origin = Sample("", index=index, reward=float(index), status=Status.COMPLETED)
    context, own = random.Random(0).choices(range(vocabulary), k=TASK), random.Random(1 + index)
    trace, calls = Trace(), []
    for _ in range(TURNS):
        call = dataclasses.replace(copy.deepcopy(origin), prompt_ids=context)
        call.append_sampled(own.choices(range(vocabulary), k=REPLY), [-10.0] * REPLY, [0] * REPLY)
        context = context + call.response_ids + own.choices(range(vocabulary), k=TOOL)
        calls.append(call)
        trace.add("openai", "stop", copy.deepcopy(call))
    return trace.samples(origin), calls


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    spec = make_spec(arguments, folder)
    spec = dataclasses.replace(spec, optim=dataclasses.replace(spec.optim, lr=0.0))  # Both see the same weights.
    apart = dataclasses.replace(spec, trainer=dataclasses.replace(spec.trainer, share_prefix=False))
    attempts = [attempt(index, spec.model.vocab_size) for index in range(2)]
    with contextlib.closing(TrainerWorker(spec, 0, 1)) as worker:
        worker.start(folder / "store")
        worker.onload()
        worker.load(None)
        step(worker, 16)
        print("| Form | Step, s | Gradient norm |\n|---|--:|--:|")
        for name, own_spec, form in [("A trie", spec, 0), ("One sample for each call", apart, 1)]:
            group = Group(0, [sample for forms in attempts for sample in forms[form]])
            began = time.perf_counter()
            metrics = train(worker, own_spec, group)
            print(f"| {name} | {time.perf_counter() - began:.1f} | {metrics['train/grad_norm']:.5g} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.set_defaults(dtype="float32", layers=None, attention="sdpa", recompute=False, lengths=[MICROBATCH])
    warnings.filterwarnings("ignore", module="megatron")
    with tempfile.TemporaryDirectory() as scratch:
        measure(parser.parse_args(), Path(scratch))
