"""The notations in which models call tools: which one a template uses, and the calls in a reply."""

import json
import re
from typing import Any

from miles.chat import glm_calls, harmony, json_calls, python_calls
from miles.chat.turn import ToolCall
from miles.data.forms import Tools, function_of

HARMONY, _PYTHON_CALLS = "gpt-oss", "olmo3"
_DEEPSEEK_CALLS, _KIMI_CALLS = "<｜tool▁calls▁begin｜>", "<|tool_calls_section_begin|>"
# The first parser whose markers are all in the template reads its calls.
# SGLang 0.5.23 guesses a parser from a template only for models that can think, so not for most of our families.
_MARKERS = {
    HARMONY: [harmony.CHANNEL],
    "kimi_k2": [_KIMI_CALLS],
    "deepseekv3": [_DEEPSEEK_CALLS, "```json"],
    "deepseekv31": [_DEEPSEEK_CALLS],
    "glm47": ["</arg_key><arg_value>"],
    "glm45": ["<arg_key>"],
    "qwen3_coder": ["<function="],
    "qwen": ["<tool_call>"],
    _PYTHON_CALLS: [python_calls.OPENER],
    "mistral": ["[TOOL_CALLS]"],
    "llama3": ["ipython"],
}
# These templates put nothing between a turn's text and its calls, so the text keeps its white space.
_TEXT_ENDS_AT = {
    "kimi_k2": _KIMI_CALLS,
    "deepseekv3": _DEEPSEEK_CALLS,
    "deepseekv31": _DEEPSEEK_CALLS,
    _PYTHON_CALLS: python_calls.OPENER,
}
# DeepSeek's templates show calls and their results, but never the tools.
_EXAMPLES = {
    parser: f"{_DEEPSEEK_CALLS}<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    for parser, call in [
        ("deepseekv3", 'function<｜tool▁sep｜>NAME\n```json\n{"PARAMETER": "VALUE"}\n```'),
        ("deepseekv31", 'NAME<｜tool▁sep｜>{"PARAMETER": "VALUE"}'),
    ]
}
# What opens and closes each call. SGLang 0.5.23 skips a bad one among others, and gives half of one that is not closed.
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_AROUND_A_CALL = {
    "qwen3_coder": ("<function=", "</function>"),
    "kimi_k2": ("<|tool_call_begin|>", "<|tool_call_end|>"),
    "deepseekv3": _DEEPSEEK_CALL,
    "deepseekv31": _DEEPSEEK_CALL,
}
_OPENERS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>", *_TEXT_ENDS_AT.values())
# Besides the openers: a harmony call as its parser leaves it in the text, and Llama 3's, which is bare JSON.
_CALL_SIGN = re.compile("|".join([*map(re.escape, _OPENERS), r"(?m:^to=\S+ )", r'\A\s*\{"name": "\w+", "parameters"']))


def parser_for(template: str) -> str | None:
    return next((name for name, markers in _MARKERS.items() if all(each in template for each in markers)), None)


def known_parsers() -> list[str]:
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    return [*FunctionCallParser.ToolCallParserEnum, _PYTHON_CALLS]


def introduction(parser: str | None, tools: Tools) -> str | None:
    """System text that offers the tools, for a template that does not. None if no example of a call is known."""
    if parser not in _EXAMPLES:
        return None
    schemas = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
    return f"# Tools\n\nYou may call these tools:\n{schemas}\n\nWrite a call in exactly this form:\n{_EXAMPLES[parser]}"


def checked_schemas(tools: Tools) -> list[Any]:
    """As SGLang's parsers take them. Raises for a schema that they could not use."""
    from sglang.srt.entrypoints.openai.protocol import Tool

    return [Tool.model_validate(tool) for tool in tools]


def split_calls(parser: str, reply: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """The text and the calls. A malformed call is the policy's mistake, and reaches the agent as text."""
    try:
        rest, found = _parse(parser, reply, tools)
        calls = [ToolCall(name, {**arguments}) for name, arguments in found if name in _by_name(tools)]
    except Exception:
        return reply, []
    if (
        not calls
        or len(calls) < len(found)
        or any(reply.count(x) != len(calls) for x in _AROUND_A_CALL.get(parser, ()))
    ):
        return reply, []
    return reply.partition(_TEXT_ENDS_AT[parser])[0] if parser in _TEXT_ENDS_AT else rest.strip(), calls


def tries_a_call(text: str) -> bool:
    """For the text of a reply from which no call could be read."""
    return bool(_CALL_SIGN.search(text))


def json_call(name: str, arguments: str, tools: Tools) -> ToolCall | None:
    """None unless the tool is on offer, and the arguments are a JSON object."""
    try:
        return ToolCall(name, {**json.loads(arguments)}) if name in _by_name(tools) else None
    except (ValueError, TypeError, RecursionError):
        return None


def _parse(parser: str, reply: str, tools: Tools) -> tuple[str, list[tuple[Any, Any]]]:
    if parser == _PYTHON_CALLS:
        return "", list(python_calls.read_calls(reply))
    if parser in ("glm45", "glm47"):
        return glm_calls.read_calls(reply, _by_name(tools))
    if parser in json_calls.NOTATIONS:
        return json_calls.read_calls(reply, json_calls.NOTATIONS[parser])
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    rest, found = FunctionCallParser(checked_schemas(tools), parser).parse_non_stream(reply)
    return rest, [(call.name, json.loads(call.parameters)) for call in found]


def _by_name(tools: Tools) -> dict[str, dict[str, Any]]:
    return {function["name"]: function for function in map(function_of, tools)}
