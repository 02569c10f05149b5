"""slime's scripts through Megatron-Core, SGLang and Ray."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.models import CHAT_TEMPLATE, SPECIAL, write_model
from tests.support.runs import DEADLINE_S, Run, wait_until, weights_of

ROOT = Path(__file__).parents[2]
THEIRS = "tests.slime_bridge.their_plugins"
ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
TINY = "--num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4 --num-query-groups 2 "
TINY += "--vocab-size 10 --norm-epsilon 1e-6 --rotary-base 10000 --set run.device=cpu"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model with so few words that it often writes a sum by chance, and flags that scale a script down to it."""
    folder = tmp_path_factory.mktemp("slime")
    model = write_model(folder / "model", vocab_size=10, noise=0)
    words = [*SPECIAL, "1", "2", "3", "1+", "2+", "1="]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, eos_token="<eos>").save_pretrained(
        model
    )
    rows = [{"prompt": f"{a}+ {b}", "label": str(a + b)} for a, b in [(1, 1), (1, 2), (2, 1)] * 4]
    (data := folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return model, data, [*TINY.split(), "--hf-checkpoint", model, "--ref-load", model, "--prompt-data", data]


def run(command, status=0, cwd=None, **env):
    result = subprocess.run(
        list(map(str, command)), env=ENV | env, cwd=cwd, capture_output=True, text=True, timeout=DEADLINE_S
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def ray_job(log):
    """A cluster, and the variables that Ray 2.61's job supervisor would give an entry point there."""
    auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    command = [sys.executable, "-m", "miles.cluster.node", "--ip=127.0.0.1", "--port=0", "--device=cpu"]
    with log.open("w") as output, subprocess.Popen(command, env=ENV | auth, stdout=output, stderr=output) as head:
        try:
            address = wait_until(lambda: log.read_text().partition("cluster.address=")[2].split(), "the head", 100)[0]
            job = {"runtime_env": {"env_vars": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}, "metadata": {"job_name": "a"}}
            yield auth | {"RAY_ADDRESS": address, "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}
            assert head.poll() is None
        finally:
            head.terminate()


@pytest.mark.slow
def test_the_example_trains_as_a_ray_job_and_its_recipe_gives_the_same_weights(small, tmp_path):
    model, data, flags = small
    script = ["bash", ROOT / "examples/slime/run.sh", *flags, "--eval-prompt-data", "sums", f"{data}@[:3]"]
    script += ["--num-rollout", 3, "--n-samples-per-prompt", 16, "--global-batch-size", 32, "--lr", 3e-3]
    (tmp_path / "recipe.yaml").write_text(run(script, SAVE=str(tmp_path / "native"), COMMAND="convert").stdout)
    with ray_job(tmp_path / "head.log") as job:
        output = run(script, SAVE=str(tmp_path / "bridged"), **job)
        plain = [sys.executable, "-m", "miles", "train", "recipe.yaml", f"cluster.address={job['RAY_ADDRESS']}"]
        run(plain, cwd=tmp_path, RAY_AUTH_TOKEN=job["RAY_AUTH_TOKEN"])
    assert " checked against the model" in output.stderr and "differs" not in output.stderr
    assert output.stderr.count("Warning") == output.stderr.count("are also in the training data") == 1
    bridged = Run.of(tmp_path / "bridged")
    assert job["RAY_ADDRESS"] in (bridged.folder / "config.yaml").read_text()
    bridged.assert_each_prompt_once()
    with_tool = [(step, row) for step in (1, 2, 3) for row in bridged.samples(step) if 0 in row["loss_mask"]]
    assert with_tool and all(row["reward_parts"]["tool_calls"] for _, row in with_tool)
    assert all(set(row["weight_versions"]) == {step - 1, -1} for step, row in with_tool)
    for record in bridged.steps:
        assert record["rollout/raw_reward"] == record["reward/mean"] and record["reward/varied_groups"] == 1
        assert 0 < record["train/train_rollout_logprob_abs_diff"] < 1e-5 and record["train/grad_norm"] > 0
    assert [record["eval/sums/samples"] for record in bridged.metrics if "eval/sums" in record] == [6, 6]

    trained = weights_of(bridged.folder / "hf")
    torch.testing.assert_close(weights_of(tmp_path / "native" / "hf"), trained, rtol=0, atol=0)
    assert not torch.equal(trained["lm_head.weight"], weights_of(model)["lm_head.weight"])


@pytest.mark.slow
def test_rollout_evaluation_tis_and_post_processing_functions_train_export_and_resume_elsewhere(small, tmp_path):
    _, data, flags = small
    (tmp_path / "tis.yaml").write_text("use_tis: true\nrejected_length: 1\n")
    command = [sys.executable, "-m", "slime_bridge", "train", *flags, "--prompt-data", f"{data}@[-5:]"]
    command += f"""
        --input-key prompt --apply-chat-template --rollout-batch-size 2 --n-samples-per-prompt 4 --lr 1e-3
        --rollout-max-response-len 4 --colocate --actor-num-gpus-per-node 1 --num-steps-per-rollout 2
        --custom-rm-path {THEIRS}.reward --rollout-function-path {THEIRS}.rollout --custom-config-path tis.yaml
        --custom-tis-function-path {THEIRS}.tis --custom-reward-post-process-path {THEIRS}.less_the_batch_mean
        --eval-interval 2 --eval-prompt-data held {data} --save-interval 1 --save-hf hf/round_{{rollout_id}}
    """.split()
    run([*command, "--num-epoch", 1, "--save", "first"], cwd=tmp_path)
    first = Run.of(tmp_path / "first")
    assert [(record["rollout/own"], record["rollout/filtered_groups"]) for record in first.steps] == [(0, 1), (1, 1)]
    assert [record.get("eval/own") for record in first.metrics] == [0.5, None, 1.5]
    assert first.steps[0]["train/tis"] == pytest.approx(1) and first.steps[0]["train/ppo_kl"] != 0
    assert sum(row["advantage"] for row in first.samples(1)) == pytest.approx(0)
    torch.testing.assert_close(weights_of(tmp_path / "hf/round_1"), weights_of(first.folder / "hf"), rtol=0, atol=0)

    run(
        [*command, "--num-rollout", 3, "--load", "first", "--save", "second", "--set", "cluster.backend=in_process"],
        cwd=tmp_path,
    )
    second = Run.of(tmp_path / "second")
    assert second.metrics[:3] == first.metrics and second.steps[2]["rollout/own"] == 2
    assert sorted(entry["group"] for entry in second.ledger) == list(range(9))


@pytest.mark.slow
def test_train_async_generates_a_round_ahead_for_a_plug_in_with_a_client_of_its_own(small, tmp_path):
    command = [sys.executable, "-m", "slime_bridge", "train_async", *small[2], "--save", tmp_path / "run"]
    command += f"""
        --input-key prompt --label-key label --rollout-batch-size 2 --n-samples-per-prompt 4 --num-rollout 4 --lr 1e-3
        --rollout-max-response-len 3 --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --use-rollout-logprobs
        --global-batch-size 8
        --custom-generate-function-path {THEIRS}.over_http --custom-rm-path {THEIRS}.reward
    """.split()
    run(command)
    result = Run.of(tmp_path / "run")
    assert max(record["rollout/staleness_max"] for record in result.steps) == 1
    assert 0 < max(record.get("train/on_policy_logprob_abs_diff", 0) for record in result.steps) < 1e-5
    for row in (row for step in range(1, 5) for row in result.samples(step)):
        assert [version >= 0 for version in row["weight_versions"]] == list(map(bool, row["loss_mask"]))
