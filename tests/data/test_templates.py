"""The templates here are small, and each has a habit of a published one."""

import copy
import datetime
import json

import pytest

from miles.config.inputs import DataConfig
from miles.data.proof import Proof
from miles.data.template import BARE_TEMPLATE, ChatTemplate, template_date, unused_variables
from miles.errors import ConfigError
from tests.data.test_supervised import scored
from tests.support.chat_formats import FORMATS


def chatml(body="{{ m.content }}", head="", only="true", opening=""):
    return (
        f"{head}{{% for m in messages if {only} %}}<|start|>{{{{ m.role }}}}\n{body}<|end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|start|>assistant\n{opening}{{% endif %}}"
    )


def calls(each):
    return "{{ m.content }}{% for c in m.tool_calls or [] %}" + each + "{% endfor %}"


SCHEMAS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
PLAIN = chatml()
PARTS = chatml("{% for part in m.content %}{{ part.text }}{% endfor %}")
TOOLS = chatml(calls("{{ c.function | tojson }}"), SCHEMAS)
CUTS_THINKING = chatml("{{ m.content.split('</think>')[-1] }}")
# Thinking is a field, and a turn before the last gets an empty block in its place.
EMPTIES_THINKING = chatml(
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content if loop.last }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
)
OWN_NOTATION = chatml("{% if m.thinking and loop.last %}({{ m.thinking }}){% endif %}{{ m.content }}")
BRACKETS = SCHEMAS + (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
    "{% for m in messages %}{% for name in ([m.tool_call_id] if m.role == 'tool' else []) "
    "+ (m.tool_calls or []) | map(attribute='id') | list if name | length != 9 %}{{ raise_exception('9') }}{% endfor %}"
    "{% if m.tool_calls %}CALLS{{ m.tool_calls | map(attribute='function') | list | tojson }}<|end|>"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% else %}[INST]{{ m.content }}[/INST]{% endif %}"
    "{% endfor %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, FOUR, AGAIN = turn("user", "2+2?"), turn("assistant", "It is 4."), turn("user", "Sure?")
SCHEMA = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {"x": {}}}}}
ADD = {"name": "add", "arguments": {"x": 2}}


def tool_chat(call=None, said=""):
    call = call or {"id": "abcdefghi", "type": "function", "function": ADD}
    return [ASK, turn("assistant", said, tool_calls=[call]), turn("tool", "4", tool_call_id=call.get("id")), FOUR]


@pytest.fixture
def under(load):
    """Loads prompts under a template. Each may be a whole record."""

    def under(template, *prompts, **options):
        records = [each if isinstance(each, dict) else {"prompt": each} for each in prompts]
        return load(records=records, chat_template_args={"chat_template": template}, **options)

    return under


@pytest.fixture
def learned(under, tokenizer):
    return lambda template, prompt: scored(under(template, prompt, supervised=True).sample(0), tokenizer)


def test_a_template_that_reads_only_parts_gets_parts(under, learned):
    chat = [turn("system", "Be brief."), ASK, FOUR, AGAIN]
    assert under(PARTS, chat).render(0) == under(PLAIN, chat).render(0)
    assert learned(PARTS, chat) == ["It is 4.<|end|>"]


@pytest.mark.parametrize(
    "template",
    [
        chatml(only="m.role != 'system'"),
        chatml("{{ raise_exception('No system role') if m.role == 'system' else m.content }}"),
    ],
)
def test_system_text_joins_the_users_turn_where_the_template_has_no_place_for_it(under, template):
    prompts = under(template, "2+2?", [turn("system", "Own."), ASK], system_prompt="Be brief.")
    assert [prompts.render(i).split("<|end|>")[0] for i in (0, 1)] == [
        "<|start|>user\nBe brief.\n\n2+2?",
        "<|start|>user\nOwn.\n\n2+2?",
    ]


def test_system_text_is_kept_where_the_template_shows_it_only_first_or_only_before_an_open_reply(under):
    chat = [turn("system", "A"), turn("system", "B"), ASK, FOUR, turn("system", "C"), AGAIN]
    text = under(chatml(only="m.role != 'system' or m is sameas messages[0]"), chat).render(0)
    assert "system\nA\n\nB<|end|>" in text and "user\nC\n\nSure?" in text
    while_open = chatml(only="m.role != 'system' or messages[-1].role == 'user'")
    assert "user\nA\n\n2+2?" in under(while_open, [chat[0], ASK, FOUR], supervised=True).render(0)


@pytest.mark.parametrize(
    "call",
    [
        {"function": ADD},
        {"function": ADD | {"arguments": '{"x":2}'}},
        {"function": ADD | {"arguments": json.dumps('{"x":2}')}},
        ADD | {"arguments": '{"x":2}'},
    ],
)
@pytest.mark.parametrize(
    "shown",
    [
        "{{ c.function | tojson }}",
        '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}',
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}',
    ],
)
def test_a_call_is_learned_as_json_however_the_file_and_the_template_hold_it(learned, call, shown):
    text, _ = learned(chatml(calls(shown)), tool_chat(call))
    assert json.loads(text.removesuffix("<|end|>")) == ADD


def test_calls_go_in_the_content_for_a_template_that_only_asks_for_them(learned):
    template = chatml(head="{% if tools %}Call in <tool_call> tags: {{ tools }}{% endif %}")
    record = {"prompt": tool_chat(), "tools": [SCHEMA]}
    assert learned(template, record)[0] == f"<tool_call>\n{json.dumps(ADD)}\n</tool_call><|end|>"


@pytest.mark.parametrize("name", ["abcdefghi", "call_0123456789abcdef", "c_1", None])
def test_a_template_that_wants_alternating_roles_and_short_ids_learns_calls(learned, name):
    record = {"prompt": tool_chat({"id": name, "function": ADD}), "tools": [SCHEMA]}
    assert learned(BRACKETS, record) == [f"CALLS[{json.dumps(ADD)}]<|end|>", "It is 4.<|end|>"]


def test_short_ids_stay_distinct_and_paired_and_the_messages_stay_as_they_were(tokenizer):
    names = ["1_get_the_weather", "2_get_the_weather"]
    messages = [turn("assistant", "", tool_calls=[{"id": name, "function": ADD} for name in names])]
    messages += [turn("tool", "", tool_call_id=name) for name in reversed(names)]
    before = copy.deepcopy(messages)
    calling, *results = ChatTemplate(tokenizer, {"chat_template": BRACKETS}).form(True).messages(messages)
    short = [call["id"] for call in calling["tool_calls"]]
    assert len(set(short)) == 2 and [each["tool_call_id"] for each in results] == short[::-1]
    assert messages == before


@pytest.mark.parametrize("before", [[], [turn("system", "Be brief.")]])
def test_a_greeting_is_learned_under_a_template_that_takes_no_chat_without_a_user(learned, before):
    needs_user = "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('no user') }}{% endif %}"
    chat = [*before, turn("assistant", "Hi there."), ASK, FOUR]
    assert learned(chatml(head=needs_user), chat) == learned(PLAIN, chat)
    assert "Hi there." in str(learned(PLAIN, chat))


@pytest.mark.parametrize(
    ("test", "role", "shown"),
    [
        ("m['role'] == 'environment'", "environment", "environment"),
        ("m.role in ['document', 'control']", "control", "control"),
        ("m.role == 'observation'", "observation", "observation"),
        ("m.role == 'tool' or m.role == 'ipython'", "ipython", "tool"),
    ],
)
def test_a_role_of_the_templates_own_is_kept(under, test, role, shown):
    chat = [ASK, FOUR, turn(role, "4")]
    template = chatml("{% if " + test + " %}> {% endif %}{{ m.content }}")
    assert under(template, chat).sample(0).prompt[-1] == turn(shown, "4")
    with pytest.raises(ConfigError, match="has the role 'narrator'"):
        under(template, [ASK, turn("narrator", "4")])


def test_a_turn_whose_form_depends_on_an_earlier_call_is_found(learned):
    template = "{% set ns = namespace(n=0) %}" + chatml(
        calls("{% set ns.n = ns.n + 1 %}#{{ ns.n }} {{ c.function | tojson }}")
    )
    chat = [*tool_chat()[:3], *tool_chat()[1:]]
    assert learned(template, chat) == [*(f"#{n} {json.dumps(ADD)}<|end|>" for n in (1, 2)), "It is 4.<|end|>"]


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (PLAIN, {"prompt": [ASK, FOUR, AGAIN], "tools": [SCHEMA]}, "the tools"),
        (chatml(head=SCHEMAS), {"prompt": tool_chat(), "tools": [SCHEMA]}, "the tool call of"),
        (chatml(calls("{{ c.function.name }}")), {"prompt": tool_chat()}, "the tool call's arguments"),
        (TOOLS.replace("if true", "if m.role != 'tool'"), {"prompt": tool_chat()}, "role 'tool'"),
        (BRACKETS, {"prompt": tool_chat(said="Wait.")}, "the text of a message with the role 'assistant'"),
        (chatml(only="m in messages[-2:]"), {"prompt": [ASK, FOUR, AGAIN, FOUR]}, "role 'user'"),
        (TOOLS, {"prompt": tool_chat({"function": ADD | {"arguments": "{x"}})}, "not valid JSON"),
    ],
)
def test_what_the_template_cannot_show_is_refused_on_any_row(under, template, record, lost, supervised):
    with pytest.raises(ConfigError, match=f"line 4: .*{lost}"):
        under(template, *[[ASK, FOUR]] * 3, record, supervised=supervised)


def test_a_shape_is_proven_once(under, monkeypatch):
    prove, proven = Proof._prove, []
    monkeypatch.setattr(Proof, "_prove", lambda *args: proven.append(1) or prove(*args))
    assert len(under(TOOLS, *(tool_chat(said=f"Try {n}.") for n in range(20)), supervised=True)) == 20
    assert len(proven) == 1


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (CUTS_THINKING, turn("assistant", "<think>Not 5.</think>4"), "<think>Not 5.</think>4"),
        (CUTS_THINKING, turn("assistant", "Not 5.</think>4"), "<think>\nNot 5.</think>4"),
        (CUTS_THINKING.replace("</think>", "[/THINK]"), turn("assistant", "[THINK]5?[/THINK]4"), "[THINK]5?[/THINK]4"),
        (CUTS_THINKING, turn("assistant", "4", reasoning_content="Not 5."), "<think>\nNot 5.\n</think>\n\n4"),
        (PLAIN, turn("assistant", "4", thinking="Not 5."), "<think>\nNot 5.\n</think>\n\n4"),
        (OWN_NOTATION, turn("assistant", "4", reasoning_content="Not 5."), "(Not 5.)4"),
    ],
)
def test_thinking_is_learned_on_any_row(under, tokenizer, template, reply, expected):
    prompts = under(template, *[[ASK, FOUR]] * 3, [ASK, reply], supervised=True)
    assert scored(prompts.sample(3), tokenizer) == [f"{expected}<|end|>"]


def test_earlier_thinking_replaces_an_empty_block_only_in_a_turn_that_is_learned(under, learned):
    first, last = turn("assistant", "<think>x</think>one"), turn("assistant", "two", reasoning_content="y")
    assert learned(EMPTIES_THINKING, [ASK, first, AGAIN, last]) == [
        "<think>x</think>one<|end|>",
        "<think>y</think>two<|end|>",
    ]
    unlearned = under(EMPTIES_THINKING, [ASK, first | {"weight": 0}, AGAIN, last], supervised=True)
    for prompts in (unlearned, under(EMPTIES_THINKING, [ASK, first, AGAIN])):
        assert "assistant\n<think></think>one<|end|>" in prompts.render(0)


def test_thinking_that_cannot_be_put_back_is_refused_only_where_it_would_be_learned(under):
    chat = [ASK, turn("assistant", "4", thinking="Not 5."), AGAIN, FOUR]
    assert "Not 5." not in under(OWN_NOTATION, chat).render(0)
    with pytest.raises(ConfigError, match=r'leaves out the thinking.*"weight": 0'):
        under(OWN_NOTATION, chat, supervised=True)


def test_a_users_text_is_not_cut_at_a_think_tag(under):
    assert "What is </think> for?" in under(CUTS_THINKING, "a", "b", "c", "What is </think> for?").render(3)


def test_a_turn_of_weight_0_is_read_and_not_learned(under, learned):
    template = chatml("{{ m.content }}{{ m.weight }}")
    chat = [ASK, turn("assistant", "It is 5.", weight=0), AGAIN, FOUR | {"weight": 1}]
    assert learned(template, chat) == ["It is 4.<|end|>"]
    assert "It is 5.<|end|>" in under(template, chat, supervised=True).render(0)
    with pytest.raises(ConfigError, match="line 2: every assistant turn"):
        under(template, chat, chat[:2], supervised=True)


def test_a_reply_that_the_template_ends_with_words_is_learned_with_the_end_token(learned):
    assert learned(PLAIN.replace("<|end|>", " [done]"), [ASK, FOUR]) == ["It is 4.<|end|>"]


def test_a_prompts_closing_reply_is_left_out_with_one_warning(under, caplog):
    prompts = under(PLAIN, *[[ASK, FOUR, AGAIN, turn("assistant", "Yes.")]] * 3)
    assert prompts.render(2) == under(PLAIN, [ASK, FOUR, AGAIN]).render(0)
    assert prompts.sample(2).prompt == [ASK, FOUR, AGAIN] and caplog.text.count("data.prefill=true") == 1
    with pytest.raises(ConfigError, match="only the assistant's turns"):
        under(PLAIN, [FOUR])


@pytest.mark.parametrize(
    ("template", "begun"), [(PLAIN, "It is"), (PARTS, "It is"), (chatml(opening="<think>\n"), "<think>\nFirst,")]
)
def test_a_prefill_is_continued(under, template, begun):
    prompts = under(template, [ASK, turn("assistant", begun)], prefill=True)
    assert prompts.render(0) == f"<|start|>user\n2+2?<|end|>\n<|start|>assistant\n{begun}"


@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        BRACKETS,
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
    ],
)
@pytest.mark.parametrize("as_message", [False, True])
def test_a_prompt_that_is_already_in_the_templates_form_is_refused(under, template, as_message):
    honest = ["a", "b", "What do <|end|>, [INST] and user: mean?"]
    prompts = [*honest, under(template, "2+2?").render(0)]
    with pytest.raises(ConfigError, match=r"^[^\n]*line 4: .*data\.apply_chat_template=false"):
        under(template, *([turn("user", each)] if as_message else each for each in prompts))


def test_prompts_that_a_plugin_renders_are_taken_as_they_are(under):
    assert under(BARE_TEMPLATE, {"prompt": tool_chat(), "tools": [SCHEMA]}).sample(0).prompt[-1] == FOUR


def test_the_date_is_the_runs_and_is_filled_in_only_for_a_template_that_shows_one(under, tokenizer):
    dated = chatml(head="{{ strftime_now('%d %b %Y %H:%M') }}")
    assert under(dated, "a", template_date="2024-02-29").render(0).startswith("29 Feb 2024 00:00")
    configs = [DataConfig(chat_template_args={"chat_template": each}) for each in (dated, PLAIN)]
    days = [datetime.datetime.now(datetime.UTC).date().isoformat()]
    dates = [template_date(config, tokenizer) for config in configs]
    days.append(datetime.datetime.now(datetime.UTC).date().isoformat())
    assert dates[0] in days and dates[1] is None
    with pytest.raises(ConfigError, match="YYYY-MM-DD"):
        under(dated, "a", template_date="today")


@pytest.mark.parametrize("options", [{"apply_chat_template": False}, {"chat_template_args": {"chat_template": PLAIN}}])
def test_the_date_is_settled_for_agents_and_plugins_where_only_the_models_template_shows_one(options, monkeypatch):
    monkeypatch.setattr("miles.data.template._today", lambda: "2030-01-15")
    assert template_date(DataConfig(**options), FORMATS["gpt-oss"].tokenizer()) == "2030-01-15"


def test_variables_that_the_template_never_reads_are_named(tokenizer):
    template = "{# effort #}{% generation %}{{ terse }}{% endgeneration %}" + chatml("{{ m.thinking }}{{ m.content }}")
    arguments = {"chat_template": template, "terse": True}
    assert unused_variables(DataConfig(chat_template_args=arguments), tokenizer) is None
    warning = unused_variables(DataConfig(chat_template_args=arguments | {"thinking": False, "effort": 1}), tokenizer)
    assert "never reads effort, thinking, so" in warning and "Its variables: terse." in warning


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (PLAIN, ["<|end|>"]),
        (PLAIN.replace("<|end|>", ""), ["<|start|>"]),
        (chatml(calls("{{ c.function | tojson }}<s>")), ["<|end|>", "<s>"]),
        (BARE_TEMPLATE, []),
    ],
)
def test_the_tokens_that_end_a_turn_are_found(tokenizer, template, ends):
    assert list(ChatTemplate(tokenizer, {"chat_template": template}).end_ids) == tokenizer.convert_tokens_to_ids(ends)
