"""Makes a chat template's `message.role` and `text.split` cheap. They are a quarter of a long agent call's time."""

import functools
from collections.abc import Callable
from typing import Any

_OF_A_DICT = frozenset(dir(dict))


@functools.cache
def quicken(source: str) -> None:
    """transformers 5.19 keeps one sandbox for each template. That sandbox still decides what is safe."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _compile_jinja_template(source).environment
    sandbox.getattr = _with_keys_first(sandbox.getattr)
    sandbox.is_safe_attribute = _once_for_each_type(sandbox.is_safe_attribute)


def _with_keys_first(look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Jinja tries an attribute first, and so raises and catches an error for each key."""

    def quick(value: Any, name: str) -> Any:
        is_key = type(value) is dict and name in value and name not in _OF_A_DICT
        return value[name] if is_key else look_up(value, name)

    return quick


def _once_for_each_type(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """Its verdict follows from the type and the name."""
    safe: set[tuple[type, str]] = set()

    def quick(value: Any, name: str, found: Any) -> bool:
        if (type(value), name) not in safe:
            if not is_safe(value, name, found):
                return False
            safe.add((type(value), name))
        return True

    return quick
