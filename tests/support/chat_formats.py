"""How each family writes a chat. The templates are small, and have the markers and the habits of the published ones."""

import re
from dataclasses import dataclass, replace

from miles.data.template import ChatTemplate
from tests.support.chat import byte_tokenizer

THOUGHT, ARGUMENTS = "Maybe 7.", {"city": "Zürich", "days": 2}
_JSON = '{"city": "Zürich", "days": 2}'
_PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
SCHEMA = {"name": "weather", "description": "Now.", "parameters": {"type": "object", "properties": _PROPERTIES}}
TOOLS = [{"type": "function", "function": SCHEMA}]
_MARKER = re.compile(r"<[|｜][^<>]+>|<\w+_of_turn>|\[gMASK\]|<sop>")
_TAG = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>")


@dataclass(frozen=True)
class ChatFormat:
    """A template, and what its model samples after the opening of a turn."""

    template: str
    eos: str
    answer: str  # "12", and the token that ends the turn.
    thinking: str = ""  # THOUGHT, before an answer or a call.
    call: str = ""  # "One moment.", a call of the tool with ARGUMENTS, and the token that ends the turn.

    def tokenizer(self):
        tokenizer, text = byte_tokenizer(), self.template + self.answer + self.call
        tokenizer.add_special_tokens({"eos_token": self.eos, "extra_special_tokens": sorted({*_MARKER.findall(text)})})
        tokenizer.add_tokens(sorted({*_TAG.findall(text)}))
        tokenizer.chat_template = self.template
        return tokenizer

    def end_ids(self):
        return ChatTemplate(self.tokenizer(), {}).end_ids


def _each_message(body, head="", opening=""):
    """`is_recent` is true after the user's last message. Jinja would drop a new line that follows a statement."""
    last_user = "{% set ns = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    last_user += "{% set ns.user = loop.index %}{% endif %}{% endfor %}"
    loop = f"{{% for m in messages %}}{{% set is_recent = loop.index > ns.user %}}{body}{{% endfor %}}"
    whole = f"{last_user}{head}{loop}{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    return whole.replace("\n", "{{ '\\n' }}")


def _each_call(body, between=""):
    return (
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
        f"{body}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


def _if(test, body, otherwise=""):
    return f"{{% if {test} %}}{body}{{% else %}}{otherwise}{{% endif %}}"


def _each_argument(body):
    return f"{{% for key, value in f.arguments.items() %}}{body}{{% endfor %}}"


def _chatml(reply, opening="", head="", end="<|im_end|>\n", shows_tools=True):
    listed = _if("tools", "<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n") if shows_tools else ""
    turn = "<|im_start|>{{ m.role }}\n" + _if(_ASSISTANT, reply + end, "{{ m.content }}<|im_end|>\n")
    return _each_message(turn, head + listed, f"<|im_start|>assistant\n{opening}")


def _glm(space, no_thinking, opening):
    pair = f"<arg_key>{{{{ key }}}}</arg_key>{space}<arg_value>{_VALUE}</arg_value>{space}"
    reply = space + _if("is_recent and m.reasoning_content", f"<think>{_THINKING}</think>", no_thinking)
    reply += _if(_TEXT, f"{space}{{{{ {_TEXT} }}}}")
    reply += _each_call(f"{space}<tool_call>{{{{ f.name }}}}{space}{_each_argument(pair)}</tool_call>")
    role = _if("m.role == 'tool'", "<|observation|>", _if("m.role == 'user'", "<|user|>", "<|system|>"))
    turn = _if(_ASSISTANT, f"<|assistant|>{reply}", role + space + "{{ m.content }}")
    return _each_message(turn, "[gMASK]<sop>" + _if("tools", "<|system|>{{ tools | tojson }}"), opening)


def _deepseek(call, opening="", has_calls="m.tool_calls", text="{{ m.content.split('</think>')[-1] }}"):
    calls = "{{ m.content or '' }}<｜tool▁calls▁begin｜>"
    calls += _each_call(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>") + "<｜tool▁calls▁end｜>"
    result = "<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>"
    others = _if("m.role == 'tool'", result, _if("m.role == 'user'", "<｜User｜>") + "{{ m.content }}")
    turn = _if(_ASSISTANT, f"<｜Assistant｜>{_if(has_calls, calls, text)}{_DEEPSEEK_END}", others)
    return _each_message(turn, opening=f"<｜Assistant｜>{opening}")


def _deepseek_call(call):
    return f"One moment.\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


def _harmony():
    both = _if("m.content and m.thinking", "{{ raise_exception('Give the text or the thinking.') }}")
    analysis = "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>"
    is_answered = "messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list"
    call = both + _if(f"(m.thinking or m.content) and not {is_answered}", analysis)
    call += "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    call += "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    final = "<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    answer = _if("loop.last", _if("m.thinking", analysis) + final + "<|return|>", final + "<|end|>")
    turn = _if(_ASSISTANT, _if("m.tool_calls", call, answer), "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>")
    head = "<|start|>system<|message|>{{ strftime_now('%F') }}" + _if("tools", "{{ tools | tojson }}") + "<|end|>"
    return _each_message(turn, head, "<|start|>assistant")


def _kimi():
    call = "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
    calls = _if("m.tool_calls", f"<|tool_calls_section_begin|>{_each_call(call)}<|tool_calls_section_end|>")
    turn = _if(_ASSISTANT, "<|im_assistant|>", _if("m.role == 'user'", "<|im_user|>", "<|im_system|>"))
    turn += "{{ m.role }}<|im_middle|>" + _if("m.role == 'tool'", "## Return of {{ m.tool_call_id }}\n")
    head = _if("tools", "<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>")
    return _each_message(f"{turn}{{{{ m.content }}}}{calls}<|im_end|>", head, "<|im_assistant|>assistant<|im_middle|>")


_ASSISTANT, _TEXT = "m.role == 'assistant'", "m.content.split('</think>')[-1] | trim"
_THINKING, _VALUE = "{{ m.reasoning_content | trim }}", "{{ value if value is string else value | tojson }}"
_QWEN_THINKING = _if("is_recent", f"<think>\n{_THINKING}\n</think>\n\n") + f"{{{{ {_TEXT} }}}}"
_QWEN_PARAMETER = f"<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n"
_QWEN_XML = f"<tool_call>\n<function={{{{ f.name }}}}>\n{_each_argument(_QWEN_PARAMETER)}</function>\n</tool_call>"
_QWEN_JSON = "\n<tool_call>\n{{ {'name': f.name, 'arguments': f.arguments} | tojson }}\n</tool_call>"
_JSON_CALL = f'One moment.\n<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call><|im_end|>'
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"
_DEEPSEEK_FENCED = "{{ call.type }}<｜tool▁sep｜>{{ f.name }}\n```json\n{{ f.arguments + '' }}\n```"
_OLMO_CALL = "{{ f.name }}(" + _each_argument("{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}") + ")"
_OLMO_CALLS = _if("m.tool_calls", "<function_calls>" + _each_call(_OLMO_CALL, "\n") + "</function_calls>")
_OLMO_END = _if("loop.last", "{{ eos_token }}", "<|im_end|>\n")
_GEMMA_TURN = "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n{{ m.content | trim }}<end_of_turn>\n"
_GEMMA_ORDER = _if("m.role != loop.cycle('user', 'assistant')", "{{ raise_exception('Take turns.') }}")

_DEEPSEEK_V3 = ChatFormat(
    _deepseek(_DEEPSEEK_FENCED, text="{{ m.content }}"),
    _DEEPSEEK_END,
    f"12{_DEEPSEEK_END}",
    call=_deepseek_call(f"function<｜tool▁sep｜>weather\n```json\n{_JSON}\n```") + _DEEPSEEK_END,
)
# DeepSeek-V3's first template shows a turn's calls only if its content is null.
NULL_BESIDE_CALLS = replace(_DEEPSEEK_V3, template=_deepseek(_DEEPSEEK_FENCED, has_calls="m.content is none"))
FORMATS = {
    "qwen3.5": ChatFormat(
        _chatml(
            _QWEN_THINKING + _if(f"m.tool_calls and {_TEXT}", "\n\n") + _each_call(_QWEN_XML, "\n"),
            _if("enable_thinking is false", "<think>\n\n</think>\n\n", "<think>\n"),
        ),
        "<|im_end|>",
        "12<|im_end|>",
        f"{THOUGHT}\n</think>\n\n",
        "One moment.\n\n<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
    ),
    "qwen3-next": ChatFormat(
        _chatml(_QWEN_THINKING + _each_call(_QWEN_JSON), "<think>\n"),
        "<|im_end|>",
        "12<|im_end|>",
        f"{THOUGHT}\n</think>\n\n",
        _JSON_CALL,
    ),
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-r1": replace(
        _DEEPSEEK_V3, template=_deepseek(_DEEPSEEK_FENCED, "<think>\n"), thinking=f"{THOUGHT}\n</think>\n\n"
    ),
    "deepseek-v3.1": replace(
        _DEEPSEEK_V3,
        template=_deepseek("{{ f.name }}<｜tool▁sep｜>{{ f.arguments + '' }}"),
        call=_deepseek_call(f"weather<｜tool▁sep｜>{_JSON}") + _DEEPSEEK_END,
    ),
    "kimi-k2": ChatFormat(
        _kimi(),
        "[EOS]",
        "12<|im_end|>",
        call="One moment.<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|><|im_end|>",
    ),
    "glm-4.5": ChatFormat(
        _glm("\n", "<think></think>", "<|assistant|>"),
        "<|endoftext|>",
        "12<|user|>",
        f"\n<think>{THOUGHT}</think>\n",
        "One moment.\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
    ),
    "glm-4.7": ChatFormat(
        _glm("", "</think>", "<|assistant|>" + _if("enable_thinking is false", "</think>", "<think>")),
        "<|endoftext|>",
        "12<|user|>",
        f"{THOUGHT}</think>",
        "One moment.<tool_call>weather<arg_key>city</arg_key><arg_value>Zürich</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><|observation|>",
    ),
    "gpt-oss": ChatFormat(
        _harmony(),
        "<|return|>",
        "<|channel|>final<|message|>12<|return|>",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}<|call|>",
    ),
    "gemma-3": ChatFormat(
        _each_message(_GEMMA_ORDER + _GEMMA_TURN, opening="<start_of_turn>model\n"), "<eos>", "12<end_of_turn>"
    ),
    "smollm3": ChatFormat(
        _chatml("{{ m.content }}", head="{{ strftime_now('%F') }} Use <think>, </think> and <tool_call>."),
        "<|im_end|>",
        "12<|im_end|>",
        f"<think>\n{THOUGHT}\n</think>\n",
        _JSON_CALL,
    ),
    "olmo-3": ChatFormat(
        _chatml("{{ m.content }}" + _OLMO_CALLS, end=_OLMO_END),
        "<|endoftext|>",
        "12<|im_end|>",
        call='One moment.<function_calls>weather(city="Zürich", days=2)</function_calls><|im_end|>',
    ),
    "olmo-3-think": ChatFormat(
        _chatml("{{ m.content }}", "<think>", end=_OLMO_END, shows_tools=False),
        "<|endoftext|>",
        "12<|im_end|>",
        f"{THOUGHT}\n</think>\n\n",
    ),
}
CALLERS = [name for name, each in FORMATS.items() if each.call]
THINKERS = [name for name, each in FORMATS.items() if each.thinking]
