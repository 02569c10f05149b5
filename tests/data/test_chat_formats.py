"""Where each family's turns end, and what supervised training learns of them."""

import pytest

from miles.config.inputs import DataConfig
from miles.data import load_prompts
from miles.errors import ConfigError
from tests.data.test_supervised import scored
from tests.support.chat_formats import ARGUMENTS, CALLERS, FORMATS, NULL_BESIDE_CALLS, THINKERS, THOUGHT, TOOLS

ASK, TWELVE = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "12"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"}


@pytest.fixture
def learned(write):
    def learned(chat_format, messages, tools=None):
        tokenizer, config = chat_format.tokenizer(), DataConfig(path=write([{"prompt": messages, "tools": tools}]))
        prompts = load_prompts(config, tokenizer, supervised=True, max_prompt_tokens=9999, vocab_size=len(tokenizer))
        return scored(prompts.sample(0), tokenizer)

    return learned


def last_token(chat_format, text):
    tokenizer = chat_format.tokenizer()
    return tokenizer.decode(tokenizer.encode(text)[-1:])


def last_end(name, text):
    """OLMo 3's template ends the last turn otherwise than the others."""
    return FORMATS[name].eos if name.startswith("olmo") else last_token(FORMATS[name], text)


@pytest.mark.parametrize("name", FORMATS)
def test_sampling_stops_where_a_turn_ends_and_nowhere_inside_it(name):
    each = FORMATS[name]
    for reply in filter(None, (each.answer, each.call)):
        *inside, last = each.tokenizer().encode(each.thinking + reply)
        assert last in each.end_ids() and not set(inside) & set(each.end_ids())


@pytest.mark.parametrize("name", FORMATS)
def test_an_answer_is_learned_with_the_token_that_ends_it(learned, name):
    each = FORMATS[name]
    earlier, last = learned(each, [ASK, TWELVE, ASK, TWELVE])
    assert earlier.endswith("12" if name == "gpt-oss" else each.answer)
    assert last.endswith("12" + last_end(name, each.answer)) and "Hi" not in earlier + last


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_is_learned_as_it_is_sampled(learned, name):
    each = FORMATS[name]
    [text] = learned(each, [ASK, TWELVE | {"reasoning_content": THOUGHT}])
    expected = (each.thinking + each.answer).removesuffix(last_token(each, each.answer)) + last_end(name, each.answer)
    assert text.split() == expected.split()


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "deepseek-r1", "glm-4.5", "glm-4.7"])
def test_thinking_that_the_template_would_drop_is_put_back_in_its_own_spacing(learned, name):
    each, reply = FORMATS[name], TWELVE | {"reasoning_content": THOUGHT}
    assert learned(each, [ASK, reply, ASK, reply]) == [each.thinking + each.answer] * 2


@pytest.mark.parametrize("name", CALLERS)
def test_a_call_is_learned_with_the_token_that_ends_it_and_without_its_result(learned, name):
    each, tools = FORMATS[name], None if name.startswith("deepseek") else TOOLS
    [last], (earlier, answer) = (
        learned(each, [ASK, CALLING], tools),
        learned(each, [ASK, CALLING, RESULT, TWELVE], tools),
    )
    assert all("weather" in text and "Zürich" in text for text in (last, earlier)) and "Sunny" not in earlier + answer
    assert earlier.endswith(last_token(each, each.call)) and last.endswith(last_end(name, each.call))


def test_calls_are_not_learned_under_a_template_that_shows_them_only_beside_null(learned):
    with pytest.raises(ConfigError, match="leaves out the tool call"):
        learned(NULL_BESIDE_CALLS, [ASK, CALLING])
