"""Times TRL's GRPOTrainer on one workload, with all weights trained or an adapter: on all CPU cores, or on a GPU.

against_trl.py runs this in an environment made from trl-requirements.txt. It writes one JSON object per step, under
the names that miles uses in metrics.jsonl.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import workloads
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Meter(TrainerCallback):
    """Scores replies, and times each whole step: generation, reward, backward and optimizer."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({"step": len(self.steps) + 1})
        if len(self.steps) == 1:
            self.steps[0]["time/startup"] = time.time() - psutil.Process().create_time()
        self._start = time.perf_counter()

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.steps[-1]["time/rollout"] = time.perf_counter() - self._start
        self.steps[-1]["rollout/response_tokens"] = sum(map(len, completion_ids))
        return [workloads.coin(messages[0]["content"]) for messages in completions]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.get_device_module("cuda" if torch.cuda.is_initialized() else "cpu").synchronize()
        step = self.steps[-1]
        step["time/step"] = time.perf_counter() - self._start
        step["time/train"] = step["time/step"] - step["time/rollout"]


def grpo_config(shape: workloads.Shape, device: str, steps: int, micro_batch: int, output_dir: str) -> GRPOConfig:
    return GRPOConfig(
        output_dir=output_dir,
        use_cpu=device == "cpu",
        bf16=device == "cuda",  # On a CPU without native bf16, four times slower than float32.
        activation_checkpointing=False,
        beta=0.0,
        max_steps=steps,
        shuffle_dataset=False,
        num_generations=shape.samples_per_prompt,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=shape.prompts_per_step * shape.samples_per_prompt // micro_batch,
        max_completion_length=shape.max_new_tokens,
        learning_rate=1e-6,
        lr_scheduler_type="constant",
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.SHAPES)
    parser.add_argument("prompts", type=Path, help="the workload's JSONL file")
    parser.add_argument("metrics", type=Path, help="the JSONL file to write")
    parser.add_argument("--model", type=Path, required=True, help="the folder that miles trains from")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True, help="sequences per backward pass")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--lora-rank", type=int, help="train an adapter on every linear layer")
    args = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    meter = Meter()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
            processing_class=AutoTokenizer.from_pretrained(args.model, padding_side="left"),
            reward_funcs=meter.reward,
            train_dataset=Dataset.from_list(list(map(json.loads, args.prompts.read_text("utf-8").splitlines()))),
            callbacks=[meter],
            peft_config=args.lora_rank and LoraConfig(r=args.lora_rank, lora_alpha=32, target_modules="all-linear"),
            args=grpo_config(workloads.SHAPES[args.workload], args.device, args.steps, args.micro_batch, scratch),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    args.metrics.write_text("".join(json.dumps(step) + "\n" for step in meter.steps), "utf-8")


if __name__ == "__main__":
    main()
