"""Steps on prompts with images, against transformers with its own image processors and AdamW."""

import functools

import pytest
import torch

from miles.errors import ConfigError, MilesError
from miles.sample import Group
from miles.trainer.export import check_checkpoint, export_checkpoint
from miles.trainer.layout import Layout, layout_problems
from tests.support.batches import OPTIM, TEMPERATURE, as_rows, make_spec, run_steps, run_steps_as_on_a_gpu
from tests.support.models import saved_tensors
from tests.support.reference import load_model, replay
from tests.support.vision import SEEING, image_groups, tower_calls, write_seeing_model

ONE_BATCH = {"max_tokens_per_microbatch": 1000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda family: write_seeing_model(tmp_path_factory.mktemp(family) / "model", family))


@pytest.fixture(scope="module")
def case(model):
    @functools.cache
    def build(family, vision):
        folder = model(family)
        steps = {version: image_groups(folder, version) for version in range(2)}
        start, rows = load_model(folder, vision == "trained"), list(map(as_rows, steps.values()))
        return folder, steps, *replay(folder, rows, temperature=TEMPERATURE, model=start, **OPTIM)

    return build


def assert_same_model(folder, expected):
    torch.testing.assert_close(load_model(folder).state_dict(), expected.state_dict(), rtol=0, atol=OPTIM["lr"] / 100)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "vision", "world_size", "layout"),
    [
        ("qwen3_5", "frozen", 1, ONE_BATCH),
        ("qwen2_5_vl", "trained", 1, ONE_BATCH),
        ("idefics3", "trained", 1, ONE_BATCH | {"share_prefix": False}),
        ("qwen3_vl", "trained", 4, {"tp": 2, "pp": 2, "recompute": True}),
        ("qwen3_vl", "frozen", 2, ONE_BATCH | {"cp": 2}),
        *(slow(family, vision, 4, {"tp": 2, "pp": 2}) for family in SEEING for vision in ("frozen", "trained")),
        slow("qwen3_5_moe", "trained", 4, ONE_BATCH | {"tp": 2, "cp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_steps_equal_transformers_with_adamw(ranks, case, tmp_path, family, vision, world_size, layout):
    folder, steps, expected, norms = case(family, vision)
    spec = make_spec(folder, vision=vision, **layout)
    [(metrics, _), *_] = ranks.run(world_size, run_steps, spec, steps, None, None, tmp_path / "hf")
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=2e-5)
    assert_same_model(tmp_path / "hf", expected)
    before, after = saved_tensors(folder), saved_tensors(tmp_path / "hf")
    changed = [not before[each.tensor].equal(after[each.tensor]) for each in spec.model.tower.weights]
    assert all(changed) if vision == "trained" else not any(changed)


def test_replicas_with_no_image_take_part_in_reducing_the_towers_gradients(ranks, case, tmp_path):
    folder, steps, expected, _ = case("qwen3_vl", "trained")
    ranks.run(3, run_steps_as_on_a_gpu, make_spec(folder, vision="trained"), steps, None, None, tmp_path / "hf")
    assert_same_model(tmp_path / "hf", expected)


@pytest.mark.parametrize("vision", ["frozen", "trained"])
def test_a_checkpoint_holds_only_a_tower_that_is_trained_and_resumes_in_another_layout(ranks, case, tmp_path, vision):
    folder, steps, expected, _ = case("qwen3_vl", vision)
    spec = make_spec(folder, vision=vision)
    for name in "12":
        (tmp_path / name).mkdir()
    ranks.run(1, run_steps, spec, {0: steps[0]}, None, {1: tmp_path / "1"})
    ranks.run(2, run_steps, make_spec(folder, vision=vision, tp=2), {1: steps[1]}, tmp_path / "1", {2: tmp_path / "2"})
    export_checkpoint(tmp_path / "2", spec.model, "float32", tmp_path / "hf")
    assert_same_model(tmp_path / "hf", expected)
    other = make_spec(folder, vision="trained" if vision == "frozen" else "frozen")
    with pytest.raises(ConfigError, match=r"model\.vision"):
        check_checkpoint(tmp_path / "2", other.model)


def test_a_groups_image_goes_through_the_tower_and_the_layers_once(ranks, model):
    folder = model("qwen3_vl")
    [group] = image_groups(folder, 0)[:1]
    prompt, replies = len(group.samples[0].prompt_ids), sum(len(each.response_ids) - 1 for each in group.samples)
    assert ranks.run(1, tower_calls, make_spec(folder, **ONE_BATCH), [group]) == [(1, prompt + replies)]


@pytest.mark.parametrize(("images", "complaint"), [(slice(0), "but not the image"), (slice(None), "no place for")])
def test_a_sample_whose_ids_and_images_disagree_is_not_trained(model, images, complaint):
    folder = model("qwen3_vl")
    samples = image_groups(folder, 0)[0].samples
    samples[0].images = 2 * samples[0].images[images]
    with pytest.raises(MilesError, match=complaint):
        make_spec(folder).batcher([Group(0, samples)], 0)


def test_a_pipeline_keeps_the_layers_that_a_tower_adds_to_in_its_first_stage(model):
    [problem] = layout_problems(make_spec(model("qwen3_vl")).model, Layout(pp=3), 3)
    assert "parts the tower from the 2 layers" in problem
