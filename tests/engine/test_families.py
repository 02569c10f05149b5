"""What an engine is given of each family, what it refuses, and how it serves long prompts and groups."""

import json
import math

import pytest
from transformers import AutoConfig

from miles.cluster.handle import gather
from miles.engine.adapt import backend_window
from miles.engine.folder import link_model
from miles.models import read_model_spec, serving_problems
from miles.models.families import FAMILIES
from miles.models.folder import read_config, unquantized_config
from tests.support.families import SHAPE, TINY
from tests.support.models import write_model
from tests.support.stack import gap, noting_cached_tokens, running_stack

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}


def configured(folder, family, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | SHAPE | TINY.get(family, {}) | settings))
    return read_config(folder, "model")


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"kimi_k2"}))
def test_the_configs_of_an_export_and_of_an_engine_mean_the_same_model(tmp_path, family, saved_again):
    folder = write_model(tmp_path / "model", family)
    if saved_again:
        AutoConfig.from_pretrained(folder, trust_remote_code=False).save_pretrained(folder)
    model = read_model_spec(folder)
    served = json.loads(
        (link_model(model, "float32", tmp_path / "engine", with_weights=False) / "config.json").read_text()
    )
    assert not list((tmp_path / "engine").glob("*.safetensors")) and not serving_problems(model)
    assert not {"vision_config", "auto_map"} & set(served)
    for config in unquantized_config(model, "float32"), served | {"architectures": None}:
        (tmp_path / "config.json").write_text(json.dumps(config))
        again = read_config(tmp_path, "model")
        assert (again.layers, again.tied_embeddings) == (model.layers, model.tied_embeddings)


@pytest.mark.parametrize(
    ("given", "factor"),
    [({}, None), ({"attn_factor": 0.9}, None), ({"attention_factor": 1.0}, 1 / (1 + 0.1 * math.log(4)))],
)
def test_sglang_is_given_the_gain_of_yarn_that_transformers_reads(tmp_path, given, factor):
    config = unquantized_config(configured(tmp_path, "qwen3", rope_scaling=YARN | given), "float32")
    assert config["rope_scaling"].get("attn_factor") == pytest.approx(factor)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention", "full_attention"]}, "regular interval"),
        ("qwen3_next", {"full_attention_interval": 4}, "regular interval"),
        ("gemma3_text", {"tie_word_embeddings": False}, "always ties"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": YARN}}, "does not scale"),
        ("olmo3", {"rope_parameters": {"sliding_attention": PLAIN}}, "one rope_theta"),
        ("olmo3", {"head_dim": 8}, "ignores head_dim"),
        ("deepseek_v3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "truncated YaRN"),
        ("mistral", {"sliding_window": 1}, "sliding_window of 1"),
    ],
)
def test_what_sglang_would_serve_wrongly_is_refused(tmp_path, family, settings, cause):
    [problem] = serving_problems(configured(tmp_path, family, **settings))
    assert cause in problem


@pytest.mark.parametrize(("backend", "window"), [("fa3", 5), ("flashinfer", 5), ("triton", 6)])
def test_only_tritons_window_counts_the_token_itself(tmp_path, backend, window):
    assert backend_window(configured(tmp_path, "gpt_oss"), [backend, backend]) == window
    assert backend_window(configured(tmp_path, "llama"), [backend, backend]) is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "glm4_moe_lite", "gpt_oss", "olmo3"])
def test_a_group_shares_a_long_prompt_and_gets_the_log_probabilities_of_transformers(tmp_path, monkeypatch, family):
    cached, prompt = noting_cached_tokens(monkeypatch), [4 + (n * n) % 59 for n in range(200)]

    async def group():
        return await gather(stack.generate(20, seed, prompt) for seed in range(4))

    with running_stack(tmp_path, write_model(tmp_path / "model", family)) as stack:
        requests, model = stack.run(group()), stack.run(stack.trainer_model())
    assert set(cached) == {len(prompt) - 1}
    assert max(gap(model, request) for request in requests) < 1e-5


@pytest.mark.slow
def test_a_sleeping_engine_frees_its_recurrent_states_and_they_are_counted(tmp_path):
    model = write_model(tmp_path / "model", "qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=256)
    with running_stack(tmp_path, model) as stack:
        states, awake = stack.engine.setup.state_bytes, stack.run(stack.engine._resident_bytes())

        async def asleep():
            async with stack.job.devices.training():
                return await stack.engine._resident_bytes()

        assert awake - stack.run(asleep()) == pytest.approx(stack.engine._cache_bytes, rel=0.2)
        assert 64 << 20 < states < stack.engine._cache_bytes
