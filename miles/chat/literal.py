"""Keeps text from becoming control tokens on its way through a chat template and the tokenizer.

A mark goes inside each control token that a message spells. The rendered chat is cut at the marks, and each part is
tokenized on its own, so the tokenizer never sees that token whole.
"""

import functools
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from miles.data.tokenizer import Tokenizer, tags

_BRACKETED = re.compile(r"[<\[◁].+[>\]▷]")  # Qwen's `<tool_response>` and DeepSeek's turn markers are not special.
_BEFORE_A_MARKER = ("a", "a ", "a\n", ".")
_MAX_REMEMBERED = 2**23  # Characters, several times the longest context.


class Remembered:
    """The ids of the turns that one attempt has sent. Each call repeats them, and tokenizing is slow."""

    def __init__(self) -> None:
        self.ids: dict[tuple[str, str], list[int]] = {}
        self._characters = 0

    def add(self, key: tuple[str, str], ids: list[int]) -> None:
        self._characters += len(key[0])
        if self._characters > _MAX_REMEMBERED:
            self.ids, self._characters = {}, 0
        else:
            self.ids[key] = ids


class LiteralText:
    """Marks the control tokens in messages, and tokenizes a chat that has such marks."""

    def __init__(self, tokenizer: Tokenizer, template: str = "") -> None:
        self._template = template
        added, of_replies = tokenizer.added_tokens_decoder, tags(tokenizer)
        self._tokenizer, self._added = tokenizer, {number: token.content for number, token in added.items()}
        control = [n for n, token in added.items() if token.special or _BRACKETED.fullmatch(token.content)]
        # No message can hold it, and no template escapes or trims digits.
        self._mark = f"7{secrets.randbelow(10**24):024}3"
        self._all = _Spellings(self._added[number] for number in control)
        self._outside_replies = _Spellings(self._added[number] for number in control if number not in of_replies)

    def marked(self, message: dict[str, Any]) -> dict[str, Any]:
        """An assistant's message keeps the tags that a model writes, such as `<think>`."""
        spellings = self._outside_replies if message["role"] == "assistant" else self._all

        def mark(value: Any) -> Any:
            if isinstance(value, dict):
                return {mark(name): mark(item) for name, item in value.items()}
            if isinstance(value, list):
                return list(map(mark, value))
            return spellings.broken(value, self._mark) if isinstance(value, str) else value

        return dict(mark(message))

    def parts(self, rendered: str) -> list[str]:
        return rendered.split(self._mark)

    def encode(self, parts: Sequence[str], after: int | None = None, remembered: Remembered | None = None) -> list[int]:
        """`after` is the id that comes before them, unless they begin the chat."""
        ids: list[int] = []
        before = "" if after is None else self._added.get(after, "\n")
        for part in parts:
            ids += self._encode_turns(part, before, remembered) if remembered else self._encode(part, before)
            before = "\n"
        return ids

    def _encode_turns(self, text: str, before: str, remembered: Remembered) -> list[int]:
        ids: list[int] = []
        starts = [found.start() for found in self._markers.finditer(text)]
        for start, end in zip([0, *starts], [*starts, len(text)], strict=True):
            key, before = (text[start:end], before), ""
            if (own := remembered.ids.get(key)) is None:
                remembered.add(key, own := self._encode(*key))
            ids += own
        return ids

    @functools.cached_property
    def _markers(self) -> re.Pattern[str]:
        """The template's added tokens before which a text can be cut, with no change to its ids."""
        tokens = set(self._added.values()) if getattr(self._tokenizer, "is_fast", False) else set()
        used = [each for each in tokens if each in self._template or each == self._tokenizer.eos_token]
        safe = [each for each in used if _BRACKETED.fullmatch(each) and self._parts_text(each, tokens)]
        return re.compile("|".join(map(re.escape, safe)) or "(?!)")

    def _parts_text(self, marker: str, tokens: set[str]) -> bool:
        """Not if another token can overlap it, or if it takes the white space before it, or is itself normalized."""
        tails = (each[at:] for each in tokens - {marker} for at in range(len(each)) if each[at] == marker[0])
        if any(tail.startswith(marker) or marker.startswith(tail) for tail in tails):
            return False
        after = self._encode(f"{marker}a", "")
        return self._added.get(after[0]) == marker and all(
            self._encode(f"{text}{marker}a", "") == self._encode(text, "") + after for text in _BEFORE_A_MARKER
        )

    def _encode(self, text: str, before: str) -> list[int]:
        """Some tokenizers put a space at the start of a text. `before` takes it, and is left out again."""
        if before:
            head, whole = self._encode(before, ""), self._encode(before + text, "")
            if whole[: len(head)] == head:
                return whole[len(head) :]
        text = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair, which is no text.
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


class _Spellings:
    """Finds tokens in a text. Gemma has thousands, which one regular expression would try in turn."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._lengths = {len(token) for token in self._tokens}
        self._first = re.compile("|".join({re.escape(token[0]) for token in self._tokens}) or "(?!)")

    def broken(self, text: str, mark: str) -> str:
        """With the mark after the first character of each."""

        def marked(found: re.Match[str]) -> str:
            begins_token = any(text[found.start() : found.start() + n] in self._tokens for n in self._lengths)
            return found[0] + mark * begins_token

        return self._first.sub(marked, text)
