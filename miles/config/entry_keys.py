"""The keys of an entry of `data.path` or `eval.path`, and the options that they stand for."""

import copy
from collections.abc import Iterator
from typing import Any

from miles.config.inputs import RewardConfig
from miles.config.option import walk

ENTRY_LISTS = ("data.path", "eval.path")
_FIELD_OPTIONS = ("prompt_key", "label_key", "tools_key", "metadata_key", "image_key")
DATA_OPTIONS = (*_FIELD_OPTIONS, "prompt_template", "system_prompt", "prefill")
ENTRY_KEYS = ("path", "name", "weight", "rows", "revision", "options", "reward", *DATA_OPTIONS)
REWARD_OPTIONS = {name: field for name, field, _ in walk(RewardConfig())}
REWARD_SECRETS = [name for name, field in REWARD_OPTIONS.items() if field.metadata["secret"]]


def option_at(place: tuple[Any, ...]) -> tuple[Any, ...]:
    """`data.path.0.reward.url` stands for `reward.url`, and `eval.path.a.label_key` for `data.label_key`."""
    if ".".join(place[:2]) in ENTRY_LISTS and place[-1] != "path":
        for number, name in enumerate(place[2:], 2):
            if name == "reward":
                return ("reward", *map(str, place[number + 1 :]))
            if name in ENTRY_KEYS and name != "path":
                return ("data", *place[number:])
    return place


def server_of(secret: str) -> str:
    """The option that says where a secret is sent: `url` for `token`, and `NAME_url` for `NAME_key`."""
    return "".join([*secret.rpartition("_")[:2], "url"])


def reward_maps(entries: Any) -> Iterator[dict[str, Any]]:
    """Each map of a reward's settings, at any depth."""
    if isinstance(entries, dict) and isinstance(entries.get("reward"), dict):
        yield entries["reward"]
    for inner in entries.values() if isinstance(entries, dict) else entries if isinstance(entries, list) else ():
        yield from reward_maps(inner)


def without_secrets(entries: Any) -> Any:
    """A copy, less the reward's keys that are declared secret."""
    entries = copy.deepcopy(entries)
    for settings in reward_maps(entries):
        for name in REWARD_SECRETS:
            settings.pop(name, None)
    return entries
