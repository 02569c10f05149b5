import copy
import importlib.util
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from miles.errors import ConfigError
from miles.models import fetch_model, read_model_spec, serving_problems
from miles.models.families import FAMILIES
from miles.models.feed_forwards import Dense, Experts
from miles.models.folder import fetch_untrained, read_untrained
from miles.models.hf_config import parse_config
from miles.trainer.rank.rope import inverse_frequencies
from tests.support.models import saved_tensors, write_model


def parse(family="llama", **config):
    return parse_config(None, "m", {"model_type": family} | config, {})


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_are_those_that_are_published(tmp_path, family, tied):
    spec = read_model_spec(write_model(tmp_path, family, tie_word_embeddings=tied, max_shard_size="100KB"))
    saved = {name: each for name, each in saved_tensors(tmp_path).items() if not name.startswith(spec.names.untrained)}
    assert {name: each.shape for name, each in spec.tensors().items()} == {name: x.shape for name, x in saved.items()}
    assert spec.num_parameters == sum(tensor.numel() for tensor in saved.values())
    assert spec.largest_tensor == max(tensor.numel() for tensor in saved.values())
    assert pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.parametrize(
    ("config", "kinds"),
    [({"mlp_only_layers": [0, 2]}, [Dense, Experts, Dense]), ({"decoder_sparse_step": 3}, [Dense, Dense, Experts])],
)
def test_dense_layers_among_experts_are_read_as_transformers_does_and_not_served(tmp_path, config, kinds):
    spec = read_model_spec(write_model(tmp_path, "qwen3_moe", num_hidden_layers=3, **config))  # It checks each tensor.
    assert [type(layer.feed_forward) for layer in spec.layers] == kinds
    products = [each.size for each in spec.all_weights() if len(each.shape) == 2 and "embed" not in each.hf]
    unchosen = kinds.count(Experts) * (4 - 2) * 3 * 32 * 64
    assert spec.flops_per_token == 2 * (sum(products) - unchosen)
    [problem] = serving_problems(spec)
    assert "mlp_only_layers" in problem


@pytest.mark.parametrize("family", FAMILIES)
def test_sglang_has_each_family_in_the_module_that_it_names(family):
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    source = (models / f"{FAMILIES[family].sglang_module}.py").read_text()
    assert f"class {FAMILIES[family].sglang_class or FAMILIES[family].architecture}(" in source


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"kimi_k2"}))
def test_defaults_are_those_of_transformers(family):
    least = {"text_config": {}} if family == "idefics3" else {}
    full = json.loads(AutoConfig.for_model(family, **copy.deepcopy(least)).to_json_string(use_diff=False))
    assert parse(family, **least) == parse(family, **full)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"kimi_k2"}))
def test_a_config_that_transformers_saved_again_means_the_same(tmp_path, family):
    spec = read_model_spec(write_model(tmp_path, family))
    AutoConfig.from_pretrained(tmp_path, trust_remote_code=False).save_pretrained(tmp_path)
    assert read_model_spec(tmp_path) == spec


@pytest.mark.parametrize(
    ("scaling", "context_length"),
    [
        ({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 32768),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"type": "yarn", "factor": 4.0, "beta_fast": 16, "beta_slow": 2, "truncate": False}, 32768),
        ({"type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7}, 65536),
        ({"type": "yarn", "factor": 2.0, "attention_factor": 1.5}, 32768),
    ],
)
def test_rope_scaling_equals_that_of_transformers_in_both_spellings(scaling, context_length):
    scaling = {"original_max_position_embeddings": 8192} | scaling
    config = AutoConfig.for_model("qwen3", rope_scaling=dict(scaling), rope_theta=5e5)
    spec = parse("qwen3", rope_scaling=scaling, rope_theta=5e5)
    assert spec == parse("qwen3", **config.to_dict())
    rope = spec.layers[0].mixer.rope
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope.rope_type](config)
    torch.testing.assert_close(inverse_frequencies(rope), frequencies, rtol=1e-6, atol=0)
    assert rope.attention_factor == pytest.approx(attention_factor)
    assert spec.context_length == context_length


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("gpt2", {}, "model_type gpt2 is not supported.*llama.*qwen3_5.*Adding a family.*docs/contributing"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "not supported"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "method awq"),
        ("llama", {"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "FP8"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "without low_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"mlp_bias": True}, "mlp_bias"),
        ("mistral", {"sliding_window": -1}, "sliding_window=-1"),
        ("olmo3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gpt_oss", {"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "layer_types"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, "RoPE type dynamic"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 7}, "n_group"),
        ("glm4_moe_lite", {"first_k_dense_replace": 2}, "mlp_layer_types"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_num_key_heads"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"text_config": "x"}, "text_config='x'"),
        ("qwen3_5_moe", {"text_config": {"num_experts": 4}}, "num_experts_per_tok"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8", "weight_block_size": 128}}, "does not read"),
        ("deepseek_v3", {"routed_scaling_factor": None}, "routed_scaling_factor=None"),
        ("glm4_moe_lite", {"first_k_dense_replace": "1"}, "first_k_dense_replace='1'"),
        ("glm4_moe", {"partial_rotary_factor": 2}, "partial_rotary_factor=2"),
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit=None"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling='yarn'"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers=1"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step=0"),
        ("mixtral", {"num_local_experts": None}, "num_local_experts=None"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_what_is_not_implemented_is_refused(family, config, cause):
    with pytest.raises(ConfigError, match=f"model.path=m: .*{cause}"):
        parse(family, **config)


@pytest.mark.parametrize(
    ("family", "config", "windows"),
    [
        ("qwen2", {"sliding_window": 4096, "use_sliding_window": False}, {None}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 32}, {None}),
        ("qwen2", {"use_sliding_window": True}, {None, 4096}),
        ("qwen3_moe", {"use_sliding_window": True}, {4096}),
        ("mistral", {"max_position_embeddings": 4096}, {None}),
        ("mistral", {"max_position_embeddings": 4096, "rope_scaling": {"type": "yarn", "factor": 2.0}}, {4096}),
    ],
)
def test_a_window_counts_where_a_sequence_can_outgrow_it(family, config, windows):
    assert {layer.mixer.window for layer in parse(family, **config).layers} == windows


def test_a_vision_model_ends_at_the_tokens_of_both_of_its_configs():
    assert parse("gemma3", eos_token_id=[1, 106], text_config={"eos_token_id": 7}).eos_token_ids == (7, 1, 106)


def test_end_tokens_come_from_both_configs(tmp_path):
    write_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    assert read_model_spec(tmp_path).eos_token_ids == (2, 7)


def test_weights_that_do_not_match_the_config_are_named(tmp_path):
    path = write_model(tmp_path) / "model.safetensors"
    tensors = load_file(path) | {"model.norm.weight": torch.ones(3), "model.extra.bias": torch.ones(3)}
    del tensors["lm_head.weight"]
    save_file(tensors, path)
    with pytest.raises(ConfigError, match=r"(?s)missing.*lm_head.*wrong shape.*model.norm.*unknown.*model.extra"):
        read_model_spec(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(tmp_path, name):
    path = write_model(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=f"cannot read .*{name}"):
        read_model_spec(tmp_path)
    path.unlink()
    with pytest.raises(ConfigError, match=f"has no {name}"):
        read_model_spec(tmp_path)


def test_a_folder_is_used_as_it_is_and_a_wrong_path_is_not_sent_to_the_hub(tmp_path):
    assert fetch_model(str(write_model(tmp_path))) == (tmp_path, None)
    with pytest.raises(ConfigError, match="Name a folder"):
        fetch_model(str(tmp_path / "absent"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository on a stand-in for the hub, and the snapshot that files are copied to."""
    repository, snapshot = write_model(tmp_path / "repository", max_shard_size="100KB"), tmp_path / "c0ffee"
    (repository / "consolidated.safetensors").touch()
    snapshot.mkdir()

    def download(name, revision, allow_patterns, tqdm_class):
        for path in (path for pattern in allow_patterns for path in repository.glob(pattern)):
            (snapshot / path.name).write_bytes(path.read_bytes())
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return repository, snapshot


def test_only_the_needed_files_are_downloaded(hub):
    assert fetch_model("org/model") == (hub[1], "c0ffee")
    repository, snapshot = ({path.name for path in folder.iterdir()} for folder in hub)
    assert repository - snapshot == {"consolidated.safetensors"}


def test_an_export_downloads_only_the_files_with_untrained_tensors(hub):
    shutil.rmtree(hub[0])
    AutoModelForImageTextToText.from_pretrained(write_model(hub[0] / "whole", "gemma3")).save_pretrained(
        hub[0], max_shard_size="100KB"
    )
    model = fetch_untrained("org/model", None)
    assert set(read_untrained(model)) == {name for name in saved_tensors(hub[0]) if "language_model" not in name}
    assert len(list(hub[1].glob("*.safetensors"))) < len(list(hub[0].glob("*.safetensors")))


def test_an_unsupported_model_is_refused_with_only_its_config_downloaded(hub):
    (hub[0] / "config.json").write_text('{"model_type": "gemma"}')
    with pytest.raises(ConfigError, match=r"model\.path=org/model"):
        fetch_model("org/model")
    assert [path.name for path in hub[1].iterdir()] == ["config.json"]


def test_what_the_driver_imports_does_not_import_torch():
    code = "import sys, miles.models, miles.trainer.worker, miles.job.bracket; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_tied_model_may_store_a_copy_of_its_embedding_as_its_head_and_no_other(tmp_path, dtype):
    tensors = load_file(file := write_model(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].to(dtype, copy=True)
    save_file(tensors | {"lm_head.weight": head}, file)
    assert read_model_spec(tmp_path).tied_embeddings
    head[-1, -1] += 0.01
    save_file(tensors | {"lm_head.weight": head}, file)
    with pytest.raises(ConfigError, match="set tie_word_embeddings to false"):
        read_model_spec(tmp_path)
