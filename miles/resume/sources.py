"""What the entries of `data.path` set that their records do not show."""

import hashlib
import json
from typing import Any

from miles.config.entries import Entry, data_entries
from miles.config.entry_keys import REWARD_OPTIONS
from miles.config.inputs import DataConfig
from miles.config.paths import placeless
from miles.secrecy import masked


def entry_digests(config: DataConfig, salt: str) -> dict[str, str]:
    """By `data.path (SETTING)`, for each setting that an entry has. It covers that setting in all entries."""
    settings = list(map(_settings, data_entries(config)))
    digests = {}
    for name in dict.fromkeys(name for own in settings for name in own):
        values = [[own[name]] if name in own else [] for own in settings]
        text = masked(json.dumps(values, sort_keys=True, default=str))
        digests[f"data.path ({name})"] = hashlib.sha256(f"{salt}{text}".encode()).hexdigest()
    return digests


def _settings(entry: Entry) -> dict[str, Any]:
    """The fields and the prompt's template make the records, whose contents are compared."""
    reward = {
        name: placeless(f"reward.{name}", value)
        for name, value in entry.reward.items()
        if name in REWARD_OPTIONS and not REWARD_OPTIONS[name].metadata["may_change"]
    }
    own = {name: value for name, value in (("name", entry.name), ("reward", reward)) if value}
    return own | {name: entry.options[name] for name in ("system_prompt", "prefill") if name in entry.options}
