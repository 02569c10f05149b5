"""What the `lora` keys and a PEFT folder mean, and what is refused."""

import json

import pytest
from peft import LoraConfig as PeftConfig
from peft import get_peft_model

from miles.config.schema import Config
from miles.config.training import LoraConfig
from miles.errors import ConfigError
from miles.models import read_model_spec
from miles.models.hf_config import parse_config
from miles.plan.defaults import resolved
from miles.plan.lora import why_merged, with_adapter
from miles.trainer import Layout, layout_problems
from tests.support.adapters import write_adapter
from tests.support.models import write_model
from tests.support.reference import load_model


def configured(**lora):
    return resolved(Config(lora=LoraConfig(**lora)).updated({"run.device": "cpu"}))


def adapted(model, **lora):
    return with_adapter(model, configured(**lora))


def shape(family, **config):
    return parse_config(None, "m", {"model_type": family, "num_hidden_layers": 4} | config, {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base") / "model")


@pytest.mark.parametrize(
    "targets", ["all-linear", ["q_proj", "mlp.down_proj"], r".*layers\.1\.self_attn\.[kv]_proj", ["0.mlp.up_proj"]]
)
def test_targets_name_the_modules_that_they_name_in_peft(folder, targets):
    theirs = get_peft_model(load_model(folder), PeftConfig(r=3, target_modules=targets))
    model = adapted(read_model_spec(folder), rank=3, targets=targets)
    names = {f"model.layers.{index}.{name}" for index, own in enumerate(model.adapter.modules) for name in own}
    assert names == set(theirs.targeted_module_names)
    assert model.num_adapter_parameters == theirs.get_nb_trainable_parameters()[0]


def test_names_may_be_typed_as_text_and_experts_answer_to_their_projections():
    expected = {"self_attn.q_proj", "mlp.experts.gate_up_proj"}
    assert set(adapted(shape("qwen3_moe"), rank=1, targets="q_proj, gate_proj,up_proj").adapter.modules) == {
        frozenset(expected)
    }
    assert adapted(shape("mixtral"), rank=1, targets=["w2"]).adapter.modules[0] == {"mlp.experts.down_proj"}


def test_the_default_rate_is_ten_times_the_full_models():
    assert (configured().optim.lr, configured(rank=16).optim.lr, configured(rank=16).lora.alpha) == (1e-6, 1e-5, 32)


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ({"alpha": 8.0}, "lora.alpha is set, and LoRA is off"),
        ({"rank": 2, "targets": ["q_proj", "lm_head"]}, "has lm_head, which names no linear layer.*o_proj"),
        ({"rank": 2, "targets": ["gate"]}, "has gate, which names no"),
        ({"rank": 2, "targets": ["up_proj"]}, "gate and up projections are one matrix"),
        ({"rank": 2, "targets": "(q"}, "neither a list of names nor a regular expression"),
        ({"rank": 2, "targets": []}, "neither a list"),
        ({"path": "/nowhere"}, "has no adapter_config.json"),
    ],
)
def test_keys_that_mean_nothing_are_refused(lora, cause):
    with pytest.raises(ConfigError, match=cause):
        adapted(shape("qwen3_moe"), **lora)


@pytest.mark.parametrize(
    ("changes", "keys", "cause"),
    [
        ({"use_dora": True, "rank_pattern": {"q_proj": 2}}, {}, "use_dora=True, rank_pattern="),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights=pissa"),
        ({"peft_type": "IA3"}, {}, "peft_type=IA3"),
        ({"r": 5}, {}, r"does not fit.*layers\.0\.mlp\.down_proj"),
        ({}, {"rank": 8}, "lora.rank differs"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(folder, tmp_path, changes, keys, cause):
    settings = write_adapter(folder, tmp_path) / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))
    with pytest.raises(ConfigError, match=cause):
        adapted(read_model_spec(folder), path=str(tmp_path), **keys)


def test_an_adapter_outside_the_blocks_is_refused(folder, tmp_path):
    get_peft_model(load_model(folder), PeftConfig(target_modules=["q_proj", "lm_head"])).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"does not fit.*lm_head"):
        adapted(read_model_spec(folder), path=str(tmp_path))


def test_each_stage_of_a_pipeline_needs_something_to_train():
    [problem] = layout_problems(adapted(shape("qwen3_5_text"), rank=1, targets=["q_proj"]), Layout(pp=2), 2)
    assert "trainer.pp=2 leaves a stage with no module" in problem


@pytest.mark.parametrize(
    ("family", "targets", "releases", "reason"),
    [
        ("qwen3_5_text", None, False, None),
        ("qwen3_moe", ["q_proj"], False, None),
        ("qwen3_moe", None, False, "experts"),
        ("deepseek_v3", ["o_proj"], False, "latent"),
        ("llama", None, True, "offloaded"),
    ],
)
def test_the_engines_get_the_adapter_alone_where_they_can_serve_it(family, targets, releases, reason):
    found = why_merged(adapted(shape(family), rank=1, targets=targets), Config(), releases)
    assert reason in found if reason else found is None
