"""Short runs from a PEFT adapter, and what PEFT with AdamW makes of their samples."""

import pytest
import torch

from tests.support.adapters import factors_of, load_adapter
from tests.support.reference import replay
from tests.support.tasks import PLUGINS

LR = 1e-3


def settings_for(task, model, adapter):
    return task | {
        "model.path": model,
        "lora.path": adapter,
        "reward.function": f"{PLUGINS}:varied",
        "rollout.prompts_per_step": 5,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 8,
        "optim.lr": LR,
        "optim.eps": 1e-6,
        "weights.verify_every": 1,
        "weights.bucket_mib": 0.005,
        "run.steps": 3,
    }


def assert_equals_peft(run, model, adapter):
    steps = [run.samples(record["step"]) for record in run.steps]
    expected, norms = replay(None, steps, LR, eps=1e-6, model=load_adapter(model, adapter))
    assert [record["train/grad_norm"] for record in run.steps] == pytest.approx(norms, rel=1e-4) and min(norms) > 0
    found = load_adapter(model, run.folder / "adapter")
    torch.testing.assert_close(factors_of(found), factors_of(expected), rtol=0, atol=LR / 20)
    assert 0 < max(record.get("train/on_policy_logprob_abs_diff", 0) for record in run.steps) < 1e-5
    return found
