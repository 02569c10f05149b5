"""A task that a tiny random model learns in 40 steps: answer a key with the next key."""

import json
from pathlib import Path

from tests.support.models import write_model

PLUGINS = Path(__file__).with_name("plugins.py")
KEYS = [4, 5, 6, 7]
NOISE = range(8, 16)


def write_prompts(path):
    rows = [
        {"prompt": f"t{noise} t{key}", "label": KEYS[(i + 1) % len(KEYS)]}
        for noise in NOISE
        for i, key in enumerate(KEYS)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def learning_task(folder):
    """Overrides for the task. The chat template makes each prompt [BOS, noise, key, SEP]."""
    return {
        "model.path": write_model(folder / "model", vocab_size=16, noise=0),
        "data.path": write_prompts(folder / "prompts.jsonl"),
        "reward.function": f"{PLUGINS}:reward",
        "rollout.prompts_per_step": 8,
        "rollout.samples_per_prompt": 16,
        "rollout.max_new_tokens": 2,
        "optim.lr": 3e-3,
        "run.steps": 40,
        "run.device": "cpu",
    }
