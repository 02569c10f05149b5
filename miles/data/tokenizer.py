"""The model's tokenizer, and the text of a reply."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from miles.errors import ConfigError

Tokenizer: TypeAlias = Any  # The transformers object, whose import takes seconds.


def load_tokenizer(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ConfigError(f"model.path: the tokenizer in {folder} does not load. Check its files.\n{error}") from None


def reply_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    shown = np.array(ids, np.int32)  # transformers would check each item of a list.
    return str(tokenizer.decode(shown, skip_special_tokens=True))
