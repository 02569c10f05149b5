"""Compares the engine's and the trainer's log-probabilities with those of transformers, on a real model.

    python benchmarks/real_logprobs.py HuggingFaceTB/SmolLM3-3B

`miles eval` samples replies, and the other two score them. All three run on a CPU in float32, one after another, so the
machine needs room for one copy of the model.
"""

import argparse
import contextlib
import json
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from miles.config.training import OptimConfig, TrainerConfig
from miles.models import fetch_model, read_model_spec
from miles.trainer import TrainerSpec, pack
from miles.trainer.datum import Datum, StepBatch
from miles.trainer.spec import POLICY, Role
from miles.trainer.worker import TrainerWorker

PROMPTS = ["Why is the sky blue?", "Write a Python function that reverses a list."]


def sample(model: Path, scratch: Path) -> list[dict]:
    (scratch / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p, "label": "0"}) + "\n" for p in PROMPTS))
    settings = "eval.path=prompts.jsonl eval.samples_per_prompt=4 eval.temperature=1 rollout.max_new_tokens=32"
    settings += " reward.function=exact run.device=cpu cluster.backend=in_process data.max_prompt_tokens=512"
    subprocess.run([sys.executable, "-m", "miles", "eval", model, *settings.split()], cwd=scratch, check=True)
    [file] = scratch.glob("runs/*/*.jsonl")
    return list(map(json.loads, file.read_text().splitlines()))


def by_the_trainer(model: Path, rows: list[dict], scratch: Path) -> np.ndarray:
    """As a trie, with no optimizer."""
    found, datums = [], []

    def step(trainer, batch):
        found.append(trainer.forward(POLICY, batch.updates).numpy())
        return {}

    for row in rows:
        ids = np.array(row["prompt_ids"] + row["response_ids"], np.int32)
        datums.append(Datum(ids, np.arange(len(ids)) >= len(row["prompt_ids"]), {}))
    trainer, roles = TrainerConfig(max_tokens_per_microbatch=4096), {POLICY: Role()}
    spec = TrainerSpec(
        read_model_spec(model), "float32", "cpu", trainer, OptimConfig(lr=1e-6), roles, lambda: step, 1, 0, 1, scratch
    )
    with contextlib.closing(TrainerWorker(spec, 0, 1)) as worker:
        worker.start(scratch / "store")
        worker.onload()
        worker.load(None)
        worker.train(pack(StepBatch([datums], np.array([each.count for each in datums]), True, {}), spec, 1)[0])
    return found[0]


def by_transformers(model: Path, rows: list[dict], _: Path) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    reference, found = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False), []
    for row in rows:
        ids, count = torch.tensor([row["prompt_ids"] + row["response_ids"]]), len(row["response_ids"])
        logits = reference(ids[:, :-1], logits_to_keep=count).logits[0]
        found.append(logits.log_softmax(-1).gather(1, ids[0, -count:, None])[:, 0])
    return torch.cat(found).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the hub, or a folder")
    model, scores = fetch_model(parser.parse_args().model)[0], []
    with tempfile.TemporaryDirectory() as scratch:
        rows = sample(model, Path(scratch))
        for score in by_the_trainer, by_transformers:  # A process each, so that its memory is surely given back.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                scores.append(process.submit(score, model, rows, Path(scratch)).result())
    trainer, reference = scores
    for name, own in {"engine": np.concatenate([row["logprobs"] for row in rows]), "trainer": trainer}.items():
        gaps = np.abs(own - reference)
        print(f"{name}: off by {gaps.mean():.1e} on average and {gaps.max():.1e} at most, over {len(gaps)} tokens")


if __name__ == "__main__":
    main()
