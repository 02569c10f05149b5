"""The items of OpenAI's Responses API: from a client's history to messages, and from an answer to new items."""

import base64
import secrets
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from miles.agents.gateway import asking, content, fields, openai_common
from miles.agents.gateway.asking import Asked
from miles.agents.gateway.fields import Given, Needed, Only, Table, inert
from miles.chat.codec import Answer, Refusal
from miles.sample import Messages

Item = dict[str, Any]

_ANY = inert("id", "status")
_CALL = _ANY | {"call_id": Needed(str), "name": Needed(str), "namespace": str, "caller": Only({"type": "direct"})}
_RESULT = _ANY | {"call_id": Needed(str), "output": Needed(content.Content)} | inert("name", "namespace", "caller")
_ROLE = Literal["user", "assistant", "system", "developer"]
_KINDS: dict[str, Table] = {
    "message": _ANY | {"role": Needed(_ROLE), "content": Needed(content.Content)} | inert("phase"),
    "reasoning": _ANY | {"content": list, "summary": list, "encrypted_content": str},
    "function_call": _CALL | {"arguments": Needed(str)} | inert("parsed_arguments"),
    "custom_tool_call": _CALL | {"input": Needed(str)},
    "function_call_output": _RESULT,
    "custom_tool_call_output": _RESULT,
}
_PACKED = "miles:"  # Some clients send back only the encrypted form of thinking. Ours is no secret from them.


class Stored:
    """An attempt's earlier responses. Each item is held once, however many histories repeat it."""

    def __init__(self) -> None:
        self._histories: dict[str, list[bytes]] = {}
        self._outputs: dict[str, Item] = {}
        self._known: dict[bytes, bytes] = {}

    def add(self, response_id: str, history: list[Item], output: list[Item]) -> None:
        encoded = map(msgspec.json.encode, history + output)
        self._histories[response_id] = [self._known.setdefault(each, each) for each in encoded]
        self._outputs |= {item["id"]: item for item in output}

    def history(self, response_id: str) -> list[Item]:
        if response_id not in self._histories:
            message = f"previous_response_id: this attempt has stored no response {response_id!r:.80}."
            raise Refusal(message, code="previous_response_not_found", param="previous_response_id")
        return list(map(msgspec.json.decode, self._histories[response_id]))

    def resolved(self, item: Any, where: str) -> Any:
        """The item itself, if this only refers to one."""
        if not (isinstance(item, dict) and (item.get("type") == "item_reference" or list(item) == ["id"])):
            return item
        if str(item.get("id")) not in self._outputs:
            raise Refusal(f"{where}: this attempt has stored no item {item.get('id')!r:.80}.", param=where)
        return self._outputs[item["id"]]


def messages(items: Iterable[tuple[Item, str]]) -> Messages:
    """The items of one reply, which are its thinking, its text and its calls, become one message again."""
    found: Messages = []

    def reply(*without: str) -> dict[str, Any]:
        if not found or found[-1]["role"] != "assistant" or any(map(found[-1].get, without)):
            found.append({"role": "assistant", "content": []})
        return found[-1]

    for value, where in items:
        item = fields.read_kind(_KINDS, value, where, "message")
        if item["type"] == "reasoning":
            reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = _thinking(item, where) or None
        elif item["type"] in ("function_call", "custom_tool_call"):
            arguments = item["arguments"] if "arguments" in item else {"input": item["input"]}
            call = asking.earlier_call(item["call_id"], asking.shown_name(item["name"], item["namespace"]), arguments)
            reply().setdefault("tool_calls", []).append(call)
        elif item["type"] != "message":
            result = content.text(item["output"], f"{where}.output")
            found.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
        elif item["role"] == "assistant":
            reply("content")["content"] = content.parts(item["content"], f"{where}.content")
        else:
            found.append({"role": item["role"], "content": content.parts(item["content"], f"{where}.content")})
    return found


def output(asked: Asked, answer: Answer, *, summarized: bool, encrypted: bool) -> list[Item]:
    items: list[Item] = []
    if answer.thinking:
        thought = _new("reasoning", "rs", content=[{"type": "reasoning_text", "text": answer.thinking}])
        thought["summary"] = [{"type": "summary_text", "text": answer.thinking}] if summarized else []
        if encrypted:
            thought["encrypted_content"] = _PACKED + base64.b64encode(answer.thinking.encode()).decode()
        items.append(thought)
    if answer.text or not answer.tool_calls:
        logprobs = openai_common.logprobs(answer)
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": logprobs}
        status = "incomplete" if answer.finish == "length" else "completed"
        items.append(_new("message", "msg", role="assistant", content=[part], status=status))
    for call in answer.tool_calls:
        tool = asked.offered[call.name]
        kind, prefix = ("custom_tool_call", "ctc") if tool.is_custom else ("function_call", "fc")
        named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        items.append(_new(kind, prefix, call_id=f"call_{call.id}", **named, **asking.payload(call, tool)))
    return items


def _new(kind: str, prefix: str, **own: Any) -> Item:
    return {"type": kind, "id": f"{prefix}_{secrets.token_hex(12)}", "status": "completed", **own}


def _thinking(item: Given, where: str) -> str:
    """The item may have up to three copies of it."""
    if item["content"] or not (packed := item["encrypted_content"]):
        name = "content" if item["content"] else "summary"
        return content.text(item[name], f"{where}.{name}")
    try:
        if packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        pass
    raise Refusal(f"{where}.encrypted_content is not from this gateway, and cannot be read.", param=where)
