"""Several steps of the trainer, in every family and layout, against plain transformers with AdamW."""

import functools

import pytest
import torch

from miles.models.families import FAMILIES
from miles.trainer.export import export_checkpoint
from tests.support.batches import (
    OPTIM,
    TEMPERATURE,
    as_rows,
    gradients,
    make_groups,
    make_spec,
    run_steps,
    run_steps_as_on_a_gpu,
    with_draws,
)
from tests.support.families import TINY, VISION
from tests.support.models import write_model
from tests.support.reference import load_model, replay

STEPS = {version: with_draws(make_groups(version)) for version in range(3)}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
# Neither 2 nor 4 divides the vocabulary, nor 2 the three layers.
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "num_hidden_layers": 3, "rope_parameters": LLAMA3 | SHORT}),
    "mistral": ("mistral", {"head_dim": 8, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {"max_shard_size": "100KB"}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SHORT}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe_raw_scores": ("qwen3_moe", {"norm_topk_prob": False}),
    # Dense, dense, dense and experts: of two stages, the first has no experts.
    "qwen3_moe_mixed": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    "mixtral": ("mixtral", {}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral_window": ("mistral", {"sliding_window": 5}),
    "qwen3_window_biases": ("qwen3", WINDOW | {"max_window_layers": 1, "attention_bias": True}),
    "qwen3_5": ("qwen3_5", {"tie_word_embeddings": True}),
    "deepseek_v3_plain_queries": ("deepseek_v3", {"q_lora_rank": None, "v_head_dim": 32, "norm_topk_prob": False}),
}
MODELS |= {family: (family, {}) for family in FAMILIES if family not in MODELS}
HOST = {"optim": {"cpu_offload": True}}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A model's folder, and the reference's model and gradient norms after STEPS."""

    @functools.cache
    def build(name):
        family, settings = MODELS[name]
        folder = write_model(tmp_path_factory.mktemp(name) / "model", family, vocab_size=61, **settings)
        return folder, *replay(folder, [as_rows(groups) for groups in STEPS.values()], temperature=TEMPERATURE, **OPTIM)

    return build


def assert_same_model(folder, expected):
    torch.testing.assert_close(load_model(folder).state_dict(), expected.state_dict(), rtol=0, atol=OPTIM["lr"] / 100)


def assert_same_weights(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def has_experts(name):
    family = MODELS[name][0]
    return "num_experts_per_tok" in TINY.get(VISION.get(family, [family])[0], ())


def describe(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("name", "world_size", "layout"),
    [
        *((name, 1, {}) for name in MODELS),
        ("llama", 1, {"share_prefix": False, "max_tokens_per_microbatch": 1000}),
        ("llama", 1, {"max_tokens_per_microbatch": 1}),
        ("llama", 1, {"recompute": True} | HOST),
        ("llama", 2, {}),
        ("llama", 2, {"tp": 2}),
        ("llama", 2, {"pp": 2}),
        ("llama", 3, {"pp": 3}),
        ("qwen2", 2, {"tp": 2, "recompute": True}),
        ("qwen2", 2, {"pp": 2} | HOST),
        ("qwen3", 2, {"cp": 2}),
        ("qwen3_moe", 2, {"ep": 2}),
        ("qwen3_moe", 2, {"tp": 2}),
        ("mixtral", 2, {"cp": 2, "ep": 2, "recompute": True}),
        ("mistral", 4, {"tp": 4}),
        ("llama", 4, {"tp": 2, "pp": 2}),
        ("qwen3", 4, {"tp": 2, "cp": 2}),
        ("qwen3_moe", 4, {"pp": 2, "ep": 2}),
        ("qwen3_moe_mixed", 4, {"pp": 2, "ep": 2}),
        ("mixtral", 4, {"tp": 2, "ep": 2}),
        ("qwen3_moe", 4, {"ep": 2} | HOST),
        ("llama_biases", 2, {"tp": 2}),
        ("qwen3_5_moe", 4, {"tp": 2, "cp": 2, "ep": 2}),
        ("deepseek_v3", 4, {"tp": 2, "pp": 2, "recompute": True}),
        ("gpt_oss", 4, {"tp": 2, "ep": 2}),
        ("olmo3", 2, {"tp": 2}),
        *(
            pytest.param(name, 4, layout, marks=pytest.mark.slow)
            for name in MODELS
            for layout in [{"tp": 2, "cp": 2}, {"pp": 2, "ep": 1 + has_experts(name), "recompute": True}]
        ),
    ],
    ids=describe,
)
def test_steps_equal_transformers_with_adamw(ranks, case, tmp_path, name, world_size, layout):
    folder, expected, norms = case(name)
    results = ranks.run(world_size, run_steps, make_spec(folder, **layout), STEPS, None, None, tmp_path / "hf")
    metrics, weights = results[0]
    assert min(norms) > OPTIM["clip_grad"]
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=2e-5)
    assert_same_model(tmp_path / "hf", expected)
    for _, other in results[1:]:
        assert_same_weights(other, weights)


@pytest.mark.parametrize(
    ("name", "world_size", "layout"),
    [
        ("llama", 1, {}),
        ("llama", 2, {"dtype": "bfloat16"}),
        ("llama", 2, {"pp": 2, "dtype": "bfloat16"} | HOST),
        ("qwen3_moe", 4, {"tp": 2, "ep": 2}),
        ("qwen3_next", 2, {"dtype": "bfloat16"}),
        ("qwen3_next", 2, {"dtype": "bfloat16", "ep": 2} | HOST),
    ],
    ids=describe,
)
def test_resume_in_the_same_layout_is_bit_identical(ranks, case, tmp_path, name, world_size, layout):
    spec = make_spec(case(name)[0], **layout)
    [(metrics, weights), *_] = ranks.run(world_size, run_steps, spec, STEPS, None, {1: tmp_path})
    rest = {version: STEPS[version] for version in (1, 2)}
    [(resumed_metrics, resumed_weights), *_] = ranks.run(world_size, run_steps, spec, rest, tmp_path)
    assert resumed_metrics == metrics[1:]
    assert_same_weights(resumed_weights, weights)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("llama", (2, {"tp": 2}), (4, {"pp": 2})),
        ("llama", (4, {"pp": 2}), (1, {})),
        ("qwen2", (3, HOST), (4, {"tp": 2})),
        ("qwen3_moe", (2, {"ep": 2}), (2, {"tp": 2} | HOST)),
        ("qwen3_moe_mixed", (4, {"pp": 2, "ep": 2}), (2, {"tp": 2, "recompute": True})),
        ("mixtral", (1, {}), (4, {"ep": 4})),
        ("qwen3_5_moe", (4, {"tp": 2, "ep": 2}), (3, {"pp": 3})),
        ("glm4_moe_lite", (4, {"pp": 2, "ep": 2}), (2, {"tp": 2})),
        ("gpt_oss", (2, {"tp": 2}), (2, {"ep": 2} | HOST)),
        *(
            pytest.param(name, (4, {"tp": 2, "ep": 1 + has_experts(name)}), (2, {"pp": 2}), marks=pytest.mark.slow)
            for name in FAMILIES
        ),
    ],
)
def test_a_checkpoint_resumes_under_another_layout(ranks, case, tmp_path, name, before, after):
    folder, expected, _ = case(name)
    first, last = {version: STEPS[version] for version in (0, 1)}, {2: STEPS[2]}
    spec = make_spec(folder, **before[1])
    ranks.run(before[0], run_steps, spec, first, None, {2: tmp_path}, tmp_path / "saved")
    ranks.run(after[0], run_steps, make_spec(folder, **after[1]), last, tmp_path, None, tmp_path / "resumed")
    assert_same_model(tmp_path / "resumed", expected)

    export_checkpoint(tmp_path, spec.model, "float32", tmp_path / "exported")
    assert_same_weights(*(load_model(tmp_path / kind).state_dict() for kind in ("exported", "saved")))


@pytest.mark.parametrize(
    ("name", "layout"), [("qwen3", {}), ("qwen3", {"tp": 2} | HOST), ("qwen3_5", {}), ("gemma3_text", {})], ids=describe
)
def test_bfloat16_gradients_follow_float32(ranks, case, name, layout):
    folder, _, norms = case(name)
    [(metrics, weights), _] = ranks.run(2, run_steps, make_spec(folder, dtype="bfloat16", **layout), STEPS)
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=0.03)
    assert {weight.dtype for key, weight in weights.items() if "A_log" not in key} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "world_size", "layout"),
    [
        ("llama", 4, {"pp": 2}),
        ("qwen3", 4, {"tp": 2, "cp": 2}),
        ("qwen3_moe", 4, {"ep": 2, "recompute": True}),
        ("mixtral", 2, {}),
        ("qwen3_next", 4, {"cp": 2, "ep": 2, "recompute": True}),
        ("gpt_oss", 4, {"cp": 2, "ep": 2}),
        ("glm4_moe_lite", 2, {}),
    ],
    ids=describe,
)
def test_the_gpus_ways_give_the_same_steps_and_reduce_during_the_backward_pass(
    ranks, case, tmp_path, name, world_size, layout
):
    folder, expected, norms = case(name)
    arguments = make_spec(folder, **layout), STEPS, None, None, tmp_path / "hf"
    [(metrics, _, early), *_] = ranks.run(world_size, run_steps_as_on_a_gpu, *arguments)
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=2e-5)
    assert_same_model(tmp_path / "hf", expected)
    buckets = len(early) // len(STEPS)  # Megatron's first step only counts how often each gradient comes.
    assert buckets > 2 and early == [False] * buckets + [True] * 2 * buckets


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_in_bfloat16_no_micro_batchs_weight_gradient_is_rounded(ranks, case, name):
    """With one micro-batch, a rounded gradient would be a number that bfloat16 has."""
    spec = make_spec(case(name)[0], dtype="bfloat16", max_tokens_per_microbatch=1000, optim={"clip_grad": 0})
    [found] = ranks.run(1, gradients, spec, STEPS[0])
    assert (found == found.bfloat16())[found != 0].float().mean() < 0.1
