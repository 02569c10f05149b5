"""The model's tokenizer, and the text of a reply."""

import functools
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from miles.errors import ConfigError

Tokenizer: TypeAlias = Any  # The transformers object, whose import takes seconds.

TOKENIZER_FILE = "tokenizer.json"
_NAMED_TOKENS = ("bos_token", "eos_token")
# How models name the special tokens around their thinking, their tool calls and their answer.
_TAG_WORDS = re.compile(
    r"think|thought|reason|tool.\w|function|calls|\barg|python|answer|solution|of_box|action|channel|\|message\|",
    re.IGNORECASE,
)
_TURN_WORDS = re.compile(r"</?s>|user|assistant|system|turn|role|text", re.IGNORECASE)
# A reply of gpt-oss is a series of messages. Without these, one would run into the header of the next.
_END_OF_MESSAGE = "<|end|>"
_HARMONY = frozenset(("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", _END_OF_MESSAGE))


def load_tokenizer(folder: Path, **options: Any) -> Tokenizer:
    """The tokenizer as tokenizer.json has it, whatever class the other files name.

    In transformers 5.19 such a class takes only the file's vocabulary, and splits text by its own family's rules.
    """
    import transformers  # Its AutoTokenizer imports torch, which takes seconds, so it is named only where needed.

    # Cleaning up would take the space out of " ." and " 's".
    options = {"local_files_only": True, "trust_remote_code": False, "clean_up_tokenization_spaces": False} | options
    if not options["trust_remote_code"] and _is_only_code(folder):
        raise ConfigError(
            f"model.path: the tokenizer in {folder} is the model's own Python code, which miles does not run. "
            f"Use a copy of the model with a {TOKENIZER_FILE}. docs/templates.md shows how to write one for Kimi K2."
        )
    try:
        if not (folder / TOKENIZER_FILE).is_file():
            return transformers.AutoTokenizer.from_pretrained(folder, **options)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)
        if unnamed := [name for name in _NAMED_TOKENS if name not in tokenizer.init_kwargs]:
            by_class, vocabulary = transformers.AutoTokenizer.from_pretrained(folder, **options), tokenizer.get_vocab()
            defaults = {name: getattr(by_class, name) for name in unnamed}
            tokenizer.add_special_tokens({name: token for name, token in defaults.items() if token in vocabulary})
        return tokenizer
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ConfigError(f"model.path: the tokenizer in {folder} does not load. Check its files.\n{error}") from None


def _is_only_code(folder: Path) -> bool:
    """transformers 5.19 may read such a tokenizer's vocabulary without the code, and split text by another's rules."""
    import transformers

    try:
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        names_code = bool(settings["auto_map"]) and not hasattr(transformers, settings.get("tokenizer_class") or "")
    except (OSError, ValueError, LookupError, TypeError):  # Loading reports a broken file.
        return False
    return names_code and not (folder / TOKENIZER_FILE).is_file()


def changed_by(tokenizer: Tokenizer, text: str) -> str | None:
    """What `text` comes back as from its ids, if that differs by more than Unicode's forms or a space at an end."""
    back = str(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False)))
    same = unicodedata.normalize("NFKC", back).strip() == unicodedata.normalize("NFKC", text).strip()
    return None if same else back


def reply_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text with its thinking, tool-call and answer tags, and without any other special token."""
    shown = np.array(ids, np.int32)  # transformers would check each item of a list.
    if (is_hidden := _hidden_table(tokenizer)) is None:
        return str(tokenizer.decode(shown, skip_special_tokens=True))
    return str(tokenizer.decode(shown[~is_hidden.take(shown, mode="clip")]))


def turn_text(tokenizer: Tokenizer, ids: Any, end_ids: Sequence[int]) -> str:
    """A reply's text, without the token that has ended it."""
    has_end = len(ids) > 0 and ids[-1] in end_ids
    return reply_text(tokenizer, ids[: len(ids) - has_end])


@functools.lru_cache(maxsize=8)
def tags(tokenizer: Tokenizer) -> frozenset[int]:
    """The added tokens that mark a part of a reply, such as `<think>`. The others mark turns, ends and padding."""
    added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
    closing = {text for text in added.values() if text.startswith("</") and not _TURN_WORDS.search(text)}
    paired = closing | {text.replace("/", "", 1) for text in closing}
    named = paired | _HARMONY if "<|channel|>" in added.values() else paired
    found = {number for number, text in added.items() if text in named or _TAG_WORDS.search(text)}
    return frozenset(found - {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id})


def ends_only_a_message(tokenizer: Tokenizer, number: int) -> bool:
    """Whether it is gpt-oss's `<|end|>`, which its template writes after an earlier answer in place of `<|return|>`."""
    return number in tags(tokenizer) and tokenizer.convert_ids_to_tokens(number) == _END_OF_MESSAGE


@functools.lru_cache(maxsize=8)
def hidden_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """The special tokens that a reply's text leaves out, by id."""
    added, kept = tokenizer.added_tokens_decoder, tags(tokenizer)
    return {number: token.content for number, token in added.items() if token.special and number not in kept}


@functools.lru_cache(maxsize=8)
def _hidden_table(tokenizer: Tokenizer) -> np.ndarray | None:
    """Whether each id is hidden, with a last entry for all higher ones. None if every special token is."""
    added, hidden = tokenizer.added_tokens_decoder, list(hidden_tokens(tokenizer))
    if not any(added[number].special for number in tags(tokenizer)):
        return None
    table = np.zeros(max(hidden, default=0) + 2, bool)
    table[hidden] = True
    return table
