"""Each family goes through the real loop, and its engine serves the trainer's weights after a sync and a restart.

A colocated engine also sleeps at each step. The cases that are not marked slow cover each kind of layer.
"""

import pytest
from transformers import AutoConfig

from tests.support.models import write_model
from tests.support.runs import train
from tests.support.tasks import PLUGINS

LR = 1e-3
SETTINGS = {
    "reward.function": f"{PLUGINS}:varied",
    "rollout.generate": f"{PLUGINS}:two_turns",
    "rollout.hooks": f"{PLUGINS.with_name('restart.py')}:Hooks",
    "rollout.prompts_per_step": 5,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 5,
    "optim.lr": LR,
    "optim.eps": 1e-6,
    "weights.verify_every": 1,
    "weights.bucket_mib": 0.05,
    "placement.offload": "always",
    "placement.trainer_devices": 1,
    "cluster.backend": "in_process",
    "run.steps": 3,
}
REPLAY = {"algorithm.replay_routing": True}
DISK = {"weights.transport": "disk"}
BROADCAST_TP2 = {"placement.mode": "split", "placement.rollout_devices": 2, "engine.tp": 2}
SHARED_TP2 = {"cluster.backend": "ray", "placement.trainer_devices": 2, "trainer.tp": 2, "engine.tp": 2}
WINDOW = {"sliding_window": 6}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True}
OTHER_ROPE = {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "rope_parameters": None}


def case(family, name, layout, slow=True, **model):
    return pytest.param(family, model, layout, id=f"{family}-{name}", marks=[pytest.mark.slow] if slow else [])


CASES = [
    case("qwen3_5_moe", "replay", REPLAY, slow=False),
    case("deepseek_v3", "replay-disk", REPLAY | DISK, slow=False),
    case("gpt_oss", "replay-broadcast-tp2", REPLAY | BROADCAST_TP2, slow=False),
    case("gemma3", "plain", {}, slow=False),
    case("qwen3_5", "tied-tp2", SHARED_TP2, tie_word_embeddings=True),
    case("qwen3_5_text", "disk-saved_again", DISK, saved_again=True, **OTHER_ROPE),
    case("qwen3_5_moe_text", "replay-broadcast-tp2", REPLAY | BROADCAST_TP2),
    case("qwen3_next", "replay-tp2-saved_again", REPLAY | SHARED_TP2, saved_again=True, **OTHER_ROPE),
    case("deepseek_v3", "one_query_projection-unscaled", REPLAY, q_lora_rank=None, rope_scaling=None),
    case("kimi_k2", "replay-tp2", REPLAY | SHARED_TP2),
    case("glm4_moe", "replay-broadcast-tp2", REPLAY | BROADCAST_TP2),
    case("glm4_moe_lite", "replay-saved_again", REPLAY, saved_again=True),
    case("gpt_oss", "tp2", SHARED_TP2),
    case("gemma3_text", "tp2-saved_again", SHARED_TP2, saved_again=True),
    case("smollm3", "plain", {}),
    case("smollm3", "broadcast-tp2", BROADCAST_TP2),
    case("olmo3", "tp2", SHARED_TP2),
    case("olmo3", "saved_again", {}, saved_again=True),
    case("llama", "biases-broadcast-tp2", BROADCAST_TP2, attention_bias=True),
    case("mistral", "window", {}, **WINDOW),
    case("mixtral", "window-replay", REPLAY, **WINDOW),
    case("qwen2", "window", {}, max_window_layers=1, **QWEN_WINDOW),
    case("qwen3", "window-biases", {}, max_window_layers=1, attention_bias=True, **QWEN_WINDOW),
    case("qwen3_moe", "window-biases-replay", REPLAY, attention_bias=True, **QWEN_WINDOW),
]


def write(folder, family, saved_again=False, **shape):
    write_model(folder, family, **shape)
    if saved_again:
        AutoConfig.from_pretrained(folder, trust_remote_code=False).save_pretrained(folder)
    return folder


def engine_gaps(run):
    """After the first sync, after the restart, and after one more sync."""
    assert run.steps[-1]["engine/restarts"] == 1
    assert max(len(row["prompt_ids"] + row["response_ids"]) for row in run.samples(1)) > 2 * WINDOW["sliding_window"]
    return [record["train/on_policy_logprob_abs_diff"] for record in run.steps]


@pytest.mark.parametrize(("family", "shape", "layout"), CASES)
def test_steps_equal_plain_transformers_and_the_engine_serves_them(task, tmp_path, family, shape, layout):
    model = write(tmp_path / "model", family, **shape)
    run = train(tmp_path / "run", task | SETTINGS | layout | {"model.path": model})
    run.assert_equals_plain_training(model, LR, eps=1e-6)
    assert min(engine_gaps(run)) > 0
    replayed = {record.get("train/replayed_routing") for record in run.steps}
    assert replayed == {1.0 if REPLAY.items() <= layout.items() else None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_5_moe", REPLAY), ("glm4_moe_lite", REPLAY | BROADCAST_TP2), ("gpt_oss", REPLAY | DISK)],
)
def test_bfloat16_weights_are_proven_where_the_engine_or_a_bucket_has_float32(task, tmp_path, family, layout):
    model = write(tmp_path / "model", family)
    run = train(tmp_path / "run", task | SETTINGS | layout | {"model.path": model, "model.dtype": "bfloat16"})
    assert all(0 < gap < 0.02 for gap in engine_gaps(run))
