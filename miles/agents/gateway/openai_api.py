"""OpenAI's Chat Completions, as its clients send and read them."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from miles.chat.codec import Answer, Question, Refusal

NAME = "openai"
KEEP_ALIVE = ": waiting\n\n"
_Budget = Annotated[int, msgspec.Meta(ge=1)]


class _Request(msgspec.Struct):
    """The body of a call. What is not here is ignored, such as the temperature."""

    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    model: str = ""
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    max_tokens: _Budget | None = None
    max_completion_tokens: _Budget | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def read(body: bytes) -> Question:
    request = msgspec.json.decode(body, type=_Request)
    if request.n not in (None, 1):
        raise Refusal("n must be 1. Call again for another reply.")
    thinking = (request.chat_template_kwargs or {}).get("enable_thinking")
    is_forced = request.tool_choice not in (None, "none", "auto")
    return Question(
        messages=request.messages,
        tools=[] if request.tool_choice == "none" else request.tools or [],
        model=request.model,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=list(filter(None, [request.stop] if isinstance(request.stop, str) else request.stop or [])),
        stream=bool(request.stream),
        thinking=None if thinking is None else bool(thinking),
        constrained=is_forced or (request.response_format or {}).get("type", "text") != "text",
        wants_usage=bool((request.stream_options or {}).get("include_usage")),
    )


def whole(question: Question, answer: Answer) -> dict[str, Any]:
    choice = {"index": 0, "message": _message(answer), "logprobs": None, "finish_reason": answer.finish}
    return _head(question, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def streamed(question: Question, answer: Answer) -> Iterator[str]:
    head, message = _head(question, "chat.completion.chunk"), _message(answer)
    for index, call in enumerate(message.get("tool_calls", [])):
        call["index"] = index
    yield _event(head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]})
    yield _event(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": answer.finish}]})
    if question.wants_usage:
        yield _event(head | {"choices": [], "usage": _usage(answer)})
    yield "data: [DONE]\n\n"


def too_long(tokens: int, limit: int) -> Refusal:
    words = (
        f"This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens} tokens."
    )
    return Refusal(words, code="context_length_exceeded")


def error(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}


def streamed_error(refusal: Refusal) -> str:
    return _event(error(refusal))


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _head(question: Question, kind: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": question.model,
    }


def _message(answer: Answer) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text}
    if answer.thinking:
        message["reasoning_content"] = answer.thinking
    if answer.tool_calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [
            {
                "id": f"call_{call.id}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in answer.tool_calls
        ]
    return message


def _usage(answer: Answer) -> dict[str, int]:
    read, written = answer.input_tokens, answer.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
