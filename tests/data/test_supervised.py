import itertools

import pytest

from miles import Status
from miles.errors import ConfigError

# As Qwen3's template does, this keeps the thinking of the last turn only.
DROPS_THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def scored(sample, tokenizer):
    runs = itertools.groupby(zip(sample.response_ids, sample.loss_mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_scored, run in runs if is_scored]


def test_only_assistant_turns_and_their_ends_are_scored(load, tokenizer):
    messages = chat("the answer", "the answer", "again 请", "是 assistant", "thanks")
    sample = load(records=[{"prompt": messages}], supervised=True, system_prompt="Be kind.").sample(0)
    assert scored(sample, tokenizer) == ["the answer<|end|>", "是 assistant<|end|>"]
    whole = tokenizer.apply_chat_template([{"role": "system", "content": "Be kind."}, *messages[:4]])["input_ids"]
    assert sample.prompt_ids + sample.response_ids == whole[:-1]  # Less the last newline.
    size = len(sample.response_ids)
    assert (sample.status, sample.logprobs, sample.weight_versions) == (Status.COMPLETED, [0.0] * size, [-1] * size)


@pytest.mark.parametrize("apply_chat_template", [True, False])
def test_a_label_is_the_reply_to_its_prompt(load, tokenizer, apply_chat_template):
    records = [{"prompt": "what is", "label": " the answer"}]
    sample = load(records=records, supervised=True, apply_chat_template=apply_chat_template).sample(0)
    assert sample.prompt_ids == load(records=records, apply_chat_template=apply_chat_template).sample(0).prompt_ids
    assert scored(sample, tokenizer) == [" the answer<|end|>"] and all(sample.loss_mask)


def test_tool_calls_are_scored_and_their_results_are_not(load, tokenizer):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    messages = [*chat("sum?"), call, {"role": "tool", "content": "5"}, {"role": "assistant", "content": "five"}]
    sample = load(records=[{"prompt": messages}], supervised=True).sample(0)
    assert scored(sample, tokenizer) == ['[{"name": "add"}]<|end|>', "five<|end|>"]


def test_an_earlier_turn_is_learned_with_the_thinking_that_the_template_would_cut(load, tokenizer):
    records = [{"prompt": chat("a", "<think>x</think>one", "b", "<think>y</think>two")}]
    sample = load(records=records, supervised=True, chat_template_args={"chat_template": DROPS_THINKING}).sample(0)
    assert scored(sample, tokenizer) == ["<think>x</think>one<|end|>", "<think>y</think>two<|end|>"]


@pytest.mark.parametrize("prompt", ["a", chat("a")])
def test_a_record_without_a_reply_is_refused(load, prompt):
    with pytest.raises(ConfigError, match="line 2: there is no assistant turn or label"):
        load(records=[{"prompt": chat("a", "b")}, {"prompt": prompt}], supervised=True)
