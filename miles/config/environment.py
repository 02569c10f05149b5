"""Values that came from the environment. They are stored as the references that gave them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from miles.config.entry_keys import option_at
from miles.secrecy import hide

Place = tuple[Any, ...]  # The names and indices that lead to a value.

# What users write freely, and so may hold a secret under any name.
FREE_FORM = (
    "run.plugin_args",
    "reward.url",
    "reward.judge_url",
    "openenv.url",
    "reward.judge_args",
    "agent.command",
    "agent.env",
    "engine.args",
    "slurm.args",
    "slurm.setup",
)
_SECRET_NAME = re.compile(r"key|token(?!s|iz)|secret|passw|credential|auth", re.IGNORECASE)
# A shorter value, such as 1 or true, would be masked wherever else it happens to occur.
_SHORTEST_MASKED, _SHORTEST_NAMED, _LONGEST_WORD = 8, 4, 11


@dataclass(frozen=True)
class Reference:
    """An interpolation `text` that gave `value`. It `is_secret` if its place's or each variable's name says so."""

    text: str
    value: Any
    is_secret: bool


def find_references(tree: DictConfig) -> dict[Place, Reference]:
    """Those that read a variable through another key count too. What may be a secret is hidden from here on."""
    texts = {place: text for place, text in _texts(OmegaConf.to_container(tree), ()) if "${" in text}
    if not any("oc.env" in text for text in texts.values()):
        return {}
    read: list[str] = []

    def noting(name: str, *default: Any) -> str | None:
        read.append(name)
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("miles.env", noting, replace=True)
    watched, found, variables = OmegaConf.create(OmegaConf.to_container(tree)), {}, {}
    for place, text in texts.items():
        at(watched, place[:-1])[place[-1]] = text.replace("oc.env", "miles.env")
    for place, text in texts.items():
        read.clear()
        try:
            _resolved(watched, place)
            names, value = list(read), _resolved(tree, place)
        except OmegaConfBaseException:  # Reading the config reports it.
            continue
        if names:
            variables[place] = names
            found[place] = Reference(text, value, all(_is_named_secret(place, name) for name in names))
    shown = [text for place, text in _texts(OmegaConf.to_container(tree), ()) if not _may_be_secret(place)]
    shown += [str(each.value) for place, each in found.items() if not _may_be_secret(place)]
    for place, names in variables.items():
        for name in names:
            _hide(place, name, [*shown, os.getcwd()])
    return found


def at(values: Any, place: Place) -> Any:
    for name in place:
        values = values[name]
    return values


def key_of(place: Place) -> str:
    return ".".join(place[:2])


def _resolved(tree: Any, place: Place) -> Any:
    value = at(tree, place)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _may_be_secret(place: Place) -> bool:
    place = option_at(place)
    return key_of(place) in (*FREE_FORM, "reward.token", "reward.judge_key", "openenv.token")


def _is_named_secret(place: Place, variable: str) -> bool:
    is_exported = place == ("slurm", "args", "export")
    return _may_be_secret(place) and (is_exported or bool(_SECRET_NAME.search(f"{variable} {place[-1]}")))


def _hide(place: Place, variable: str, shown: list[str]) -> None:
    """Unless a name says otherwise, a word, a path or a part of what other settings show is no secret."""
    value = os.environ.get(variable, "").strip()
    is_plain = (
        len(value) < _SHORTEST_MASKED
        or (value.isalpha() and len(value) <= _LONGEST_WORD)
        or key_of(place) == "slurm.args"  # Such as an account, which the batch script needs.
        or any(value in text for text in shown)
    )
    is_secret = len(value) >= _SHORTEST_NAMED if _is_named_secret(place, variable) else not is_plain
    if _may_be_secret(place) and is_secret and not os.path.exists(value):
        hide({value: f"${{oc.env:{variable}}}"})
        # A server's error repeats only the path and the query of a URL.
        parts = [part for found in re.findall(r"//[^/]*:(.*)@|(?<!/)[/=](?!/)([^/?&=]+)", value) for part in found]
        for number, part in enumerate(parts if "://" in value else (), 1):
            if len(part) >= _SHORTEST_MASKED and not (part.isalpha() and len(part) <= _LONGEST_WORD):
                hide({part: f"(part {number} of {variable})"})


def _texts(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, (*place, name))
