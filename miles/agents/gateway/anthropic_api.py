"""Anthropic's Messages, as its clients send and read them."""

import itertools
import json
import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from miles.chat.codec import Answer, Question, Refusal
from miles.sample import Messages

NAME = "anthropic"
KEEP_ALIVE = 'event: ping\ndata: {"type": "ping"}\n\n'
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")  # It differs in each request, and nothing would be shared.
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_SIGNATURE = "miles"  # Clients drop thinking that has none.


class _Block(msgspec.Struct):
    """A piece of a message's content: text, thinking, a tool call or its result."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None


class _Message(msgspec.Struct):
    """One turn of the conversation."""

    role: str
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    """A tool that the agent offers."""

    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # Without one, it is a tool that Anthropic's servers define.


class _Request(msgspec.Struct):
    """The body of a call. What is not here is ignored, such as the temperature and cache_control."""

    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    model: str = ""
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None


def read(body: bytes) -> Question:
    request = msgspec.json.decode(body, type=_Request)
    system = _BILLING.sub("", _text(request.system))
    messages: Messages = [{"role": "system", "content": system}] if system else []
    for message in request.messages:
        blocks = [_Block("text", message.content)] if isinstance(message.content, str) else message.content
        messages += [_from_assistant(blocks)] if message.role == "assistant" else _from_user(message.role, blocks)
    choice = (request.tool_choice or {}).get("type")
    tools = [_schema(tool) for tool in request.tools or [] if tool.input_schema is not None and choice != "none"]
    return Question(
        messages=messages,
        tools=tools,
        model=request.model,
        max_tokens=request.max_tokens,
        stop=list(filter(None, request.stop_sequences or [])),
        stream=bool(request.stream),
        thinking=request.thinking.get("type") != "disabled" if request.thinking else None,
        continues=request.messages[-1].role == "assistant" and bool(messages[-1]["content"]),
        constrained=choice in ("any", "tool") or bool((request.output_config or {}).get("format")),
    )


def whole(question: Question, answer: Answer) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    if answer.thinking:
        blocks.append({"type": "thinking", "thinking": answer.thinking, "signature": _SIGNATURE})
    if answer.text or not answer.tool_calls:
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


def streamed(question: Question, answer: Answer) -> Iterator[str]:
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


def _schema(tool: _Tool) -> dict[str, Any]:
    described = {} if tool.description is None else {"description": tool.description}
    return {"type": "function", "function": {"name": tool.name, **described, "parameters": tool.input_schema}}


def _text(content: str | list[_Block] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in _parts(content or []))


def _parts(blocks: list[_Block]) -> list[dict[str, str]]:
    if others := {block.type for block in blocks} - {"text"}:
        raise Refusal(f"The model reads only text, and a message holds a block of type {others.pop()}.")
    return [{"type": "text", "text": block.text} for block in blocks]


def _from_assistant(blocks: list[_Block]) -> dict[str, Any]:
    calls = [block for block in blocks if block.type == "tool_use"]
    return {
        "role": "assistant",
        "content": _parts([block for block in blocks if block.type not in ("tool_use", "thinking")]),
        "reasoning_content": "\n".join(block.thinking for block in blocks if block.type == "thinking") or None,
        "tool_calls": [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.input}} for c in calls
        ],
    }


def _from_user(role: str, blocks: list[_Block]) -> Iterator[dict[str, Any]]:
    for are_results, run in itertools.groupby(blocks, lambda block: block.type == "tool_result"):
        if are_results:
            yield from ({"role": "tool", "tool_call_id": b.tool_use_id, "content": _text(b.content)} for b in run)
        else:
            yield {"role": role, "content": _parts(list(run))}
