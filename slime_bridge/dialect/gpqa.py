"""slime's reward for multiple choice. It takes the first letter that is stated, and miles' own takes the last."""

import re
import string
from collections.abc import Mapping
from typing import Any

_USUAL_LETTERS = 8
_STATEMENTS = [r"(?i)(?:answer|option|choice)(?:\s+is)?[\s:*(]*\b([a-z])\b", r"(?i)\b([a-z])\s+is\s+(?:the\s+)?correct"]


def gpqa(response: str, label: Any, metadata: dict[str, Any]) -> float:
    """The label is a letter, a place from 0, or the answer's text. `metadata["choices"]` is a list or a map."""
    given = metadata.get("choices") or []
    choices = list(map(_words, given.values() if isinstance(given, Mapping) else given))
    letters = [str(each).upper() for each in metadata.get("valid_letters") or string.ascii_uppercase[: len(choices)]]
    right = _letter_of(metadata.get("correct_letter") or label, letters or list(string.ascii_uppercase[:10]), choices)
    letters = letters or list(string.ascii_uppercase[: max(_USUAL_LETTERS, ord(right or "A") - ord("A") + 1)])

    texts = [metadata.get("correct_answer"), metadata.get("answer_text")]
    texts.append(dict(zip(letters, choices, strict=False)).get(right) if right else label)
    texts = [words for text in texts if text is not None and (words := _words(text))]
    if not (right or texts):
        raise ValueError(f"gpqa needs a letter or the answer's text as the label, not {label!r:.60}.")

    reply = response.rpartition("</think>")[2]
    if right and (picked := _picked(reply, letters)):
        return float(picked == right)
    return float(any(f" {text} " in f" {_words(reply)} " for text in texts))


def _letter_of(label: Any, letters: list[str], choices: list[str]) -> str | None:
    if type(label) in (int, float) and 0 <= label < len(letters):
        return letters[int(label)]
    if (letter := str(label).strip("() .").upper()) in letters:
        return letter
    return dict(zip(choices, letters, strict=False)).get(_words(label))


def _picked(reply: str, letters: list[str]) -> str | None:
    stated = [letter.upper() for pattern in _STATEMENTS for letter in re.findall(pattern, reply)]
    lone = reversed(re.findall(r"\b[A-Z]\b", reply))
    return next((letter for letter in (*stated, *lone) if letter in letters), None)


def _words(text: Any) -> str:
    return " ".join(re.findall(r"[^\W_]+", str(text).lower()))
