"""Values that must never be written or shown, and the references that stand in for them."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

_stand_ins: dict[str, str] = {}


def bearer(key: str | None) -> dict[str, str]:
    """The header that carries a key, if there is one."""
    return {"Authorization": f"Bearer {key.strip()}"} if key else {}


def hide(stand_ins: Mapping[str, str]) -> None:
    """From now on, in this process. Each key is a secret, and its value what to show instead."""
    _stand_ins.update(stand_ins)


def hidden() -> dict[str, str]:
    """What to give to `hide` in another process."""
    return dict(_stand_ins)


def masked(text: str) -> str:
    for secret in sorted(_stand_ins, key=len, reverse=True):  # One may hold another. A message may have escaped it.
        for form in (secret, quote(secret, safe=""), repr(secret)[1:-1], json.dumps(secret)[1:-1]):
            text = text.replace(form, _stand_ins[secret])
    return text


def masked_texts(value: Any) -> Any:
    """Each text in maps and lists."""
    if not _stand_ins:
        return value
    if isinstance(value, dict):
        return {name: masked_texts(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(masked_texts, value))
    return masked(value) if isinstance(value, str) else value


def revealed(text: str) -> str:
    """Undoes `masked`, with today's secrets."""
    for secret, stand_in in reversed(_stand_ins.items()):
        text = text.replace(stand_in, secret)
    return text
