"""Anthropic's Messages, as its clients send and read them."""

import itertools
import json
import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from miles.agents.gateway import asking, content, fields
from miles.agents.gateway.anthropic_tools import BUILT_IN
from miles.agents.gateway.asking import Asked, Choice, Tool
from miles.agents.gateway.fields import SAMPLING, Given, Needed, Only, Overruled, Table, inert
from miles.chat.codec import Answer, Refusal
from miles.sample import Messages

NAME = "anthropic"
KEEP_ALIVE = 'event: ping\ndata: {"type": "ping"}\n\n'
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")  # It differs in each request, and nothing would be shared.
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_SIGNATURE = "miles"  # Clients drop thinking that has none.

_NO_BUDGET = Overruled("Thinking has no budget of its own. It counts towards max_tokens.")
_ALWAYS_SENT = Overruled("Thinking that is asked for is sent in full.")
_FORMATS: dict[str, Table] = {"json_schema": asking.SCHEMA}
REQUEST: Table = {
    "messages": Needed(Annotated[list, msgspec.Meta(min_length=1)]),
    "model": str,
    "system": content.Content,
    "tools": list,
    "tool_choice": dict,
    "output_config": {"format": dict, "effort": str},
    "output_format": dict,  # Its older place.
    "thinking": {"type": Needed(str), "budget_tokens": _NO_BUDGET, "display": str},
    "max_tokens": Annotated[int, msgspec.Meta(ge=0)],
    "stop_sequences": list[str],
    "stream": bool,
    "context_management": Overruled("The model reads the history as the agent sent it."),
    **dict.fromkeys(("temperature", "top_p", "top_k"), SAMPLING),
    **inert("cache_control", "metadata", "service_tier", "speed", "inference_geo"),
}
_MESSAGE: Table = {"role": Needed(str), "content": Needed(content.Content)}
_THINKING: Table = {"thinking": Needed(str)} | inert("type", "signature", "cache_control")
_CALL: Table = {"id": str, "name": Needed(str), "input": dict} | inert("type", "caller", "cache_control")
_RESULT: Table = {"tool_use_id": str, "content": content.Content, "is_error": bool} | inert("type", "cache_control")
_ANY_TOOL: Table = {
    "name": Needed(str),
    "input_examples": list,
    "strict": fields.STRICT,
    "allowed_callers": Only(["direct"]),
    "defer_loading": Only(False),
    **inert("cache_control", "eager_input_streaming"),
}
_TOOLS: dict[str, Table] = {
    "custom": _ANY_TOOL | {"description": str, "input_schema": Needed(dict)},
    **dict.fromkeys(BUILT_IN, _ANY_TOOL | inert("max_characters")),  # The client cuts its own output.
}
_ONE_CALL: Table = {"disable_parallel_tool_use": bool}
_CHOICES = dict.fromkeys(("auto", "any", "none"), _ONE_CALL) | {"tool": _ONE_CALL | {"name": Needed(str)}}


def read(body: Any, _: object = None) -> Asked:
    request = fields.read(REQUEST, body)
    system = _BILLING.sub("", content.text(request["system"], "system"))
    messages: Messages = [{"role": "system", "content": system}] if system else []
    for value, where in fields.numbered(request["messages"], "messages"):
        given = fields.read(_MESSAGE, value, where)
        sent = [{"type": "text", "text": given["content"]}] if isinstance(given["content"], str) else given["content"]
        blocks = list(fields.numbered(sent, f"{where}.content"))
        messages += [_from_assistant(blocks)] if given["role"] == "assistant" else _from_user(given["role"], blocks)
    choice = fields.read_kind(_CHOICES, request["tool_choice"] or {}, "tool_choice", "auto")
    form, thinking = request["output_config"]["format"] or request["output_format"], request["thinking"]["type"]
    if request["thinking"]["display"] == "omitted":
        fields.overrule("display", _ALWAYS_SENT)
    return Asked(
        messages=messages,
        model=request["model"] or "",
        max_tokens=request["max_tokens"],
        stop=list(filter(None, request["stop_sequences"] or [])),
        stream=bool(request["stream"]),
        thinking=thinking != "disabled" if thinking else None,
        effort=request["output_config"]["effort"],
        continues=given["role"] == "assistant" and bool(messages[-1]["content"]),
        **asking.terms(
            [_tool(*each) for each in fields.numbered(request["tools"], "tools")],
            _choice(choice),
            one_call=bool(choice["disable_parallel_tool_use"]),
            reply_format=fields.read_kind(_FORMATS, form, "output_config.format") if form else None,
        ),
    )


def whole(question: Asked, answer: Answer) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    if answer.thinking and question.thinking:  # A client that has not asked for it takes the first block for the text.
        blocks.append({"type": "thinking", "thinking": answer.thinking, "signature": _SIGNATURE})
    if answer.text or (answer.output_tokens and not answer.tool_calls):
        blocks.append({"type": "text", "text": answer.text})
    for call in answer.tool_calls:
        blocks.append({"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": call.arguments})
    at_sequence = answer.finish == "stop" and answer.stop_sequence
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": question.model,
        "content": blocks,
        "stop_reason": "stop_sequence" if at_sequence else _STOP_REASONS[answer.finish],
        "stop_sequence": at_sequence or None,
        "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
    }


def streamed(question: Asked, answer: Answer) -> Iterator[str]:
    message = whole(question, answer)
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    begun: dict[str, Any] = dict.fromkeys(ending) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield _event("message_start", message=message | begun)
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty: dict[str, Any] = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            names = [name for name in block if name != "type"]
            empty = dict.fromkeys(names, "")
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
        yield _event("content_block_start", index=index, content_block=block | empty)
        yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=ending, usage=message["usage"])
    yield _event("message_stop")


def too_long(tokens: int, limit: int) -> Refusal:
    return Refusal(f"prompt is too long: {tokens} tokens > {limit} maximum")  # Claude Code reads these words.


def error(refusal: Refusal) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _ERRORS.get(refusal.status, "api_error"), "message": str(refusal)}}


def streamed_error(refusal: Refusal) -> str:
    return _event("error", error=error(refusal)["error"])


def _event(kind: str, **data: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n"


def _tool(value: Any, where: str) -> Tool:
    given = fields.read_kind(_TOOLS, value, where, "custom")
    description, schema = BUILT_IN.get(given["type"]) or (given["description"], given["input_schema"])
    if examples := given["input_examples"]:
        description = f"{description or ''}\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return asking.function(given["name"], description, schema)


def _choice(given: Given) -> Choice:
    if given["type"] == "tool":
        return Choice(True, [given["name"]])
    return Choice(given["type"] == "any", [] if given["type"] == "none" else None)


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _from_assistant(blocks: list[tuple[Any, str]]) -> dict[str, Any]:
    parts, thoughts, calls = [], [], []
    for block, where in blocks:
        if _kind(block) == "thinking":
            thoughts.append(fields.read(_THINKING, block, where)["thinking"])
        elif _kind(block) == "tool_use":
            call = fields.read(_CALL, block, where)
            calls.append(asking.earlier_call(call["id"], call["name"], call["input"]))
        else:
            parts.append(content.part(block, where))
    return {
        "role": "assistant",
        "content": parts,
        "reasoning_content": "\n".join(thoughts) or None,
        "tool_calls": calls,
    }


def _from_user(role: str, blocks: list[tuple[Any, str]]) -> Iterator[dict[str, Any]]:
    for are_results, run in itertools.groupby(blocks, lambda each: _kind(each[0]) == "tool_result"):
        if are_results:
            yield from itertools.starmap(_result, run)
        else:
            yield {"role": role, "content": list(itertools.starmap(content.part, run))}


def _result(block: Any, where: str) -> dict[str, Any]:
    """No template has a place for `is_error`, so the text says it."""
    given = fields.read(_RESULT, block, where)
    text = content.text(given["content"], f"{where}.content")
    is_unsaid = given["is_error"] and not text.startswith("Error")
    return {"role": "tool", "tool_call_id": given["tool_use_id"], "content": f"Error: {text}" if is_unsaid else text}
