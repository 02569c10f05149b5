"""A run with tools and no episode, through real Megatron-Core and SGLang."""

import json
import statistics

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.chat import tool_call
from tests.support.models import write_model
from tests.support.runs import read_lines, train

# It drops the text beside a call, so some turns extend their context and some begin another.
TEMPLATE = (
    "<bos>{% if tools %} {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role != 'assistant' %} {{ m.content }} <sep>{% else %}"
    "{% if m.content and not m.tool_calls %} {{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ ' <tool_call>\\n' + c.function | tojson + '\\n</tool_call>' }}{% endfor %}"
    " <eos>{% endif %}{% endfor %}"
)
PLUGINS = """
def double(x: int) -> str:
    \"""Doubles.\"""
    return f"t{2 * x}"


def reward(sample):
    assert sample.messages[0] == {"role": "system", "content": "t6"}
    return sum(message["role"] == "tool" and message["content"] == "t6" for message in sample.messages)
"""


def write_calling_model(folder):
    """Two of its eight tokens are whole calls, one with a bad argument, so that random weights call the tool."""
    words = ["<pad>", "<bos>", "<eos>", "<sep>", tool_call("double", x=3), tool_call("double", x="?"), "t6", "t7"]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    backend.add_tokens(words[4:6])
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    write_model(folder, vocab_size=8, max_position_embeddings=512)
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_run_calls_its_tools_in_training_and_evaluation_and_notices_when_they_change(tmp_path):
    (tools := tmp_path / "tools.py").write_text(PLUGINS)
    (reward := tmp_path / "reward.py").write_text(PLUGINS)
    (data := tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": "t7 " * n}) + "\n" for n in (1, 2)))
    settings = {
        "model.path": write_calling_model(tmp_path / "model"),
        "data.path": data,
        "data.system_prompt": "t6",
        "eval.path": data,
        "eval.samples_per_prompt": 8,
        "reward.function": f"{reward}:reward",
        "rollout.tools": f"[{tools}:double]",
        "rollout.max_turns": 3,
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 16,
        "rollout.max_new_tokens": 10,
        "rollout.top_k": 7,
        "optim.lr": 1e-5,
        "run.steps": 2,
        "cluster.backend": "in_process",
        "run.device": "cpu",
    }
    run = train(tmp_path / "run", settings)
    for record in run.steps:
        rows = run.samples(record["step"])
        whole = [row for row in rows if "messages" in row]
        assert len(rows) > len(whole) == 32 and record["rollout/failed"] == record["rollout/penalized"] == 0
        assert record["train/grad_norm"] > 0 and record["train/on_policy_logprob_abs_diff"] < 1e-4
        turns = statistics.fmean(sum(each["role"] == "assistant" for each in row["messages"]) for row in whole)
        assert record["rollout/turns"] == turns > 1 and record["rollout/tool_calls"] > record["rollout/tool_errors"] > 0
        assert sum(value for key, value in record.items() if key.startswith("rollout/ended/")) == 1
        assert record["reward/mean"] == statistics.fmean(row["reward"] for row in whole) > 0
    assert run.steps[-1]["eval/eval/tool_calls"] > 0
    assert any(row["reward"] for row in read_lines(run.folder / "eval/eval/step_2.jsonl"))

    tools.write_text(PLUGINS.replace("2 * x", "x + x"))
    assert "rollout.tools (double): its contents have changed" in train(run.folder, settings, status=2).output
