"""Keeps text from becoming control tokens on its way through a chat template and the tokenizer.

A mark goes inside each control token that a message spells. The rendered chat is cut at the marks, and each part is
tokenized on its own, so the tokenizer never sees that token whole.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from miles.data.tokenizer import Tokenizer, tags

_BRACKETED = re.compile(r"[<\[◁].+[>\]▷]")  # Qwen's `<tool_response>` and DeepSeek's turn markers are not special.


class LiteralText:
    """Marks the control tokens in messages, and tokenizes a chat that has such marks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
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

    def encode(self, parts: Sequence[str], after: int | None = None) -> list[int]:
        """`after` is the id that comes before them, unless they begin the chat."""
        ids = self._encode(parts[0], "" if after is None else self._added.get(after, "\n"))
        for part in parts[1:]:
            ids += self._encode(part, "\n")
        return ids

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
