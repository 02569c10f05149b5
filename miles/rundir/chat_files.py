"""Makes an export read, render and stop under transformers as its run did."""

import json
import logging
from pathlib import Path
from typing import Any

from miles.config.schema import Config
from miles.data.template import ChatTemplate, chat_template
from miles.data.tokenizer import TOKENIZER_FILE, Tokenizer, load_tokenizer
from miles.models import ModelSpec

log = logging.getLogger(__name__)

_SETTINGS = "tokenizer_config.json"
_SPLIT_IN_MANY_WAYS = " I'LL pay 12345.6 for  café au lait,\n\n\tx=f(y); 你好 🙂 don't e\u0301\r\n"


def end_ids(model: ModelSpec, tokenizer: Tokenizer, template: ChatTemplate | None) -> tuple[int, ...]:
    """The ids that end a reply: the model's, the tokenizer's, and those that the template ends a turn with."""
    of_turns = [each for each in template.end_ids if each < model.vocab_size] if template else []
    return tuple(
        each for each in dict.fromkeys([*model.eos_token_ids, tokenizer.eos_token_id, *of_turns]) if each is not None
    )


def adapt_chat_files(folder: Path, model: ModelSpec, config: Config) -> None:
    """`folder` has copies of the model's files. Those that need no change stay as they are."""
    if not any((folder / name).exists() for name in (_SETTINGS, TOKENIZER_FILE)):
        return
    tokenizer = load_tokenizer(folder)
    template = chat_template(config.data, tokenizer)
    if (folder / TOKENIZER_FILE).exists() and not _loads_alike(folder, tokenizer):
        _name_the_plain_class(folder, tokenizer)
    if template is None or (template.is_bare and (config.rollout.generate or config.rollout.function)):
        return
    _write_templates(folder, template)
    _add_end_ids(folder, end_ids(model, tokenizer, template))


def _loads_alike(folder: Path, tokenizer: Tokenizer) -> bool:
    from transformers import AutoTokenizer

    text = f"{_SPLIT_IN_MANY_WAYS}{tokenizer.eos_token or ''}a b"
    try:
        theirs = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        ids = tokenizer.encode(text)
        return bool(theirs.encode(text) == ids and theirs.decode(ids) == tokenizer.decode(ids))
    except Exception:  # The tokenizers library raises a bare Exception.
        return type(tokenizer).__name__ == _read(folder / _SETTINGS).get("tokenizer_class")


def _name_the_plain_class(folder: Path, tokenizer: Tokenizer) -> None:
    """That class takes tokenizer.json as it is, in transformers 4 and 5. It has no special tokens of its own."""
    changes = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token")} | _read(folder / _SETTINGS)
    _write(folder / _SETTINGS, settings | changes)
    if not _loads_alike(folder, tokenizer):
        log.warning(
            "For this model_type, AutoTokenizer does not split text as the model's tokenizer.json does, which the run "
            "followed. Load the export's tokenizer with PreTrainedTokenizerFast."
        )


def _write_templates(folder: Path, template: ChatTemplate) -> None:
    """The run's template becomes the default one, and the run's variables become its defaults."""
    read = sorted(template.arguments.keys() & (template.variables or ()))
    if not (read or template.arguments.get("chat_template")):
        return
    defaults = "".join(_default(name, template.arguments[name], template.tokenizer) for name in read)
    own = template.tokenizer.chat_template
    sources = dict(own) if isinstance(own, dict) else {}
    sources["default"] = defaults + template.source(with_tools=False)
    if "tool_use" in sources:
        sources["tool_use"] = defaults + template.source(with_tools=True)
    for name, source in sources.items():
        file = folder / (
            "chat_template.jinja" if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
        )
        file.parent.mkdir(exist_ok=True)
        file.write_text(source, encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)  # A processor would prefer it.
    if "chat_template" in (settings := _read(folder / _SETTINGS)):
        _write(folder / _SETTINGS, {name: value for name, value in settings.items() if name != "chat_template"})


def _default(name: str, value: Any, tokenizer: Tokenizer) -> str:
    """Jinja reads Python's literals, and transformers has it drop the new line after a statement."""
    statement = f"{{% set {name} = {value!r} %}}"
    if name in tokenizer.special_tokens_map:  # transformers always passes these.
        return f"{statement}\n"
    return f"{{% if {name} is not defined or {name} is none %}}{statement}{{% endif %}}\n"


def _add_end_ids(folder: Path, ids: tuple[int, ...]) -> None:
    """`generate` reads generation_config.json if there is one, and other programs read config.json."""
    files = [file for name in ("generation_config.json", "config.json") if (file := folder / name).exists()]
    listed = _read(files[0]).get("eos_token_id") if files else None
    if not set(ids) <= set(listed if isinstance(listed, list) else [listed]):
        for file in files:
            _write(file, _read(file) | {"eos_token_id": list(ids)})


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
