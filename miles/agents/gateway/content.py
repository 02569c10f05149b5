"""The parts of a message's content, in all three APIs. Only this file knows which kinds the model can read."""

from typing import Any

from miles.agents.gateway import fields, images
from miles.agents.gateway.fields import INERT, Needed, Only, Overruled, Table, inert
from miles.chat.codec import Refusal

Content = str | list[Any]
Part = dict[str, Any]

CACHE_HINTS = inert("cache_control", "prompt_cache_breakpoint")
# Clients send a reply back with what they, or the gateway, have added to it.
_TEXT = {"text": Needed(str)} | CACHE_HINTS | inert("id", "logprobs", "parsed", "parsed_output")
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
_FILE_SOURCES = ("base64", "url", "file")
_DETAIL = {"detail": Overruled("An image's size is the run's data.max_image_pixels.")}
_IMAGES: dict[str, Table] = {
    "image_url": {"image_url": {"url": str} | _DETAIL} | CACHE_HINTS,
    "input_image": {"image_url": Needed(str)} | _DETAIL | CACHE_HINTS,
    "image": {"source": {"type": Only("base64"), "data": str, "media_type": INERT}} | CACHE_HINTS,
}
_MEDIA = (*_IMAGES, "input_audio", "audio_url", "video_url", "file", "input_file")


def parts(content: Content | None, where: str) -> list[Part]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part(*each) for each in fields.numbered(content, where)]


def text(content: Content | None, where: str) -> str:
    """For a place that holds one text, such as a tool's result."""
    return "\n".join(each["text"] for each in parts(content, where))


def part(value: Any, where: str) -> Part:
    """An image becomes its mark."""
    if isinstance(value, dict) and value.get("type") in _MEDIA:
        if value["type"] in _IMAGES and images.can_see():
            return {"type": "text", "text": _image(fields.read_kind(_IMAGES, value, where), where)}
        readable = "text and images" if images.can_see() else "text"
        raise Refusal(f"The model reads only {readable}, and {where} is of type {value['type']}.", param=where)
    given = fields.read_kind(_KINDS, value, where)
    if given["type"] != "document":
        return {"type": "text", "text": given.get("text", given.get("refusal"))}
    if given["source"].get("type") in _FILE_SOURCES:  # As with an image, the model may have asked its tool for it.
        kind = given["source"]["type"]
        raise Refusal(f"The model reads only documents of text, and {where}.source has the type {kind!r}.", param=where)
    source = fields.read_kind(_SOURCES, given["source"], f"{where}.source")
    body = text(source.get("data", source.get("content")), f"{where}.source.content")
    return {"type": "text", "text": "\n".join(filter(None, [given["title"], given["context"], body])) + "\n"}


def _image(given: dict[str, Any], where: str) -> str:
    if given["type"] == "image":
        return images.mark_of(given["source"]["data"] or "", where)
    url = given["image_url"] if given["type"] == "input_image" else given["image_url"]["url"] or ""
    if not url.startswith("data:"):
        raise Refusal(f"{where} must hold its image as a data URL. Nothing is fetched.", param=where)
    return images.mark_of(url, where)
