"""Takes images through a chat template as parts, so that it writes around them what it would for the processor."""

import re
from typing import Any

from miles.image import MARK

PLACEHOLDER = r"(?:<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<image>)"
_BEFORE_A_MARK = re.compile(f"{PLACEHOLDER}(?={MARK.pattern})")


def has_placeholder(text: str) -> bool:
    return bool(re.search(PLACEHOLDER, text))


def with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Each mark stays, after a part for its image. Templates take such parts only from users and tools."""
    content = message["content"]
    text = content[0]["text"] if isinstance(content, list) else content or ""
    if message["role"] not in ("user", "tool") or not MARK.search(text):
        return message
    first, *marked = re.split(f"(?={MARK.pattern})", text)
    parts = [part for each in marked for part in ({"type": "image"}, {"type": "text", "text": each})]
    return message | {"content": [{"type": "text", "text": first}] * bool(first) + parts}


def without_placeholders(text: str) -> str:
    """The marks stand for those."""
    return _BEFORE_A_MARK.sub("", text)
