"""Reads labels as data files leave them: a list written as text, bytes, a number that went through a float."""

import re
import struct
from fractions import Fraction
from typing import Any

from miles.rewards.answers import after_thinking
from miles.rewards.notation import number, plain, quantity, tidy

_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'""")
_QUOTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)+\]")
_ESCAPE = re.compile(r"""\\(["'\\])|\\u([0-9a-fA-F]{4})""")
_CHOICE = re.compile(r"\(?([A-Za-z])[.)]?")
_PLAIN_NUMBER = re.compile(r" ?-?\$?(?:[0-9]{1,99}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,9})(?:\.[0-9]{1,99})?")
_LIKE_A_TAG = re.compile(r"<[/|a-zA-Z]{3}")


def label_problem(name: str, labels: Any) -> str | None:
    """Why the built-in `name` could not use this label. Cheap enough to ask of every record."""
    if _is_plainly_usable(name, labels):
        return None
    for label in alternatives(name, labels):
        if not _is_plainly_usable(name, label) and (need := _unmet_need(name, label)):
            return f"the {name} reward needs {need}."
    return None


def alternatives(name: str, label: Any) -> list[Any]:
    """The right answers that a label gives to the built-in `name`, each as the file has it."""
    if isinstance(label, bytes):
        try:
            label = label.decode()
        except UnicodeDecodeError:
            return [label]
    if isinstance(label, list | tuple) and label:
        items = [alternatives(name, item)[0] if type(item) is bytes else item for item in label]
        return [item for item in items if type(item) is not str or item.strip()] or items
    if isinstance(label, str) and (text := label.strip()).startswith("["):
        if _QUOTED_LIST.fullmatch(text):
            items = [_ESCAPE.sub(_unescape, double or single) for double, single in _QUOTED.findall(text)]
            # A task may ask for the list itself.
            return alternatives(name, items) + ([text] if name in ("exact", "math") else [])
        if name in ("last_number", "multiple_choice") and text.endswith("]"):
            return re.split(r", +", text[1:-1])
    return [label]


def spellings(name: str, label: Any) -> list[Any]:
    """One answer, and what it was before it was saved, where saving may have changed it."""
    if type(label) is float:
        return list(dict.fromkeys([label, float(f"{label:.15g}"), _before_float32(label)]))
    if isinstance(label, str):
        label = after_thinking(label)
        if name == "exact" and re.fullmatch(r"-?\d+\.0", label):  # pandas makes floats of integers beside a blank.
            return [label, label.removesuffix(".0")]
        if re.fullmatch(r"-?\d+,\d+", label) and number(label) is None:  # A list of two, or a decimal comma.
            return [label, label.replace(",", ".")]
    return [label]


def final_part(label: Any) -> str:
    """GSM8K's labels are worked solutions, with the answer after `####`."""
    return str(label).rpartition("####")[2].strip()


def number_in(label: Any) -> Fraction | None:
    text = final_part(label)
    value = number(text)
    return number(quantity(tidy(plain(text))).formula) if value is None and len(text) < 200 else value


def letter_in(label: Any) -> str | None:
    match = _CHOICE.fullmatch(str(label).strip())
    return match[1].upper() if match else None


def _is_plainly_usable(name: str, label: Any) -> bool:
    """The quick check, which passes most labels and leaves the rest to `_unmet_need`."""
    if type(label) is not str:
        return type(label) in (int, float) and name != "multiple_choice" and abs(label) < 1e300
    if name == "multiple_choice":
        return len(label) == 1 and label.isascii() and label.isalpha()
    if label.isdecimal() or (name != "last_number" and label.isalnum()):
        return len(label) < 100 or name != "last_number"
    if "[" in label or "◁" in label or ("<" in label and _LIKE_A_TAG.search(label)):
        return False
    if name == "last_number":
        return bool(_PLAIN_NUMBER.fullmatch(label.rpartition("####")[2]))
    ending = label[-8:].rstrip().rstrip("$ ")
    return ending != "" and not ending.endswith(("#", "{}"))


def _unmet_need(name: str, label: Any) -> str | None:
    if label is None or label != label or (isinstance(label, str) and not label.strip()):
        return "a label"
    if isinstance(label, dict | list | tuple | bytes):
        return f"text or a number as the label, not {label!r:.60}"
    text = after_thinking(str(label))
    final = final_part(text)
    if not text or (name == "math" and final.strip("$ ") in ("", r"\boxed{}")):
        return f"a label that holds an answer, not {label!r:.60}"
    if name == "last_number" and number_in(final) is None:
        return f"a label such as 1234.5 or 1,234.5, not {final!r:.60}"
    if name == "multiple_choice" and letter_in(text) is None:
        return f"one letter as the label, not {label!r:.60}"
    return None


def _unescape(escape: re.Match[str]) -> str:
    return escape[1] or chr(int(escape[2], 16))


def _before_float32(value: float) -> float:
    """0.1 for 0.10000000149011612, which is what a column of 32-bit floats gives back."""
    if value.is_integer() or not abs(value) < 1e38 or _as_float32(value) != value:
        return value
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 8))
    return next((each for each in shorter if _as_float32(each) == value), value)


def _as_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
