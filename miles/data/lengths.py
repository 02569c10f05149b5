"""Tells which prompts fit, without rendering and tokenizing the many that plainly do."""

import unicodedata
from collections import defaultdict
from typing import Any

import msgspec

from miles.data.messages import as_messages
from miles.data.problems import BadRecord
from miles.data.records import Example
from miles.data.rendering import Renderer
from miles.image import MARK

# Tokens allowed for the seams between a message and the template, and for what a template adds on seeing a keyword.
_SLACK_PER_MESSAGE = 16
_LONGEST_WORD = 32
_PROBE = 'Probe {} "a" <b> & \\ \n é.'
_MAX_SHAPES = 4096
# A longer text is counted in pieces of this many characters. A cut changes only the tokens beside it.
_PIECE, _SLACK_PER_PIECE = 2**15, 64


class LengthCheck:
    """Tells whether a prompt fits: by its exact length, or by a bound that settles the matter and is far cheaper.

    The upper bound is what the template adds to this sequence of roles, plus the size of the messages' own text. The
    lower bound is the tokens of a beginning of the text. The renderer checks each prompt unlike the earlier ones.
    """

    def __init__(self, renderer: Renderer, limit: int, vocab_size: int) -> None:
        self._renderer = renderer
        self._limit = limit
        self._vocab_size = vocab_size
        self._all_ids_valid = len(renderer.tokenizer) <= vocab_size
        # By shape, what calls for a check: a sign of the template's form, or a tag that it cuts at, the first time.
        self._signs: defaultdict[Any, list[str]] = defaultdict(lambda: [*renderer.turn_signs, *renderer.cuts])
        self._overheads: dict[Any, int | None] = {}
        self._room_for_text = 0  # The commonest case, kept at hand: ASCII text with no tools and no reply.
        self._word_tokens = _WordTokens(renderer.tokenizer)

    def fits(self, example: Example) -> bool:
        prompt = example[0]
        has_images = self._renderer.images and any(MARK.search(each["content"]) for each in as_messages(prompt))
        is_plain = not (has_images or example[3])
        if is_plain and type(prompt) is str and len(prompt) <= self._room_for_text and prompt.isascii():
            self._check_if_unusual(example, prompt, self._signs[None])
            return True
        if not has_images and self._plainly_fits(example):
            return True
        self._renderer.check(example)
        self._renderer.check_tokenizer(example)
        return not self._plainly_too_long(example) and self._measure(example) <= self._limit

    def _check_if_unusual(self, example: Example, text: str, signs: list[str]) -> None:
        for sign in signs:
            if sign in text:
                self._renderer.check(example)
                if sign not in self._renderer.turn_signs:
                    signs.remove(sign)
                return

    def _plainly_too_long(self, example: Example) -> bool:
        """Tokenizing a whole text takes a hundred times its size in memory, so this stops once it is past the limit."""
        if len(msgspec.json.encode((example[0], example[1], example[3]), enc_hook=str)) < 4 * _PIECE:
            return False
        text, least = self._renderer.counted_text(example), 0
        for start in range(0, len(text), _PIECE):
            ids = self._renderer.tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False, verbose=False)
            least += len(ids) - _SLACK_PER_PIECE
            if least > self._limit:
                return True
        return False

    def _measure(self, example: Example) -> int:
        ids, _ = self._renderer.encode(example)
        if not ids:
            raise BadRecord("the prompt has no tokens. Fill it in, or remove the record.")
        if max(ids) >= self._vocab_size:
            token = self._renderer.tokenizer.convert_ids_to_tokens(max(ids))
            raise BadRecord(
                f"the token {token!r} has id {max(ids)}, outside the model's vocabulary of {self._vocab_size}. "
                "Remove it, or use the model's own tokenizer."
            )
        return len(ids)

    def _plainly_fits(self, example: Example) -> bool:
        turns, tools = self._renderer.turns(example), example[3]
        roles: tuple[str, ...] | None
        if isinstance(turns, str):
            text, roles = turns, None
        else:
            text, roles = "", ()
            for message in turns:
                if len(message) > 2:
                    return False
                text += message["content"] + " "
                roles += (message["role"],)
        shape = (roles, type(example[0]), tools and msgspec.json.encode(tools))
        if shape not in self._overheads:
            if self._all_ids_valid and len(self._overheads) < _MAX_SHAPES:
                self._overheads[shape] = self._overhead(example)
            return False
        overhead = self._overheads[shape]
        if overhead is None:
            return False
        room = self._limit - overhead
        if roles is None and not tools:
            self._room_for_text = room
        if len(text) > _LONGEST_WORD * room:
            return False
        # Tokenizers split at spaces first, so the words' tokens add up. A tenth more covers runs of white space.
        if _most_tokens(text) > room and sum(map(self._word_tokens.__getitem__, text.split(" "))) * 1.1 > room:
            return False
        self._check_if_unusual(example, text, self._signs[shape])
        return True

    def _overhead(self, example: Example) -> int | None:
        """Tokens that the template adds. None unless it copies each message once and unchanged."""
        prompt, tools = self._renderer.prompt(example), example[3]
        count = 1 if isinstance(prompt, str) else len(prompt)
        probes = [_PROBE.format(number) for number in range(count + 1)]
        if isinstance(prompt, str):
            probe: Example = (probes[0], probes[-1], {}, tools)
        else:
            probe = ([m | {"content": text} for m, text in zip(prompt, probes, strict=False)], probes[-1], {}, tools)
        if self._renderer.turns(example) == prompt:
            probe, probes = (probe[0], None, {}, tools), probes[:-1]
        try:
            text = self._renderer.text(probe)
        except BadRecord:
            return None
        if any(text.count(content) != 1 or text.count(content.split('"')[0]) != 1 for content in probes):
            return None
        for content in probes:
            text = text.replace(content, "x")
        ids = self._renderer.tokenizer.encode(text, verbose=False)
        return len(ids) + _SLACK_PER_MESSAGE * len(probes)


def _most_tokens(text: str) -> int:
    """No token is shorter than a byte, but a tokenizer may normalise the text first."""
    if text.isascii():
        return len(text)
    return max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode()))


class _WordTokens(dict[str, int]):
    """The tokens that a word takes after a space: counted for the first 50,000 words, and bounded for the rest."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> int:
        if len(word) > _LONGEST_WORD or len(self) >= 50_000:
            return _most_tokens(word) + 1
        self[word] = count = len(self._tokenizer.encode(" " + word, add_special_tokens=False))
        return count
