"""OpenAI's Responses, as its clients, its Agents SDK and Codex send and read them."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from miles.agents.gateway import asking, fields, openai_common, responses_items
from miles.agents.gateway.asking import Asked, Choice, Tool
from miles.agents.gateway.fields import Given, Needed, Only, Overruled, Table, inert
from miles.agents.gateway.responses_items import Item, Stored
from miles.chat.codec import Answer, Refusal

NAME = "responses"
KEEP_ALIVE, too_long, error = openai_common.KEEP_ALIVE, openai_common.too_long, openai_common.error

_ENCRYPTED, _LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"
# The others would add to items that no response here has.
_INCLUDED = rf"^({_ENCRYPTED}|{_LOGPROBS}|message\.input_image\.image_url|\w+_call(_output)?\..+)$"
_TOO_LONG = Overruled("A history that is too long for the context gets an error, and is never cut.")
REQUEST: Table = openai_common.REQUEST | {
    "input": str | list,
    "instructions": str,
    "previous_response_id": str,
    "store": bool,
    "tool_choice": Literal["auto", "none", "required"] | dict,
    "text": {"format": dict, "verbosity": openai_common.VERBOSITY},
    "reasoning": {"effort": str, "summary": str, "generate_summary": str, "context": Only("auto")},
    "max_output_tokens": openai_common.Budget,
    "include": list[Annotated[str, msgspec.Meta(pattern=_INCLUDED)]],
    "metadata": dict,
    "truncation": Literal["auto", "disabled"],
    "background": Only(False),
    **inert("client_metadata", "stream_options"),
    **inert("max_tool_calls"),  # It counts only the tools that OpenAI's servers run.
}
_ANY_TOOL: Table = {"allowed_callers": Only(["direct"]), "defer_loading": Only(False)}
_FUNCTION: Table = {"name": Needed(str), "description": str, "parameters": dict, "strict": fields.STRICT}
_IN_A_NAMESPACE: dict[str, Table] = {
    "function": _ANY_TOOL | _FUNCTION | {"output_schema": dict},
    "custom": _ANY_TOOL | asking.CUSTOM_TOOL,
}
_TOOLS = _IN_A_NAMESPACE | {"namespace": {"name": Needed(str), "description": str, "tools": Needed(list)}}
_NAMED: dict[str, Table] = {kind: {"name": Needed(str), "namespace": str} for kind in _IN_A_NAMESPACE}
_CHOICES = _NAMED | {"allowed_tools": {"mode": Literal["auto", "required"], "tools": Needed(list)}}
_FORMATS: dict[str, Table] = {"text": {}, "json_object": {}, "json_schema": asking.SCHEMA}
_ECHOED = ("instructions", "previous_response_id", "max_output_tokens", "metadata")
# For each list of parts in an item: the name of its index, and of the events about a part.
_PART_EVENTS = {"summary": ("summary_index", "reasoning_summary_part"), "content": ("content_index", "content_part")}
_CALL_EVENTS = {"arguments": "function_call_arguments", "input": "custom_tool_call_input"}


@dataclass(frozen=True)
class _Asked(Asked):
    """A call of this API. `history` is all of its items, with those of the response that it follows."""

    request: Given = field(default_factory=dict)
    history: list[Item] = field(default_factory=list)
    stored: Stored = field(default_factory=Stored)


def read(body: Any, stored: Stored) -> Asked:
    request = fields.read(REQUEST, body)
    if request["truncation"] == "auto":
        fields.overrule("truncation", _TOO_LONG)
    sent = [{"role": "user", "content": request["input"]}] if isinstance(request["input"], str) else request["input"]
    earlier = stored.history(request["previous_response_id"]) if request["previous_response_id"] else []
    items = [*fields.numbered(earlier, "previous_response_id")]
    items += [(stored.resolved(item, where), where) for item, where in fields.numbered(sent, "input")]
    if not items:
        raise Refusal("input is empty. Give a text or a list of items.", param="input")
    system = [{"role": "system", "content": request["instructions"]}] if request["instructions"] else []
    form = fields.read_kind(_FORMATS, request["text"]["format"] or {}, "text.format", "text")
    return _Asked(
        messages=system + responses_items.messages(items),
        model=request["model"] or "",
        max_tokens=request["max_output_tokens"],
        stream=bool(request["stream"]),
        wants_logprobs=_LOGPROBS in (request["include"] or ()),
        request=request,
        history=[item for item, _ in items],
        stored=stored,
        **openai_common.reasoning(request["reasoning"]["effort"]),
        **asking.terms(
            list(_tools(request["tools"], "tools")),
            _choice(request["tool_choice"] or "auto"),
            one_call=request["parallel_tool_calls"] is False,
            reply_format=None if form["type"] == "text" else form,
        ),
    )


def whole(asked: _Asked, answer: Answer) -> dict[str, Any]:
    """Also stores the response, unless the client has said not to."""
    request, response_id, is_cut = asked.request, f"resp_{secrets.token_hex(12)}", answer.finish == "length"
    summarized = bool(request["reasoning"]["summary"] or request["reasoning"]["generate_summary"])
    encrypted = _ENCRYPTED in (request["include"] or ())
    output = responses_items.output(asked, answer, summarized=summarized, encrypted=encrypted)
    if request["store"] is not False:
        asked.stored.add(response_id, asked.history, output)
    return {name: request[name] for name in _ECHOED} | {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": asked.model,
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "error": None,
        "output": output,
        "tools": request["tools"] or [],
        "tool_choice": request["tool_choice"] or "auto",
        "parallel_tool_calls": not asked.one_call,
        "usage": {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    }


def streamed(asked: _Asked, answer: Answer) -> Iterator[str]:
    response = whole(asked, answer)
    begun: dict[str, Any] = response | {
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    events: list[tuple[str, dict[str, Any]]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(response["output"]):
        events += [(kind, data | {"output_index": index}) for kind, data in _item_events(item)]
    events.append((response["status"], {"response": response}))
    return (_event(f"response.{kind}", number, data) for number, (kind, data) in enumerate(events))


def streamed_error(refusal: Refusal) -> str:
    """OpenAI's client raises for the `error` field, and Codex for the failed response."""
    failure = error(refusal)["error"] | {"code": refusal.code or "server_error"}
    response = {"id": "", "object": "response", "status": "failed", "output": [], "error": failure}
    return _event("response.failed", 0, {"response": response, "error": failure})


def _item_events(item: Item) -> Iterator[tuple[str, dict[str, Any]]]:
    lists, texts = ([name for name in names if name in item] for names in (_PART_EVENTS, _CALL_EVENTS))
    empty: Item = {name: [] for name in lists} | dict.fromkeys(texts, "")
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    for name in lists:
        index_name, part_event = _PART_EVENTS[name]
        for index, part in enumerate(item[name]):
            at = {"item_id": item["id"], index_name: index}
            text_event = "reasoning_summary_text" if name == "summary" else part["type"]
            scores = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield f"{part_event}.added", at | {"part": part | {"text": ""} | {key: [] for key in scores}}
            yield f"{text_event}.delta", at | scores | {"delta": part["text"]}
            yield f"{text_event}.done", at | scores | {"text": part["text"]}
            yield f"{part_event}.done", at | {"part": part}
    for name in texts:
        yield f"{_CALL_EVENTS[name]}.delta", {"item_id": item["id"], "delta": item[name]}
        yield f"{_CALL_EVENTS[name]}.done", {"item_id": item["id"], "name": item["name"], name: item[name]}
    yield "output_item.done", {"item": item}


def _event(kind: str, number: int, data: dict[str, Any]) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, 'sequence_number': number, **data})}\n\n"


def _tools(values: list[Any] | None, path: str, namespace: Given | None = None) -> Iterator[Tool]:
    """No template has namespaces. One becomes the start of its tools' names, and of the first one's description."""
    name, preface = (namespace["name"], namespace["description"]) if namespace else (None, None)
    for value, where in fields.numbered(values, path):
        given = fields.read_kind(_IN_A_NAMESPACE if namespace else _TOOLS, value, where)
        if given["type"] == "namespace":
            yield from _tools(given["tools"], f"{where}.tools", given)
            continue
        returns = given.get("output_schema") and f"It returns: {json.dumps(given['output_schema'], ensure_ascii=False)}"
        about = [preface and f"About {name}: {preface}", given["description"], returns]
        given["description"], preface = "\n".join(filter(None, about)) or given["description"], None
        if given["type"] == "custom":
            yield asking.custom(given, where, name)
        else:
            yield asking.function(given["name"], given["description"], given["parameters"], name)


def _choice(value: str | dict[str, Any]) -> Choice:
    if isinstance(value, str):
        return openai_common.CHOICES[value]
    given = fields.read_kind(_CHOICES, value, "tool_choice")
    is_one = given["type"] != "allowed_tools"
    listed = fields.numbered(given.get("tools"), "tool_choice.tools")
    tools = [given] if is_one else [fields.read_kind(_NAMED, *each) for each in listed]
    names = [asking.shown_name(tool["name"], tool["namespace"]) for tool in tools]
    return Choice(is_one or given["mode"] == "required", names)
