"""The parts of a message's content, in all three APIs. Only this file knows which kinds the model can read."""

from typing import Any

from miles.agents.gateway import fields
from miles.agents.gateway.fields import Needed, Only, Table, inert
from miles.chat.codec import Refusal

Content = str | list[Any]
Part = dict[str, Any]

CACHE_HINTS = inert("cache_control", "prompt_cache_breakpoint")
# Clients send a reply back with what they, or the gateway, have added to it.
_TEXT = {"text": Needed(str)} | CACHE_HINTS | inert("logprobs", "parsed", "parsed_output")
_DOCUMENT = {"source": Needed(dict), "title": str, "context": str, "citations": {"enabled": Only(False)}}
_KINDS: dict[str, Table] = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), _TEXT),
    "refusal": {"refusal": Needed(str)},
    "document": _DOCUMENT | CACHE_HINTS,
}
_SOURCES: dict[str, Table] = {
    "text": {"data": Needed(str), "media_type": Only("text/plain")},
    "content": {"content": Needed(Content)},
}
_MEDIA = ("image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file")


def parts(content: Content | None, where: str) -> list[Part]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part(*each) for each in fields.numbered(content, where)]


def text(content: Content | None, where: str) -> str:
    """For a place that holds one text, such as a tool's result."""
    return "\n".join(each["text"] for each in parts(content, where))


def part(value: Any, where: str) -> Part:
    if isinstance(value, dict) and value.get("type") in _MEDIA:
        raise Refusal(f"The model reads only text, and {where} is of type {value['type']}.", param=where)
    given = fields.read_kind(_KINDS, value, where)
    if given["type"] != "document":
        return {"type": "text", "text": given.get("text", given.get("refusal"))}
    source = fields.read_kind(_SOURCES, given["source"], f"{where}.source")
    body = text(source.get("data", source.get("content")), f"{where}.source.content")
    return {"type": "text", "text": "\n".join(filter(None, [given["title"], given["context"], body])) + "\n"}
