"""Folders as their makers publish them are read whole, and an export has the same layout."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from miles.errors import ConfigError
from miles.models import read_model_spec
from miles.trainer.export import export_checkpoint
from tests.support.batches import make_groups, make_spec, run_steps
from tests.support.models import save_tensors, saved_tensors, write_model
from tests.support.quantized import quantize

HOLD = """
import sys, torch
from pathlib import Path
from miles.devices.runtime import Cpu
from miles.models.quantization import Quantization
from miles.models.stored import stored_tensors
from miles.models.weights import Weight
from miles.trainer.rank.published import FolderReader

quantization = Quantization((128, 128))
reader = FolderReader(stored_tensors([Path(sys.argv[1])], quantization), quantization)
out, device = torch.ones(16384, 4096, dtype=torch.bfloat16), Cpu()
device.restart_peak()
reader.read(Weight("w", "", "", (16384, 4096)), (slice(None), slice(None)), out)
print(device.peak_bytes(), float(out[-1, -1]))
"""


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def exported(ranks, folder, target, world_size=1, **layout):
    """As it was read, with no step."""
    ranks.run(world_size, run_steps, make_spec(folder, **layout), {}, None, None, target)
    return saved_tensors(target)


@pytest.mark.parametrize(
    ("family", "kind", "layout"),
    [
        ("deepseek_v3", "fp8", {"tp": 2}),
        ("qwen3_5", "fp8", {"tp": 2}),
        ("glm4_moe", "fp8 by row", {"ep": 2}),
        ("llama", "fp8 by tensor", {"tp": 2}),
        ("gpt_oss", "mxfp4", {"tp": 2}),
    ],
)
def test_quantized_weights_are_read_as_their_values(ranks, tmp_path, family, kind, layout):
    plain = quantize(folder := write_model(tmp_path / "model", family), kind)
    assert_same(exported(ranks, folder, tmp_path / "hf", 2, **layout), saved_tensors(plain))
    assert "quantization_config" not in json.loads((tmp_path / "hf" / "config.json").read_text())


def test_the_mxfp4_fixture_means_to_transformers_what_it_means_here(tmp_path):
    plain = saved_tensors(quantize(write_model(tmp_path / "model", "gpt_oss"), "mxfp4"))
    stored, name = saved_tensors(tmp_path / "model"), "model.layers.0.mlp.experts.down_proj"
    theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32)
    assert_same(theirs, plain[name])


def test_dequantizing_takes_far_less_memory_than_the_matrix_in_float32(tmp_path):
    codes = torch.full((16384, 4096), 2.0, dtype=torch.bfloat16).to(torch.float8_e4m3fn)
    save_tensors(tmp_path, {"w": codes, "w_scale_inv": torch.full((128, 32), 3.0)})
    command = [sys.executable, "-c", HOLD, tmp_path / "model.safetensors"]
    peak, value = map(float, subprocess.run(command, check=True, capture_output=True).stdout.split())
    assert value == 6 and peak - codes.nbytes < 2 * codes.nbytes  # The file's own pages count too.


@pytest.mark.parametrize(
    ("lost", "declared"), [("model.layers.0.mlp.up_proj.weight_scale_inv", [24, 16]), (None, [16, 16]), (None, None)]
)
def test_fp8_without_the_scales_that_its_config_promises_is_refused(tmp_path, lost, declared):
    quantize(folder := write_model(tmp_path / "model"), "fp8")
    save_tensors(folder, {name: each for name, each in saved_tensors(folder).items() if name != lost})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = declared and {"quant_method": "fp8", "weight_block_size": declared}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=r"quantized in a way that config\.json does not describe"):
        read_model_spec(folder)


@pytest.mark.parametrize(("family", "original_format"), [("qwen3_5_moe", True), ("gemma3", False)])
def test_a_model_that_transformers_saved_again_is_exported_as_published(ranks, tmp_path, family, original_format):
    loaded = AutoModelForImageTextToText.from_pretrained(folder := write_model(tmp_path / "model", family))
    (model := AutoModelForImageTextToText.from_config(loaded.config)).load_state_dict(loaded.state_dict())
    model.save_pretrained(tmp_path / "again", save_original_format=original_format, max_shard_size="100KB")
    expected = {name: each for name, each in saved_tensors(folder).items() if not name.startswith("mtp.")}
    assert set(saved_tensors(tmp_path / "again")) != set(expected)
    assert_same(exported(ranks, tmp_path / "again", tmp_path / "hf"), expected)


def test_the_text_model_that_transformers_takes_out_of_a_vision_model_is_read(ranks, tmp_path):
    """It keeps the vision model's names, under the text model's config."""
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "model", "qwen3_5_moe"))
    model.save_pretrained(tmp_path / "text")
    assert "model.norm.weight" in exported(ranks, tmp_path / "text", tmp_path / "hf")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "hf").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("family", "untrained", "in_float32"),
    [
        ("qwen3_5_moe", ("model.visual.", "mtp."), ("A_log",)),
        ("glm4_moe_lite", ("model.layers.3.",), ("e_score_correction_bias",)),
        ("gemma3", ("vision_tower.", "multi_modal_projector."), ()),
    ],
)
def test_an_export_keeps_what_was_not_trained_and_what_needs_float32(ranks, tmp_path, family, untrained, in_float32):
    spec = make_spec(folder := write_model(tmp_path / "model", family), dtype="bfloat16")
    (tmp_path / "step").mkdir()
    ranks.run(2, run_steps, spec, {0: make_groups(0)}, None, {1: tmp_path / "step"}, tmp_path / "hf")
    export_checkpoint(tmp_path / "step", spec.model, "bfloat16", tmp_path / "later")
    before, after = saved_tensors(folder), saved_tensors(tmp_path / "hf")
    assert_same(saved_tensors(tmp_path / "later"), after)
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    assert all(any(name.startswith(start) for name in after) for start in untrained)
    for name, tensor in after.items():
        assert (tensor.dtype == torch.float32) == (name.startswith(untrained) or name.endswith(in_float32)), name
        assert torch.equal(tensor, before[name]) == (name.startswith(untrained) or "correction_bias" in name), name
