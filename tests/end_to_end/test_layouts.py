"""Every family, placement and kind of parallelism gives the update of plain transformers, and the engines serve it."""

import pytest
import torch

from miles.cli import main
from tests.support.models import write_model
from tests.support.runs import train, weights_of
from tests.support.tasks import PLUGINS
from tests.support.watching import assert_timeline_agrees

LR = 1e-3
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}
OWN_WAYS = f"{PLUGINS}:each_call_its_own_way"
RELAYS = f"{PLUGINS.with_name('as_if_large.py')}:Hooks"


def case(name, family, model, layout, slow=True):
    settings = dict(word.split("=") for word in layout.split())
    return pytest.param(family, model, settings, id=name, marks=[pytest.mark.slow] if slow else [])


CASES = [
    case(
        "qwen2-colocate-tp2-engine_tp2",
        "qwen2",
        {"vocab_size": 251, "tokenizer_size": 250, "tie_word_embeddings": True, "max_shard_size": "100KB"},
        f"trainer.tp=2 engine.tp=2 placement.offload=always rollout.hooks={RELAYS} rollout.top_p=0.8",
        slow=False,
    ),
    case(
        "qwen3_moe-overlap-ep2",
        "qwen3_moe",
        {},
        f"trainer.ep=2 placement.mode=overlap placement.offload=always rollout.generate={OWN_WAYS}",
    ),
    case(
        "llama3-split-pp2-tied",
        "llama",
        {"rope_parameters": LLAMA_3 | ORIGINAL, "tie_word_embeddings": True, "num_hidden_layers": 3},
        "trainer.pp=2 placement.mode=split checkpoint.background=true",
    ),
    case("mistral-colocate-dp2", "mistral", {}, "placement.trainer_devices=2 optim.cpu_offload=true"),
    case(
        "qwen3_yarn-split-cp2-disk",
        "qwen3",
        {"rope_parameters": YARN | ORIGINAL},
        "trainer.cp=2 trainer.recompute=true placement.mode=split weights.transport=disk",
    ),
    case(
        "mixtral-split-tp2-pp2-engine_tp2",
        "mixtral",
        {},
        "trainer.tp=2 trainer.pp=2 placement.mode=split engine.tp=2",
    ),
]


@pytest.mark.parametrize(("family", "shape", "layout"), CASES)
def test_steps_equal_plain_transformers_and_the_engines_serve_them(task, tmp_path, family, shape, layout):
    model = write_model(tmp_path / "model", family, **shape)
    settings = {
        "model.path": model,
        "reward.function": f"{PLUGINS}:varied",
        "rollout.generate": f"{PLUGINS}:two_turns",
        "rollout.prompts_per_step": 5,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 5,
        "trainer.max_tokens_per_microbatch": 32,
        "optim.lr": LR,
        "optim.eps": 1e-6,
        "weights.verify_every": 1,
        "weights.bucket_mib": 0.05,
        "checkpoint.every": 2,
        "run.steps": 3,
    }
    run = train(tmp_path / "run", task | settings | layout)
    run.assert_equals_plain_training(model, LR, eps=1e-6)
    run.assert_each_prompt_once()
    is_plain = "rollout.top_p" not in layout and "rollout.generate" not in layout
    assert all(("draws" in row) != is_plain for row in run.samples(1))
    assert_timeline_agrees(run)
    # For qwen2, transformers puts its own class in place of our made-up tokenizer, and the export says so.
    assert run.output.count("Warning") == run.output.count("AutoTokenizer does not split") == (family == "qwen2")
    assert (run.folder / "logs" / "relay-1.log").exists() == ("rollout.hooks" in layout)
    (tmp_path / "out" / ".partial-export").mkdir(parents=True)  # As a failed export leaves it.
    assert main(["export", str(run.folder), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(run.folder / "hf"), rtol=0, atol=0)
