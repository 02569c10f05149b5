"""`miles plan --on`, and the layouts that the plan chooses."""

import json
import re

import pytest

from benchmarks.shapes import CONFIGS
from miles.cli import main

LONG = ["qwen3-4b", "model.path=Qwen/Qwen3-8B", "rollout.max_new_tokens=16384"]


@pytest.fixture
def plan(published_configs, capsys):
    def run(*words, status=0):
        assert main(["plan", *words]) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_a_layout_that_fits_is_chosen_and_shown_with_a_labelled_time(plan):
    shown = plan(*LONG, "--on", "8xH100")
    chosen = re.search("chosen by the plan: (.*)", shown)[1].split()
    assert [word.partition("=")[0] for word in chosen] == [
        *(f"trainer.{key}" for key in ("tp", "pp", "cp", "ep", "recompute")),
        "engine.tp",
    ]
    assert re.search(r"A step's time, estimated\n  about [\d,]+ s", shown) and shown.count("trainer rank ") == 8
    assert plan(*LONG, "--on", "8xH100", *chosen) == re.sub("  chosen by.*\n", "", shown)


@pytest.mark.parametrize(
    ("recipe", "nodes"), [("qwen3.5-4b", 1), ("qwen3.5-35b-a3b", 2), ("glm-4.7-flash", 2), ("gpt-oss-20b", 1)]
)
def test_a_recipe_is_accepted_on_its_nodes(plan, recipe, nodes):
    shown = plan(recipe, "--on", f"{nodes}x8xH100")
    assert shown.count("trainer rank ") == 8 * nodes and ("of recurrent states" in shown) == ("qwen" in recipe)


def test_overrides_may_follow_the_option(plan):
    assert "more is needed" in plan("qwen3.5-9b-lora", "--on=1xH100", "lora.rank=null", status=2)
    with pytest.raises(SystemExit):
        plan("qwen3.5-9b-lora", "--on=1xH100", "--typo")


def test_an_adapter_fits_one_gpu_where_the_whole_model_does_not(plan):
    assert "under an adapter of rank 16" in plan("qwen3.5-9b-lora", "--on", "1xH100")
    assert "more is needed" in plan("qwen3.5-9b-lora", "lora.rank=null", "--on", "1xH100", status=2)


def test_a_latent_cache_is_whole_on_each_rank(plan):
    """47 layers of 512 + 64 numbers, in bfloat16."""
    for tp in 2, 4:
        shown = plan("glm-4.7-flash", f"engine.tp={tp}", "--on", "2x8xH100")
        gib, tokens = re.search(r"([\d.]+) GiB of cache for ([\d,]+) tokens", shown).groups()
        assert float(gib) == pytest.approx(int(tokens.replace(",", "")) * 47 * 576 * 2 / 2**30, abs=0.05)


def test_recurrent_states_bound_the_running_requests_and_fit_beside_the_cache(plan):
    """A slot has 24 layers of 32 states of 128 x 128 in float32, and three inputs of the convolution."""
    shown = plan("qwen3.5-4b", "rollout.prompts_per_step=256", "engine.tp=1", "--on", "8xH100")
    weights, cache, states, running = map(
        float,
        re.search(r"engine rank: (\S+) GiB, and (\S+) GiB.*\s+and (\S+) GiB.* for (\d+) requests", shown).groups(),
    )
    assert states == pytest.approx(running * 5 * 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2) / 2**30, abs=0.05)
    assert 64 < running < 256 and 60 < weights + cache + states < 79.1 - 10


def test_the_users_values_are_kept_and_the_rest_is_chosen(plan):
    shown = plan(*LONG, "trainer.tp=1", "engine.tp=2", "--on", "8xH100")
    assert "TP 1 x" in shown and "engine TP 2" in shown and not re.search("chosen.*tp=", shown)


def test_a_layout_that_does_not_fit_gets_the_values_that_do(plan):
    given = ["trainer.tp=2", "trainer.pp=1", "trainer.cp=1", "trainer.recompute=false"]
    refusal = plan(*LONG, *given, "--on", "8xH100", status=2)
    assert "GiB more is needed" in refusal
    plan(*LONG, *given, *re.search("would fit: (.*)", refusal)[1].split(), "--on", "8xH100")


@pytest.mark.parametrize("recipe", ["qwen3-4b", "quickstart"])
def test_what_fits_plainly_is_not_divided(plan, recipe):
    shown = plan(recipe, "model.path=Qwen/Qwen3-0.6B", "--on", "8xH100")
    assert "DP 8 x TP 1 x PP 1 x CP 1, EP 1; engine TP 1" in shown


@pytest.mark.parametrize(
    ("text", "title"), [("4x8xH100", "4x8xH100"), ("2 X 8 x h200", "2x8xH200"), ("4*8*80GB", "4x8x80GiB")]
)
def test_nodes_and_sizes_are_read_as_people_write_them(plan, text, title):
    shown = plan("qwen3-30b-a3b", "--on", text)
    assert shown.startswith(f"On {title}\n") and f"node-{int(title[0]) - 1} cuda:7" in shown
    assert ("not known, because" in shown) == title.endswith("GiB")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.path=Qwen/Qwen3-32B", "--on", "RTX4090"], "No layout fits"),
        (["--on", "A100-40GB"], "optim.cpu_offload=true"),
        (["trainer.tp=3", "--on", "8xH100"], "use only 6 of the 8 GPUs"),
        (["--on", "8xV100"], "or a size such as 48GiB"),
        (["--on", "32xH100"], "does not say how many nodes"),
        (["--on", "H100:8"], "put counts first"),
        (["--on", "4xH100+4xA100"], "Name one kind"),
        (["trainer.tp=2", "--on", "7xH100"], "would fit: trainer.tp=1"),
        (["placement.trainer_devices=1", "model.path=Qwen/Qwen3-8B", "--on", "8xH100"], "trainer_devices=null"),
        (["rollout.max_new_tokens=40000", "--on", "8xH100"], "do not fit a context of 40960"),
        (["engine.args.tp_size=2", "--on", "8xH100"], "Use engine.tp"),
        (["--on", "0xH100"], "Give 1 to 4096"),
        (["--on", "9999x8xH100"], "Give 1 to 4096"),
        (["rollout.temperature=0", "--on", "8xH100"], "rollout.temperature=0"),
    ],
)
def test_what_cannot_run_exits_2_with_its_cause(plan, words, cause):
    assert cause in plan("qwen3-4b", *words, status=2)


def test_dense_layers_among_experts_are_refused_only_where_an_engine_would_serve_them(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["Qwen3-30B-A3B"] | {"decoder_sparse_step": 2}))
    words = f"model.path={tmp_path}", "--on", "8xH100"
    assert "SGLang 0.5.23 gives every layer of this family experts" in plan(*words, status=2)
    assert plan("algorithm.name=sft", *words).count("trainer rank ") == 8


def test_a_folder_needs_only_its_config(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["Qwen3-0.6B"]))
    assert "596.0M parameters" in plan(f"model.path={tmp_path}", "--on", "L4")
