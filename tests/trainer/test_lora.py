"""An adapter's steps, in every family and layout, against PEFT with AdamW."""

import copy
import functools

import pytest
import torch

from miles.models.families import FAMILIES
from miles.trainer.export import export_checkpoint
from miles.trainer.rank.reading import Reader
from tests.support.adapters import factors_of, load_adapter, load_base, write_adapter
from tests.support.batches import OPTIM, TEMPERATURE, as_rows, make_groups, make_spec, run_steps, run_steps_as_on_a_gpu
from tests.support.models import saved_tensors, write_model
from tests.support.reference import replay

STEPS = {version: make_groups(version) for version in range(2)}
HOST = {"optim": {"cpu_offload": True}}
ADAPTERS = {family: (family, {}) for family in FAMILIES} | {
    "queries and values": ("llama", {"only": ("q_proj", "v_proj"), "use_rslora": True}),
    "attention": ("qwen3_moe", {"only": ("k_proj", "o_proj")}),
    "experts' downs": ("qwen3_moe", {"only": ("experts.down_proj",)}),
}
QUICK = {"qwen3_5_moe", "glm4_moe_lite", "gpt_oss", "gemma3", "mixtral", "queries and values"}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The folders of a model and an adapter, and PEFT's model and gradient norms after STEPS."""

    @functools.cache
    def build(name):
        (family, settings), root = ADAPTERS[name], tmp_path_factory.mktemp("lora")
        folder = write_model(root / "model", family, vocab_size=61, tie_word_embeddings=family in ("llama", "gemma3"))
        adapter, steps = write_adapter(folder, root / "adapter", **settings), map(as_rows, STEPS.values())
        return (
            folder,
            adapter,
            *replay(None, steps, temperature=TEMPERATURE, model=load_adapter(folder, adapter), **OPTIM),
        )

    return build


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=OPTIM["lr"] / 100)


def describe(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("name", "world_size", "layout"),
    [
        *(pytest.param(name, 1, {}, marks=[pytest.mark.slow] * (name not in QUICK)) for name in ADAPTERS),
        ("queries and values", 4, {"tp": 2, "pp": 2, "recompute": True}),
        ("qwen3_5_moe", 4, {"tp": 2, "cp": 2, "ep": 2}),
        ("glm4_moe_lite", 2, {"tp": 2} | HOST),
        ("attention", 2, {"ep": 2}),
        ("experts' downs", 2, {"ep": 2, "recompute": True}),
    ],
    ids=describe,
)
def test_steps_equal_peft_with_adamw(ranks, case, tmp_path, name, world_size, layout):
    folder, adapter, expected, norms = case(name)
    spec = make_spec(folder, lora={"path": str(adapter)}, **layout)
    [(metrics, served), *_] = ranks.run(world_size, run_steps, spec, STEPS, None, {2: tmp_path}, tmp_path / "adapter")
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=2e-5)
    assert_close(factors_of(load_adapter(folder, tmp_path / "adapter")), factors_of(expected))

    export_checkpoint(tmp_path, spec.model, "float32", tmp_path / "merged")
    assert_close(load_base(tmp_path / "merged").state_dict(), copy.deepcopy(expected).merge_and_unload().state_dict())
    exported = saved_tensors(tmp_path / "merged")
    torch.testing.assert_close(served, {key: exported[key] for key in served}, rtol=0, atol=1e-6)
    assert all(".lora_" in key for key in Reader(tmp_path).shapes)


def test_gradients_are_reduced_during_the_backward_pass_as_on_a_gpu(ranks, case):
    folder, adapter, _, norms = case("gpt_oss")
    [(metrics, _, early), _] = ranks.run(
        2, run_steps_as_on_a_gpu, make_spec(folder, lora={"path": str(adapter)}), STEPS
    )
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=2e-5) and early[-1]


def test_a_new_adapter_starts_as_the_base_alike_in_every_layout_and_resumes_in_another(ranks, case, tmp_path):
    folder, new = case("qwen3_5_moe")[0], {"rank": 4}
    [(_, start)] = ranks.run(1, run_steps, make_spec(folder, lora=new), {}, None, None, tmp_path / "start")
    base = saved_tensors(folder)
    torch.testing.assert_close(start, {key: base[key] for key in start}, rtol=0, atol=0)
    model = load_adapter(folder, tmp_path / "start")
    assert factors_of(model).keys() == factors_of(case("qwen3_5_moe")[2]).keys()
    expected, _ = replay(None, map(as_rows, STEPS.values()), temperature=TEMPERATURE, model=model, **OPTIM)

    (saved := tmp_path / "saved").mkdir()
    ranks.run(4, run_steps, make_spec(folder, lora=new, tp=2, ep=2), {0: STEPS[0]}, None, {1: saved})
    ranks.run(2, run_steps, make_spec(folder, lora=new, pp=2), {1: STEPS[1]}, saved, None, tmp_path / "end")
    assert_close(factors_of(load_adapter(folder, tmp_path / "end")), factors_of(expected))


def test_in_bfloat16_the_gradient_follows_float32(ranks, case):
    folder, adapter, _, norms = case("queries and values")
    [(metrics, _)] = ranks.run(1, run_steps, make_spec(folder, lora={"path": str(adapter)}, dtype="bfloat16"), STEPS)
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=0.03)
