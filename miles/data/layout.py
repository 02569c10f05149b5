"""Decides from a record's field names which field means what: by the options, or by a well-known shape."""

from collections.abc import Iterable
from dataclasses import dataclass

from miles.config.inputs import DataConfig, plain_name
from miles.data.keys import find_column, find_name
from miles.data.problems import BadRecord, quoted

CHAT_FIELDS = ("messages", "conversations", "conversation")
ALPACA_FIELDS = ("instruction", "input", "output")
_REPLY_FIELDS = ("completion", "output", "response")
ANSWER_FIELDS = ("answer", "answers", "final_answer", "expected_answer", "ground_truth", "gold", "target", "solution")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_VERL_LABEL = "reward_model.ground_truth"
_DEFAULT = DataConfig()


@dataclass(frozen=True, slots=True)
class FieldKeys:
    """Keys into the records that have one set of field names. Each is a field's own name, or a dotted path."""

    prompt: list[str]  # One key, or one for each field of the template.
    label: str | None
    tools: str | None
    metadata: str | None
    images: str | None
    # The fields below are known by their names alone, and stay in the metadata.
    reference: str | None  # The label of a record that has no `label`.
    is_found_by_shape: bool  # No option names the prompt.
    chat: str | None  # The whole chat, beside a prompt that is only its first question.
    instruction: str | None  # Alpaca's two halves of the user's turn.
    input: str | None
    system: str | None
    history: str | None
    functions: str | None
    unused_input: str | None  # Alpaca's, if the template has only its instruction.
    is_chat: bool  # Only its name made a field the prompt, so it must hold what the name says.
    is_flat: bool  # No key is a path.
    is_plain: bool  # Nor is any field known by its name alone.

    def columns(self, names: Iterable[str]) -> set[str]:
        """Those of `names` that the prompt or the label comes from."""
        keys = [*self.prompt, self.label, self.tools, self.reference, self.chat]
        keys += [self.instruction, self.input, self.system, self.history]
        return {column for key in keys if (column := find_column(key, names)) is not None}


def find_layout(config: DataConfig, wanted: list[str], names: tuple[str, ...], supervised: bool) -> FieldKeys:
    """`wanted` is the prompt's key, or the keys in its template."""
    templated = config.prompt_template is not None
    prompt = [_prompt_key(config, key, names) for key in wanted]
    label = _key(config.label_key, names)
    free = [name for name in names if name != label and name not in prompt]
    tools, metadata = _key(config.tools_key, free), _key(config.metadata_key, free)
    free = [name for name in free if name not in (tools, metadata)]
    images = _key(config.image_key, free) or (_key("image", free) if config.image_key == _DEFAULT.image_key else None)
    free = free if config.other_fields else []
    own = "" if templated else plain_name(prompt[0])

    reference = None
    if label is None and config.label_key == _DEFAULT.label_key:
        # Beside an answer, a reply is some model's attempt or the working, and no label to compare with.
        replies = _present(_REPLY_FIELDS, free) if supervised or not _present(ANSWER_FIELDS, free) else []
        reference = (None if supervised else _key(_VERL_LABEL, free)) or (replies[0] if len(replies) == 1 else None)
    is_found_by_shape = not templated and own != plain_name(wanted[0])

    instruction, input_ = _first(["instruction"], free), _first(["input"], free)
    if own == "instruction":
        is_dolly = is_found_by_shape or _first(["response"], names)
        instruction, input_ = None, input_ or (_first(["context"], free) if is_dolly else None)
    else:
        instruction, input_ = instruction if own == "input" else None, None

    is_chat, has_turns = own in CHAT_FIELDS, config.apply_chat_template
    chat = _first(CHAT_FIELDS, free) if supervised and has_turns and not (is_chat or templated) else None
    system = _first(_SYSTEM_FIELDS, free) if has_turns else None
    history = _first(["history"], free) if has_turns else None
    functions = _first(["functions"], free) if is_chat and config.tools_key == _DEFAULT.tools_key else None
    unused_input = _first(["input"], free) if templated and _first(["instruction"], prompt) else None
    is_flat = all(key is None or key in names for key in (*prompt, label, tools, metadata))
    return FieldKeys(
        prompt=prompt,
        label=label,
        tools=tools,
        metadata=metadata,
        images=images,
        reference=reference,
        is_found_by_shape=is_found_by_shape,
        chat=chat,
        instruction=instruction,
        input=input_,
        system=system,
        history=history,
        functions=functions,
        unused_input=unused_input,
        is_chat=is_chat and is_found_by_shape,
        is_flat=is_flat,
        is_plain=is_flat and not any((chat, instruction, input_, system, history, functions)),
    )


def missing_field(config: DataConfig, key: str, names: Iterable[str]) -> BadRecord:
    fix = "Fix data.prompt_template; write a literal brace twice" if config.prompt_template else "Set data.prompt_key"
    return BadRecord(f'no "{key}" field (it has {quoted(names)}). {fix}.')


def finds_prompt_by_shape(config: DataConfig) -> bool:
    return config.prompt_template is None and config.prompt_key == _DEFAULT.prompt_key


def _prompt_key(config: DataConfig, wanted: str, names: tuple[str, ...]) -> str:
    if (key := _key(wanted, names)) is not None:
        return key
    if f"{{{wanted}?}}" in (config.prompt_template or ""):
        return wanted
    shapes = _present([*CHAT_FIELDS, "instruction"], names) if finds_prompt_by_shape(config) else []
    if len(shapes) > 1:
        raise BadRecord(f"{quoted(shapes)} could each be the prompt. Set data.prompt_key.")
    if not shapes:
        raise missing_field(config, wanted, names)
    return shapes[0]


def _key(wanted: str | None, names: Iterable[str]) -> str | None:
    """The field's own name. A path stays as it is, if one of the fields begins it."""
    if (name := find_name(wanted, names)) is not None:
        return name
    return None if find_column(wanted, names) is None else wanted


def _present(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    return [name for each in wanted for name in names if plain_name(name) == plain_name(each)]


def _first(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    return next(iter(_present(wanted, names)), None)
