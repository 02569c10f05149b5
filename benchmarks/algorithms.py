"""Trains a tiny random model with each algorithm, through the real trainer and engine, and prints what it learned.

    python -m benchmarks.algorithms [--folder FOLDER] [NAME ...]

The task is to answer a key with the next key, twice. Runs that have finished in FOLDER are not run again.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from miles.launch.train import train
from tests.support.models import write_model
from tests.support.runs import read_lines, words
from tests.support.tasks import learning_task

COMMON = {"cluster.backend": "in_process", "eval.every": 1000, "run.save_samples_every": 0}
TWO_UPDATES = {"algorithm.minibatches": 2}


def above_the_mean(samples):
    mean = statistics.fmean(sample.reward for sample in samples)
    return [sample.reward - mean for sample in samples]


def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs


def variants(folder):
    """What each row changes. `sft` comes before `distill`, because its model is the teacher."""
    return {
        "grpo": {},
        "dr_grpo": {"algorithm.name": "dr_grpo"},
        # Once the task is learned, the filter drops nearly every group.
        "dapo": {"algorithm.name": "dapo", "run.steps": 15, "rollout.max_dropped_groups": 10_000} | TWO_UPDATES,
        "gspo": {"algorithm.name": "gspo"} | TWO_UPDATES,
        "cispo": {"algorithm.name": "cispo"} | TWO_UPDATES,
        "rloo": {"algorithm.name": "rloo"},
        "reinforce_plus_plus": {"algorithm.name": "reinforce_plus_plus", "algorithm.kl_reward_coef": 0.01},
        "reinforce_plus_plus_baseline": {
            "algorithm.name": "reinforce_plus_plus_baseline",
            "algorithm.kl_reward_coef": 0.01,
        },
        "ppo": {"algorithm.name": "ppo"} | TWO_UPDATES,
        "sft": {"algorithm.name": "sft", "model.path": folder / "wide", "data.path": folder / "chats.jsonl"},
        "distill": {"algorithm.name": "distill", "algorithm.teacher": folder / "sft" / "hf"},
        "terms": {"algorithm.kl_loss_coef": 0.01, "algorithm.entropy_coef": 0.01, "algorithm.dual_clip": 3}
        | {"optim.warmup_steps": 4, "optim.schedule": "cosine"}
        | TWO_UPDATES,
        "masked": {"rollout.mode": "async", "algorithm.off_policy_correction": "mask"},
        "routing": {"model.path": folder / "moe", "algorithm.replay_routing": "true"},
        "plug-ins": {"algorithm.advantage": f"{__file__}:above_the_mean", "algorithm.loss": f"{__file__}:reinforce"},
    }


def prepare(folder):
    task = learning_task(folder)
    write_model(folder / "wide", vocab_size=16, noise=0, hidden_size=96, num_attention_heads=6)
    write_model(folder / "moe", "qwen3_moe", vocab_size=16, noise=0)
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "t{0} t{0}".format(row["label"])}]
        for row in read_lines(task["data.path"])
    ]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
    return task | COMMON | {"eval.path": task["data.path"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="where to keep the runs")
    parser.add_argument("names", nargs="*", help="the rows to run; all by default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        task, rows = prepare(folder), variants(folder)
        print("| Run | Steps | Greedy reward before | After | Sampled, last 5 steps |\n|---|--:|--:|--:|--:|")
        for name in arguments.names or rows:
            run = train(None, words(task | rows[name] | {"run.dir": folder / name}), quiet=True)
            first, *steps = read_lines(run / "metrics.jsonl")
            sampled = [step["reward/mean"] for step in steps[-5:] if "reward/mean" in step]
            figures = [first["eval/eval/reward"], steps[-1]["eval/eval/reward"], sampled and statistics.fmean(sampled)]
            cells = " | ".join("" if figure == [] else f"{figure:.2f}" for figure in figures)
            print(f"| `{name}` | {len(steps)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
