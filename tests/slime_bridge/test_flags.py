"""From a command line to a recipe, a report and errors."""

import ast
import functools
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import miles
import slime_bridge
from miles.algorithms.checks import algorithm_problems
from miles.config.checks import training_problems
from miles.config.load import load_config
from miles.data.template import BARE_TEMPLATE
from miles.errors import Problems
from miles.trainer.layout import data_parallel_size
from slime_bridge.flags.checkpoints import prepare_resume
from slime_bridge.flags.flag import Verdict, json_object
from slime_bridge.flags.parse import parse
from slime_bridge.flags.recipe import _BARE_TEMPLATE
from slime_bridge.flags.reference import flag_table
from slime_bridge.flags.table import FLAGS
from slime_bridge.launch import job_cluster
from tests.slime_bridge.conftest import BASE
from tests.slime_bridge.flag_sets import FLAG_SETS

EVAL = "--eval-interval 5 --eval-prompt-data a x"
SERVED_TEACHER = (
    "--use-opd --opd-type sglang --rm-url http://localhost:1/generate "
    "--custom-rm-path slime.rollout.on_policy_distillation.reward_func "
    "--custom-reward-post-process-path slime.rollout.on_policy_distillation.post_process_rewards"
)


def valid(recipe):
    """The config, which miles must accept as far as it can tell without the model."""
    config = load_config(recipe, [], problems := Problems())
    problems.add(*training_problems(config), *algorithm_problems(config))
    problems.raise_any()
    return config


def value(config, key):
    return functools.reduce(getattr, key.split("."), config)


def verdict(report, flag):
    return next(line[:12].strip() for line in reversed(report.splitlines()) if line[12:].split()[0] == flag)


@pytest.mark.parametrize("name", FLAG_SETS)
def test_a_full_size_script_converts_and_every_flag_is_accounted_for(convert, name):
    recipe, report = convert("--explain", base=FLAG_SETS[name], command="convert_async" if name == "SFT" else "convert")
    config = valid(recipe)
    flags = {word for word in FLAG_SETS[name].split() if word.startswith("--")}
    assert {line[12:].split()[0] for line in report.splitlines()} == flags | {"--explain"}
    assert config.placement.trainer_devices == 8 and config.trainer.recompute
    assert data_parallel_size(config.trainer, 8) % config.trainer.ep == 0
    if name == "Qwen3-30B-A3B":
        assert (config.trainer.tp, config.trainer.ep) == (4, 2) and "trainer.ep=2" in report
        assert config.engine.args == {"cuda_graph_bs_decode": [1, 2, 4, 8, 16, 24, 32], "mem_fraction_static": 0.7}
    if name == "SFT":
        assert (config.algorithm.name, config.data.epochs, config.data.apply_chat_template) == ("sft", 3, True)
        assert (config.optim.min_lr, config.optim.warmup_share, config.algorithm.reduction) == (1e-6, 0.1, "token")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"data.prompt_key": "input", "data.label_key": None, "data.shuffle": False, "run.seed": 42}),
        ("", {"data.apply_chat_template": False, "optim.weight_decay": 0.01, "placement.trainer_devices": 8}),
        ("", {"algorithm.off_policy_correction": "none", "rollout.max_off_policy_steps": 0, "eval.path": None}),
        (
            "--actor-num-nodes 2 --actor-num-gpus-per-node 4",
            {"placement.mode": "colocate", "placement.rollout_devices": 8},
        ),
        ("--rollout-num-gpus 12", {"placement.mode": "overlap", "placement.rollout_devices": 12}),
        ("--global-batch-size=2 --lr-warmup-iters 9", {"algorithm.minibatches": 4, "optim.warmup_steps": 3}),
        ("--tensor-model-parallel-size 2", {"algorithm.minibatches": 2}),
        ("--actor-num-gpus-per-node 1 --micro-batch-size 2", {"algorithm.minibatches": 4}),
        ("--actor-num-gpus-per-node 1 --num-steps-per-rollout 2", {"algorithm.minibatches": 2}),
        ("--global-batch-size 2 --lr-decay-iters 40", {"optim.decay_steps": 10}),
        ("--lr-decay-style constant --lr-decay-iters 40", {"optim.decay_steps": None}),
        (
            "--rollout-max-context-len 5",
            {"data.max_prompt_tokens": 4, "rollout.max_new_tokens": 6, "rollout.generate": None},
        ),
        (f"{EVAL} --rollout-max-prompt-len 9", {"data.max_prompt_tokens": 9, "eval.max_prompt_tokens": 0}),
        (f"{EVAL} --eval-max-prompt-len 9", {"data.max_prompt_tokens": None, "eval.max_prompt_tokens": 9}),
        (f"{EVAL} --eval-input-key q", {"eval.path": {"a": {"path": "x", "prompt_key": "q"}}}),
        ("--lora-rank 0 --lora-alpha 8", {"lora.rank": None, "lora.alpha": None, "data.image_key": None}),
        (
            "--lora-rank 4 --target-modules 'linear_fc1, q_proj'",
            {"lora.alpha": 16, "lora.targets": ["gate_proj", "up_proj", "q_proj"]},
        ),
        (
            "--lora-adapter-path /a --target-modules q_proj",
            {"lora.path": "/a", "lora.targets": None, "lora.alpha": None},
        ),
        ("""--lora-rank 4 --multimodal-keys '{"image": "a"}'""", {"data.image_key": "a", "model.vision": "frozen"}),
        ("--opd-kl-coef 3 --opd-teacher-load /a", {"algorithm.teacher": None, "algorithm.teacher_coef": 1}),
        (
            f"{SERVED_TEACHER} --set algorithm.teacher=Qwen/Qwen3-32B",
            {
                "algorithm.name": "distill",
                "reward.function": None,
                "rollout.generate": None,
                "algorithm.advantage": None,
            },
        ),
        ("--no-offload-train", {"placement.offload": "auto"}),
        ("--async-save --save /a --save-hf /b", {"checkpoint.background": False}),
        ("--lr 1 --lr 2 --rollout-top-k -1", {"optim.lr": 2, "rollout.top_k": -1}),
        ("--use-tis --tis-clip 3", {"algorithm.importance_bounds": [0, 3], "algorithm.importance_tokens": "all"}),
        ("--use-rollout-logprobs", {"algorithm.off_policy_correction": "clip"}),
        ("--kl-loss-coef 0.1", {"algorithm.kl_loss_coef": 0}),
        ("--use-kl-loss --kl-loss-coef 0.1", {"algorithm.kl_loss_coef": 0.1, "algorithm.kl_estimator": "k1"}),
        ("--disable-grpo-std-normalization", {"algorithm.name": "dr_grpo", "algorithm.reduction": "trajectory"}),
        (
            "--advantage-estimator ppo --kl-coef 0.1 --lambd 0.9",
            {"algorithm.kl_reward_coef": 0.1, "algorithm.gae_lambda": 0.9},
        ),
        (
            "--over-sampling-batch-size 5 --partial-rollout",
            {"rollout.over_sampling": 3, "rollout.max_off_policy_steps": 10**6},
        ),
        ("--prompt-data 'a b.parquet@[10:]'", {"data.path": {"path": "a b.parquet", "rows": [10, None]}}),
        (
            "--eval-interval 5 --eval-prompt-data a x --rollout-temperature 0.7",
            {"eval.temperature": 0.7, "eval.path": {"a": "x"}},
        ),
        ("--use-wandb --wandb-team t --wandb-project 007 --wandb-key", {"tracking.wandb_project": "t/007"}),
        ("--sglang-disable-radix-cache --sglang-dp-size 2", {"engine.args": {"disable_radix_cache": True}}),
        (
            "--input-key '${HOME}' --set run.device=cpu --set 'optim.betas=[0.1,0.2]'",
            {"data.prompt_key": "${HOME}", "optim.betas": [0.1, 0.2]},
        ),
    ],
)
def test_flags_mean_what_they_do_in_slime(convert, flags, expected):
    config = valid(convert(flags)[0])
    assert {key: value(config, key) for key in expected} == expected


def test_train_async_is_split_and_one_round_ahead(convert):
    base = FLAG_SETS["Qwen3-4B"].replace("--colocate", "--rollout-num-gpus 4")
    config = valid(convert(base=base, command="convert_async")[0])
    assert (config.rollout.mode, config.rollout.target_lag, config.rollout.max_off_policy_steps) == ("async", 1, 1)
    assert (config.placement.mode, config.placement.rollout_devices) == ("split", 4)


def test_every_estimator_gives_a_valid_config_with_flags_that_it_does_not_use(convert):
    others = "--gamma 0.9 --lambd 0.9 --critic-lr 1 --eps-clip-c 3 --kl-coef 0.1 --disable-grpo-std-normalization"
    others += " --tis-clip 3 --kl-loss-type k2 --min-lr 1e-7 --lr-decay-style constant --num-steps-per-rollout 2"
    kinds = ["", "--loss-type sft_loss --n-samples-per-prompt 1", "--custom-reward-post-process-path a.b"]
    for name, kind in itertools.product(FLAGS["--advantage-estimator"].only, kinds):
        valid(convert(f"--advantage-estimator {name} {others} {kind}")[0])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--overlap-grad-reduce", "ignored"),
        ("--no-barrier-with-level-1-timing", "ignored"),
        ("--no-gradient-accumulation-fusion", "ignored"),
        ("--max-weight-staleness 4", "not needed"),
        ("--use-rollout-routing-replay --custom-rm-path a.b", "mapped"),
        ("--sglang-enable-dp-attention", "ignored"),
        ("--init-method-std 0.02", "not needed"),
        ("--gamma 0.9", "not needed"),
        ("--eval-temperature 0.5", "not needed"),
        ("--custom-rm-path no_such_module.f", "mapped"),
        ("--num-layers 123456", "checked"),
        ("--update-weight-mode delta", "mapped"),
        ("--sglang-mamba-scheduler-strategy extra_buffer", "ignored"),
        ("--enable-mtp-training --mtp-loss-scaling-factor 0.2", "differs"),
        ("--rollout-top-p 0.9", "differs"),
        ("--rollout-top-p 0.9 --rollout-top-k 50", "mapped"),
    ],
)
def test_the_report_says_what_became_of_a_flag(convert, flags, expected):
    assert verdict(convert(f"{flags} --explain")[1], flags.split()[0]) == expected


def test_errors_come_first_then_changes_of_meaning_and_then_one_line(convert):
    flags = "--lr 1 --sequence-parallel --dump-details a --hidden-dropout 0 --use-opd --actor-num-gpus-per-node 3"
    error, batch, dropout, rest = convert(flags, status=2)[1].splitlines()
    assert error.startswith("--use-opd needs the teacher's weights") and "Remove" not in error
    assert batch.split()[:3] == ["differs", "no", "--global-batch-size"]
    assert dropout.split()[:3] == ["differs", "no", "--attention-dropout"] and "0.1" in dropout
    assert rest.startswith("accepted") and "changes nothing that is learned (--dump-details)" in rest


def test_a_distillation_that_is_evaluated_needs_a_reward_before_it_starts(convert):
    flags = f"{SERVED_TEACHER} {EVAL} --set algorithm.teacher=Qwen/Qwen3-32B"
    assert "Add --rm-type" in convert(flags, status=2)[1]
    assert valid(convert(f"{flags} --rm-type math")[0]).algorithm.name == "distill"


def test_a_limit_on_the_context_leaves_room_for_a_reply_in_the_models(convert, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "max_position_embeddings": 1008}')
    flags = f"--hf-checkpoint {tmp_path} --rollout-max-context-len 1008"
    recipe, report = convert(f"{flags} --rollout-max-response-len 300")
    assert recipe["data"]["max_prompt_tokens"] == 700 and "prompts over 700 tokens are left out" in report
    recipe, report = convert(flags, base=BASE.replace("--rollout-max-response-len 6", ""))
    assert recipe["rollout"]["max_new_tokens"] == 500 and "a reply ends after 500 tokens" in report


def test_all_mistakes_are_named_together(convert):
    mistakes = {
        "--rollout_top_p 0.9": "Did you mean --rollout-top-p?",
        "--sglang-mem-fraction 0.7": "--sglang-mem-fraction is not a known flag",
        "--moe-z-loss-coeff 0.1": "--moe-z-loss-coeff 0.1, --moe-expert-capacity-factor 1.0, --fp16 are not supported",
        "--moe-expert-capacity-factor 1": "--moe-expert-capacity-factor",
        "--moe-aux-loss-coeff 0.01": "--moe-aux-loss-coeff 0.01 is not supported",
        "--hidden-dropout 0.1": "--hidden-dropout 0.1 is not supported",
        "--fp16": "--fp16",
        "--optimizer muon": "--optimizer muon is not supported: it is always AdamW",
        "--update-weights-interval 2": "--update-weights-interval 2 is not supported",
        "--debug-train-only": "--debug-train-only is not supported",
        "--rm-type ifbench": "--rm-type ifbench is not supported",
        "--global-batch-size 3": "does not divide a round's 8 samples",
        "--lora-dropout 0.1": "--lora-dropout 0.1 is not supported",
        "--moe-router-bias-update-rate 1e-3": "the router's bias stays as it is",
        "--spec my.layers make": "--spec my.layers make is not supported",
        '--multimodal-keys {"video":"v"}': "miles takes only images",
        "--lr nan": "--lr 'nan' must be a finite number",
        "--save": "--save has no value",
        "--colocate true": "--colocate takes no value",
        "--seed 1 \N{EN DASH}lr": "'\\u2013lr' follows",
        "--clip-grad\N{NO-BREAK SPACE}1": "'--clip-grad\\xa0' is not a known flag",
        "--prompt-data a@[1-2]": "path@[start:stop]",
    }
    _, errors = convert([word for flags in mistakes for word in flags.split(" ")], status=2)
    assert [message for message in mistakes.values() if message not in errors] == []
    assert convert(base="", status=2)[1].count("is needed") == 6


def test_no_secret_reaches_the_recipe_or_the_report(convert):
    assert "hunter2" not in str(convert("--use-wandb --wandb-key hunter2 --sglang-api-key hunter2"))
    assert "hunter2" not in str(convert("--sglang-ssl-keyfile-password hunter2"))
    for variables, status in (('{"TOKEN": "hunter2"}', 0), ("{TOKEN: hunter2}", 2)):
        assert "hunter2" not in str(convert(["--explain", "--train-env-vars", variables], status))
    for url in ("http://me:hunter2@localhost", "http://localhost/a?api_key=hunter2"):
        assert "hunter2" not in str(convert(f"--rm-type remote_rm --rm-url {url}", status=2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_custom_config_replaces_flags_and_its_other_keys_stay_out_of_the_recipe(convert, tmp_path, encoding):
    (path := tmp_path / "own.yaml").write_text(
        "lr: 1e-4\r\nuse_tis: false\r\nname: é\r\ngrpo_std_normalization: false\r\n", encoding
    )
    recipe, report = convert(f"--explain --lr 1 --use-tis --custom-config-path {path}")
    assert (recipe["optim"]["lr"], recipe["algorithm"]["off_policy_correction"]) == (1e-4, "none")
    assert (
        recipe["algorithm"]["name"] == "dr_grpo" and "for plug-ins alone: 'name'" in report and "é" not in str(recipe)
    )


def test_a_run_in_load_goes_on_in_save_from_its_newest_checkpoint(tmp_path):
    kept = ["checkpoints/step_10/trainer/.metadata", "metrics.jsonl"]
    for name in [*kept, "checkpoints/step_9/state.json", "hf/config.json", ".lock"]:
        (tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "old" / name).touch()
    new = tmp_path / "new"
    prepare_resume(parse(["--load", str(tmp_path / "old"), "--save", str(new)]))
    assert sorted(str(path.relative_to(new)) for path in new.rglob("*") if path.is_file()) == kept
    prepare_resume(parse(["--load", str(tmp_path / "old"), "--save", str(new)]))
    for flags, message in [
        ([], "add --load"),
        (["--load", str(tmp_path)], "add --load"),
        (["--load", str(new), "--finetune"], "whole"),
    ]:
        with pytest.raises(miles.ConfigError, match=message):
            prepare_resume(parse(["--save", str(new), *flags]))


def test_another_package_named_miles_is_named(tmp_path):
    (tmp_path / "miles").mkdir()
    (tmp_path / "miles" / "__init__.py").touch()
    result = subprocess.run([sys.executable, "-m", "slime_bridge"], cwd=tmp_path, capture_output=True, text=True)
    assert "hides the miles that is installed" in result.stderr


def test_only_a_heads_own_address_is_joined():
    assert job_cluster({"RAY_ADDRESS": "10.0.0.1:6379"}, 2) == {"address": "10.0.0.1:6379", "nodes": 2}
    assert not any(job_cluster({"RAY_ADDRESS": each}, 1) for each in ("", "auto", "http://127.0.0.1:8265"))


def test_every_flag_in_the_table_parses():
    for flag in FLAGS.values():
        words = (
            [] if flag.kind is bool else [str(flag.only[0]) if flag.only else "{}" if flag.kind is json_object else "1"]
        )
        account = parse([flag.name, *words])
        assert not account.problems and account.verdicts[flag.name][0] in (flag.verdict, Verdict.DIFFERS)


def test_the_docs_end_with_the_table():
    assert (Path(__file__).parents[2] / "docs" / "slime.md").read_text().endswith(flag_table())


def test_the_bridge_uses_only_the_public_names_of_miles():
    for path in Path(slime_bridge.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [".".join(filter(None, [getattr(node, "module", None), each.name])) for each in node.names]
            elif isinstance(node, ast.Attribute):
                names = [ast.unparse(node)]
                is_own = ast.unparse(node.value) in ("self", "cls") or node.attr.startswith("__")
                assert is_own or not node.attr.startswith("_") or names[0].startswith(("asyncio.", "os.")), (
                    path,
                    names,
                )
            for name in (name.split(".")[1] for name in names if name.startswith("miles.")):
                assert name in miles.__all__, (path, name)


def test_miles_knows_the_template_that_stands_in_for_a_plugins_own_rendering():
    assert _BARE_TEMPLATE == BARE_TEMPLATE
