"""The weights that a run starts from, or distils from, are those that the flags name, or there is an error."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.slime_bridge.published import PUBLISHED
from tests.support.models import saved_tensors

TRACKER = "latest_checkpointed_iteration.txt"
EMBEDDING, NORM, TOWER = "model.embed_tokens.weight", "model.norm.weight", "model.visual.blocks.0.attn.qkv.weight"
HEAD = "lm_head.weight"
QKV = [f"self_attn.{each}_proj.weight" for each in "qkv"]
OUTPUT, EXPERTS, BIAS = "self_attn.o_proj.weight", "mlp.experts.gate_up_proj", "mlp.gate.e_score_correction_bias"
SHAPES = {EMBEDDING: (8, 8), NORM: (8,), TOWER: (8, 8), "mtp.fc.weight": (8, 8)} | {
    f"model.layers.{layer}.{name}": shape
    for layer in range(2)
    for name, shape in (dict.fromkeys([*QKV, OUTPUT], (8, 8)) | {EXPERTS: (2, 8, 8), BIAS: (2,)}).items()
}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def megatrons_layer(own, layer):
    """Groups of queries, keys and values in one tensor, and transposed experts. Others keep their names."""
    prefix = f"model.layers.{layer}."
    own = {name.removeprefix(prefix): each for name, each in own.items() if name.startswith(prefix)}
    fused = torch.cat([own.pop(each).unflatten(0, (2, -1)) for each in QKV], 1).flatten(0, 1)
    found = {"self_attention.linear_qkv.weight": fused, "self_attention.linear_proj.weight": own.pop(OUTPUT)}
    if EXPERTS in own:
        found["mlp.experts.experts.linear_fc1.weight"] = own.pop(EXPERTS).mT.contiguous()
        found["mlp.router.expert_bias"] = own.pop(BIAS)
    return found | own


def write_conversion(model, folder):
    """In bfloat16, with a padded vocabulary, a head even if it is tied, no MTP, and a number in each layer's names."""
    own = {name: each.bfloat16() for name, each in saved_tensors(model).items()}
    padded = torch.nn.functional.pad(own[EMBEDDING], (0, 0, 0, 64), value=1)
    text = {"embedding.word_embeddings.weight": padded, "output_layer.weight": own.get(HEAD, padded.clone())}
    text |= {f"decoder.layers.{i}.{name}": each for i in range(2) for name, each in megatrons_layer(own, i).items()}
    text |= {"decoder.final_layernorm.weight": own[NORM], "decoder.final_layernorm._extra_state": None}
    tensors = {"language_model": text, "vision_model.decoder.layers.0.linear_qkv.weight": own.get(TOWER)}
    dcp.save(tensors if TOWER in own else text, checkpoint_id=folder / "release", no_dist=True)
    (folder / TRACKER).write_text("release")
    return folder


def write_weights(folder, changed=None, dtype=torch.float32, **config):
    """`changed` names a tensor whose last value differs from the base's. `dtype` is that of the layers."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(PUBLISHED["Qwen3-4B"] | config))
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    if changed:
        tensors[changed].view(-1)[-1] *= 1.01
    tensors |= {name: each.to(dtype) for name, each in tensors.items() if ".layers." in name}
    save_file(tensors, folder / "model.safetensors")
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
    tuned = write_weights(tmp_path / "tuned", NORM)
    errors = start(write_conversion(tuned, tmp_path / "base_torch_dist"), 2)
    assert f"were not found in {base}" in errors and f"--input-dir {tmp_path}/base_torch_dist/release" in errors
    assert start(write_conversion(tuned, tmp_path / "tuned_torch_dist")) == start(tuned) == str(tuned)


@pytest.mark.parametrize("name", [EMBEDDING, TOWER, *(f"model.layers.0.{each}" for each in (QKV[1], EXPERTS, BIAS))])
def test_a_conversion_that_differs_in_one_value_of_any_tensor_is_not_its_base(start, tmp_path, name):
    assert "were not found" in start(write_conversion(write_weights(tmp_path / "tuned", name), tmp_path / "new"), 2)


def test_a_file_that_the_models_index_does_not_list_is_not_compared(start, base, tmp_path):
    converted = write_conversion(base, tmp_path / "converted")
    save_file({"layers.0.attention.wq.weight": torch.ones(8, 8)}, base / "consolidated.safetensors")
    index = {"weight_map": dict.fromkeys(SHAPES, "model.safetensors")}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    assert start(converted) == str(base)


@pytest.mark.slow
def test_a_conversion_that_megatron_wrote_with_stacked_layers_is_compared(start, base, tmp_path):
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict

    def halves(key, tensor, *stacked):
        """As two tensor-parallel ranks hold it."""
        axes = len(stacked)
        return [
            ShardedTensor.from_rank_offsets(key, half.clone(), *stacked, (axes, rank, 2), prepend_axis_num=axes)
            for rank, half in enumerate(tensor.chunk(2))
        ]

    tuned = write_weights(tmp_path / "tuned", f"model.layers.0.{EXPERTS}")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for name, model in {"same": base, "other": tuned}.items():
            own, key = saved_tensors(model), "embedding.word_embeddings.weight"
            pieces = {key: halves(key, torch.nn.functional.pad(own[EMBEDDING], (0, 0, 0, 4), value=1))}
            for layer in range(2):
                for inner, tensor in megatrons_layer(own, layer).items():
                    key = f"decoder.layers.{inner}"
                    pieces.setdefault(key, []).extend(halves(key, tensor, (0, layer, 2)))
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
