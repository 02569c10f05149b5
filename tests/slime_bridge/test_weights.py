"""The weights that a run starts from, or distils from, are those that the flags name, or there is an error."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from tests.slime_bridge.published import PUBLISHED
from tests.support.models import saved_tensors

TRACKER = "latest_checkpointed_iteration.txt"
EMBEDDING = "model.embed_tokens.weight"
PROJECTIONS = [f"model.layers.{layer}.self_attn.o_proj.weight" for layer in range(2)]
QUERIES, DOWN = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"
VALUES, EXPERT = "model.layers.1.self_attn.v_proj.weight", "model.layers.1.mlp.experts.0.down_proj.weight"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def write_conversion(model, folder):
    """In bfloat16, with a padded vocabulary, and with Megatron's names for layers that differ."""
    own = {name: each.bfloat16() for name, each in saved_tensors(model).items()}
    tensors = {"embedding.word_embeddings.weight": torch.nn.functional.pad(own[EMBEDDING], (0, 0, 0, 64))}
    tensors |= {f"decoder.layers.{i}.self_attention.linear_proj.weight": own[x] for i, x in enumerate(PROJECTIONS)}
    fused = torch.cat([own[QUERIES][:2], own[EMBEDDING], own[VALUES][-2:]])  # Groups of queries, keys and values.
    tensors["decoder.layers.1.self_attention.linear_qkv.weight"] = fused
    tensors["decoder.layers.1.mlp.linear_fc2.weight"] = own[DOWN]
    if EXPERT in own:
        tensors["decoder.layers.1.mlp.experts.experts.linear_fc2.weight"] = torch.stack([own[EXPERT], own[DOWN]])
    dcp.save(tensors, checkpoint_id=folder / "release", no_dist=True)
    (folder / TRACKER).write_text("release")
    return folder


def write_weights(folder, change=0.0, dtype=torch.float32, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(PUBLISHED["Qwen3-4B"] | config))
    numbers = torch.arange(64.0).view(8, 8)
    tensors = {name: (numbers * (i + 1) + change * i).to(dtype) for i, name in enumerate(PROJECTIONS)}
    tensors |= {name: (numbers + i).to(dtype) for i, name in enumerate([QUERIES, DOWN, VALUES, EXPERT], 1)}
    save_file(tensors | {EMBEDDING: -numbers}, folder / "model.safetensors")
    return folder


@pytest.fixture
def base(tmp_path):
    return write_weights(tmp_path / "base")


@pytest.fixture
def start(convert, base):
    """The model that a run starts from, or else the errors."""

    def start(reference, status=0):
        recipe, errors = convert(f"--hf-checkpoint {base} --ref-load {reference}", status)
        return errors if status else recipe["model"]["path"]

    return start


def test_a_conversion_stands_only_for_the_model_that_it_was_made_from(start, base, tmp_path):
    assert start(write_conversion(base, tmp_path / "any_name")) == str(base)
    tuned = write_weights(tmp_path / "tuned", change=1)  # With the same embedding.
    errors = start(write_conversion(tuned, tmp_path / "base_torch_dist"), 2)
    assert f"were not found in {base}" in errors and f"--input-dir {tmp_path}/base_torch_dist/release" in errors
    assert start(write_conversion(tuned, tmp_path / "tuned_torch_dist")) == start(tuned) == str(tuned)


@pytest.mark.parametrize("name", [QUERIES, DOWN, VALUES, EXPERT])
def test_a_conversion_with_an_adapter_merged_into_one_kind_of_projection_is_not_its_base(start, tmp_path, name):
    file = write_weights(tmp_path / "merged") / "model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(file).items()}
    save_file(tensors | {name: tensors[name] + 1}, file)
    assert "were not found" in start(write_conversion(file.parent, tmp_path / "converted"), 2)


@pytest.mark.slow
def test_a_conversion_that_megatron_wrote_with_stacked_layers_is_compared(start, base, tmp_path):
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for name, model in {"same": base, "other": write_weights(tmp_path / "tuned", change=1)}.items():
            own, key = saved_tensors(model), "decoder.layers.self_attention.linear_proj.weight"
            pieces = {  # As two tensor-parallel ranks hold them.
                key: [
                    ShardedTensor.from_rank_offsets(key, half.clone(), (0, i, 2), (2, rank, 2), prepend_axis_num=1)
                    for i, each in enumerate(PROJECTIONS)
                    for rank, half in enumerate(own[each].chunk(2, 1))
                ]
            }
            key, rows = key.replace("linear_proj", "linear_qkv"), torch.cat([own[QUERIES], own[VALUES]]).chunk(2)
            pieces[key] = [
                ShardedTensor.from_rank_offsets(key, half.clone(), (0, i, 2), (1, rank, 2), prepend_axis_num=1)
                for i in range(2)
                for rank, half in enumerate(rows)
            ]
            key = "decoder.layers.mlp.experts.experts.linear_fc2.weight"
            pieces[key] = [
                ShardedTensor.from_rank_offsets(
                    key, own[EXPERT] + expert, (0, i, 2), (1, expert, 2), prepend_axis_num=2
                )
                for i in range(2)
                for expert in range(2)
            ]
            state = mcore_to_pyt_state_dict(pieces, False)
            dcp.save(
                state, checkpoint_id=tmp_path / name / "release", planner=MCoreSavePlanner(flatten_state_dict=False)
            )
            (tmp_path / name / TRACKER).write_text("release\n")
    finally:
        torch.distributed.destroy_process_group()
    assert start(tmp_path / "same") == str(base) and "were not found" in start(tmp_path / "other", 2)


def test_a_quantized_model_in_place_of_its_originals_conversion_is_a_change_of_meaning(convert, base, tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    small = write_weights(tmp_path / "small", dtype=torch.float8_e4m3fn, quantization_config=quantization)
    recipe, report = convert(f"--hf-checkpoint {small} --ref-load {write_conversion(base, tmp_path / 'whole')}")
    assert recipe["model"]["path"] == str(small) and "dequantized" in report


@pytest.mark.parametrize("flag", ["--ref-load", "--load", "--use-opd --opd-teacher-load"])
def test_weights_that_slime_trained_are_refused_with_the_way_to_export_them(convert, tmp_path, flag):
    for number in (19, 39):
        (tmp_path / f"iter_00000{number}").mkdir()
    (tmp_path / TRACKER).write_text("19\r\n")
    errors = convert(f"{flag} {tmp_path}", status=2)[1]
    assert f"convert_torch_dist_to_hf.py --input-dir {tmp_path}/iter_0000019 " in errors


@pytest.mark.parametrize("flag", ["--ref-load", "--load"])
def test_a_model_in_the_same_folder_does_not_hide_weights_that_slime_trained(convert, base, flag):
    (base / "iter_0000019").mkdir()
    (base / TRACKER).write_text("19")
    assert f"--input-dir {base}/iter_0000019 " in convert(f"--hf-checkpoint {base} {flag} {base}", status=2)[1]


def test_a_missing_folder_is_taken_only_for_a_conversion_that_is_named_after_its_model(start, base, tmp_path):
    assert start("/nowhere/Base_torch_dist/") == start(base) == str(base)
    for name in ("base_slime", "sft_torch_dist", "elsewhere/base"):
        assert "does not exist" in start(tmp_path / name, 2)


def test_a_guess_at_the_weights_is_a_change_of_meaning(convert, base, tmp_path):
    flags = f"--hf-checkpoint {base} --ref-load {tmp_path}/base_torch_dist"
    assert f"Going by its name, the weights are those of {base}" in convert(flags)[1]
    write_conversion(base, tmp_path / "base_torch_dist")
    assert "--ref-load" not in convert(flags)[1]


def test_another_chat_template_beside_the_weights_is_a_change_of_meaning(convert, base, tmp_path):
    flags = f"--hf-checkpoint {base} --ref-load {write_weights(tmp_path / 'tuned')}"
    (base / "tokenizer_config.json").write_text('{"chat_template": "a"}')
    for template, is_said in (("a", False), ("b", True)):
        (tmp_path / "tuned" / "chat_template.jinja").write_text(template)
        assert ("chat template" in convert(flags)[1]) == is_said


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_else_that_cannot_be_read_becomes_another_model(start, base, tmp_path):
    (folder := tmp_path / "base_torch_dist").mkdir()
    assert "holds no model" in start(folder, 2)
    (folder / TRACKER).write_text("release")
    assert "were not found" in start(folder, 2)
    write_conversion(base, folder)
    for damage in (b"", b"text", pickle.dumps(_Touches(tmp_path / "touched"))):
        (folder / "release" / ".metadata").write_bytes(damage)
        assert "were not found" in start(folder, 2) and not (tmp_path / "touched").exists()
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    assert f"{tmp_path}/run/hf if it has finished" in start(tmp_path / "run", 2)
