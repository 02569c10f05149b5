"""OpenAI's Chat Completions, as its clients send and read them."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from miles.agents.gateway import asking, content, fields, openai_common
from miles.agents.gateway.asking import Asked, Choice, Tool
from miles.agents.gateway.fields import INERT, Given, Needed, Only, Overruled, Table, inert
from miles.agents.gateway.openai_common import Budget
from miles.chat.codec import Answer, Refusal
from miles.data.forms import THINKING_FIELDS

NAME = "openai"
KEEP_ALIVE, too_long, error = openai_common.KEEP_ALIVE, openai_common.too_long, openai_common.error

REQUEST: Table = openai_common.REQUEST | {
    "messages": Needed(Annotated[list, msgspec.Meta(min_length=1)]),
    "tool_choice": Literal["auto", "none", "required"] | dict,
    "functions": list,
    "function_call": Literal["auto", "none"] | dict,
    "response_format": dict,
    "max_tokens": Budget,
    "max_completion_tokens": Budget,
    "stop": str | list[str],
    "logprobs": bool,
    "reasoning_effort": str,
    "chat_template_kwargs": {"enable_thinking": bool, "thinking": bool, "reasoning_effort": str},
    "stream_options": {"include_usage": bool, "include_obfuscation": INERT},
    "n": Only(1),
    "modalities": Only(["text"]),
    "verbosity": openai_common.VERBOSITY,
    **inert("store", "metadata", "prediction"),
}
_CALLED: Table = {"name": Needed(str), "arguments": str | dict, "parsed_arguments": INERT}
_MESSAGE: Table = {
    "role": Needed(str),
    "content": content.Content,
    "refusal": str,
    "name": str,
    "tool_calls": list,
    "tool_call_id": str,
    "function_call": _CALLED,
    **dict.fromkeys(THINKING_FIELDS, str),
    **content.CACHE_HINTS,
    **inert("id", "parsed", "provider_specific_fields"),  # The last is LiteLLM's copy of fields that are read here.
}
_CALLS: dict[str, Table] = {
    "function": {"id": str, "index": INERT, "function": Needed(dict)},
    "custom": {"id": str, "index": INERT, "custom": Needed(dict)},
}
_CUSTOM_CALL: Table = {"name": Needed(str), "input": Needed(str)}
_TOOLS: dict[str, Table] = {kind: {kind: Needed(dict)} | content.CACHE_HINTS for kind in ("function", "custom")}
_NAMED: Table = {"name": Needed(str)}
_CHOICES = _TOOLS | {"allowed_tools": {"allowed_tools": {"mode": Literal["auto", "required"], "tools": list}}}
_FORMATS: dict[str, Table] = {"text": {}, "json_object": {}, "json_schema": {"json_schema": asking.SCHEMA}}
_SPEAKER = Overruled("A message's name goes to the chat template, and few templates show it.")


@dataclass(frozen=True)
class _Asked(Asked):
    """A call of this API."""

    wants_usage: bool = False
    has_functions: bool = False  # The form that `tools` has replaced, with one call in a reply.


def read(body: Any, _: object = None) -> Asked:
    request = fields.read(REQUEST, body)
    if request["functions"] and request["tools"]:
        raise Refusal("functions and tools cannot both be given. Use tools.", param="functions")
    tools = [_tool(*each) for each in fields.numbered(request["tools"], "tools")]
    tools += [_function(*each) for each in fields.numbered(request["functions"], "functions")]
    form = fields.read_kind(_FORMATS, request["response_format"] or {}, "response_format", "text")
    switches, stop = request["chat_template_kwargs"], request["stop"]
    reasoning = openai_common.reasoning(request["reasoning_effort"] or switches["reasoning_effort"])
    if switched := [switches[name] for name in ("enable_thinking", "thinking") if switches[name] is not None]:
        reasoning["thinking"] = switched[0]
    return _Asked(
        messages=[_earlier(*each) for each in fields.numbered(request["messages"], "messages")],
        model=request["model"] or "",
        max_tokens=request["max_completion_tokens"] or request["max_tokens"],
        stop=list(filter(None, [stop] if isinstance(stop, str) else stop or [])),
        stream=bool(request["stream"]),
        wants_logprobs=bool(request["logprobs"]),
        wants_usage=bool(request["stream_options"]["include_usage"]),
        has_functions=bool(request["functions"]),
        **reasoning,
        **asking.terms(
            tools,
            _choice(request),
            one_call=request["parallel_tool_calls"] is False or bool(request["functions"]),
            reply_format=None if form["type"] == "text" else form.get("json_schema", {}),
        ),
    )


def whole(asked: _Asked, answer: Answer) -> dict[str, Any]:
    choice = {"index": 0, "message": _message(asked, answer), "logprobs": _logprobs(asked, answer)}
    choice["finish_reason"] = _finish(asked, answer)
    return _head(asked, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def streamed(asked: _Asked, answer: Answer) -> Iterator[str]:
    head, message = _head(asked, "chat.completion.chunk"), _message(asked, answer)
    for index, call in enumerate(message.get("tool_calls", [])):
        call["index"] = index
    last = {"index": 0, "delta": {}, "logprobs": _logprobs(asked, answer), "finish_reason": _finish(asked, answer)}
    yield _event(head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]})
    yield _event(head | {"choices": [last]})
    if asked.wants_usage:
        yield _event(head | {"choices": [], "usage": _usage(answer)})
    yield "data: [DONE]\n\n"


def streamed_error(refusal: Refusal) -> str:
    return _event(error(refusal))


def _earlier(value: Any, where: str) -> dict[str, Any]:
    given = fields.read(_MESSAGE, value, where)
    role = "tool" if given["role"] == "function" else given["role"]
    parts = content.parts(given["content"], f"{where}.content") + content.parts(given["refusal"] or None, where)
    calls = [_earlier_call(*each) for each in fields.numbered(given["tool_calls"], f"{where}.tool_calls")]
    if (older := given["function_call"])["name"]:
        calls.append(asking.earlier_call(None, older["name"], older["arguments"]))
    if given["name"] and role != "tool":
        fields.overrule("name", _SPEAKER)
    kept = {name: given[name] for name in ("name", "tool_call_id", *THINKING_FIELDS)}
    return {"role": role, "content": parts, "tool_calls": calls or None, **kept}


def _earlier_call(value: Any, where: str) -> dict[str, Any]:
    call = fields.read_kind(_CALLS, value, where, "function")
    if call["type"] == "custom":
        called = fields.read(_CUSTOM_CALL, call["custom"], f"{where}.custom")
        return asking.earlier_call(call["id"], called["name"], {"input": called["input"]})
    called = fields.read(_CALLED, call["function"], f"{where}.function")
    return asking.earlier_call(call["id"], called["name"], called["arguments"])


def _tool(value: Any, where: str) -> Tool:
    given = fields.read_kind(_TOOLS, value, where, "function")
    if given["type"] == "custom":
        return asking.custom(fields.read(asking.CUSTOM_TOOL, given["custom"], f"{where}.custom"), f"{where}.custom")
    return _function(given["function"], f"{where}.function")


def _function(value: Any, where: str) -> Tool:
    """The model is shown all of its fields, in their order, so they need no table."""
    name = _name(value, where)
    if value.get("strict"):
        fields.overrule("strict", fields.STRICT)
    return Tool(name, {"type": "function", "function": value})


def _name(value: Any, where: str) -> str:
    return str(fields.read(_NAMED, {"name": value.get("name")} if isinstance(value, dict) else value, where)["name"])


def _choice(request: Given) -> Choice:
    where = "tool_choice" if request["tool_choice"] else "function_call"
    if isinstance(value := request[where] or "auto", str):
        return openai_common.CHOICES[value]
    if where == "function_call":
        return Choice(True, [_name(value, where)])
    if allowed := fields.read_kind(_CHOICES, value, where).get("allowed_tools"):
        tools = fields.numbered(allowed["tools"], f"{where}.allowed_tools.tools")
        return Choice(allowed["mode"] == "required", [_tool(*each).name for each in tools])
    return Choice(True, [_tool(value, where).name])


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _head(asked: Asked, kind: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": asked.model,
    }


def _message(asked: _Asked, answer: Answer) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text or (None if answer.tool_calls else "")}
    if answer.thinking:
        message["reasoning_content"] = answer.thinking
    for call in answer.tool_calls:
        tool = asked.offered[call.name]
        kind, called = "custom" if tool.is_custom else "function", {"name": tool.name, **asking.payload(call, tool)}
        if asked.has_functions:
            message["function_call"] = called
        else:
            message.setdefault("tool_calls", []).append({"id": f"call_{call.id}", "type": kind, kind: called})
    return message


def _finish(asked: _Asked, answer: Answer) -> str:
    return "function_call" if asked.has_functions and answer.finish == "tool_calls" else answer.finish


def _logprobs(asked: Asked, answer: Answer) -> dict[str, Any] | None:
    return {"content": openai_common.logprobs(answer), "refusal": None} if asked.wants_logprobs else None


def _usage(answer: Answer) -> dict[str, int]:
    read, written = answer.input_tokens, answer.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
