"""Reads a command line, and keeps an account of what became of each flag."""

import difflib
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from miles import ConfigError
from slime_bridge.flags.flag import KIND_NAMES, Flag, Verdict
from slime_bridge.flags.upstream import all_flags

_SHOWN = 60
_LISTED = 3  # More unknown flags than this share one line.
_UNKNOWN_FIX = "docs/slime.md lists the flags, and --set KEY=VALUE sets any key of miles."
_NEGATED = {"grpo_std_normalization", "rewards_normalization"}  # On `args`, these are what `--disable-X` turns off.
SECRET_IN_URL = re.compile(r"(?<=//)[^/ ]*@|(?i:(?<=[?&])[\w-]*(key|token|secret|password)=[^& ]*)")


class Account:
    """A command line's flags, with the verdict on each and the mistakes found.

    `given` holds the flags' values by name. `model` is from `miles.model_shape`, if the model's config could be read.
    """

    def __init__(self) -> None:
        self.given: dict[str, Any] = {}
        self.verdicts: dict[str, tuple[Verdict, str]] = {}
        self.problems: list[str] = []
        self.model: dict[str, Any] | None = None
        self.unknown: list[str] = []
        self._replaced: list[tuple[str, Any]] = []
        self._absent: dict[str, str] = {}
        self._dropped: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        return self.given[name] if name in self.given and name not in self._dropped else all_flags()[name].unset

    def judge(self, name: str, verdict: Verdict, why: str) -> None:
        """Replaces the table's verdict, where the other flags decide it."""
        if name in self.given and self.verdicts[name][0] is not Verdict.UNSUPPORTED:
            self.verdicts[name] = verdict, why

    def differ(self, name: str, why: str) -> None:
        """Notes a change of meaning, of the flag or of its absence."""
        self.judge(name, Verdict.DIFFERS, why)
        if name not in self.given:
            self._absent[name] = why

    def drop(self, name: str, why: str) -> None:
        """From here on, the flag has its default."""
        self.judge(name, Verdict.NOT_NEEDED, why)
        self._dropped.add(name)

    def is_mapped(self, name: str) -> bool:
        return name in self.given and self.verdicts[name][0] is Verdict.MAPPED

    def add(self, flag: Flag, value: Any) -> None:
        if flag.name == "--set":
            value = self.given.get(flag.name, []) + value
        elif self.given.get(flag.name, value) != value:
            self._replaced.append((flag.name, self.given[flag.name]))
        self.given[flag.name], self.verdicts[flag.name] = value, (flag.verdict, flag.note)
        if flag.only and any(each not in flag.only for each in (value if flag.many else [value])):
            self.judge(flag.name, Verdict.UNSUPPORTED, _allowed(flag))

    def report(self) -> str:
        """The changes of meaning, and then the rest in one line or, with `--explain`, in a line each."""
        rows = [(Verdict.DIFFERS, f"no {name}", why) for name, why in self._absent.items()]
        rows += [(Verdict.NOT_NEEDED, _shown(*each), "a later value replaces it") for each in self._replaced]
        rows += [(verdict, _shown(name, self.given[name]), why) for name, (verdict, why) in self.verdicts.items()]
        shown = set(Verdict) - {Verdict.UNSUPPORTED} if self["--explain"] else {Verdict.DIFFERS}
        rows = sorted((row for row in rows if row[0] in shown), key=lambda row: list(Verdict).index(row[0]))
        lines = [f"{verdict:<12}{flag:<45}  {why.replace('`', '')}\n" for verdict, flag, why in rows]
        return "".join(lines) + ("" if self["--explain"] else self._summary())

    def raise_any(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for name in self.named(Verdict.UNSUPPORTED):
            by_reason.setdefault(self.verdicts[name][1].replace("`", ""), []).append(_shown(name, self.given[name]))
        refused = [
            f"{', '.join(flags)} {'are' if flags[1:] else 'is'} not supported: {why}."
            for why, flags in by_reason.items()
        ]
        if problems := [*self.problems, *_unknown_problems(self.unknown), *refused]:
            raise ConfigError(*problems)

    def named(self, verdict: Verdict) -> list[str]:
        return [name for name, (own, _) in self.verdicts.items() if own is verdict]

    def _summary(self) -> str:
        titles = {
            Verdict.MAPPED: "mapped",
            Verdict.CHECKED: "checked against the model" if self.model else "to be checked at launch",
            Verdict.NOT_NEEDED: "not needed",
            Verdict.HINT: f"ignored, which changes nothing that is learned ({' '.join(self.named(Verdict.HINT))})",
        }
        counts = [f"{count} {title}" for verdict, title in titles.items() if (count := len(self.named(verdict)))]
        return f"{'accepted':<12}{', '.join(counts)}. --explain has a line for each.\n" if counts else ""


def parse(words: Sequence[str]) -> Account:
    account = Account()
    for name, values in _split(words, account):
        if not (flag := all_flags().get(name)):
            account.unknown.append(name)
        elif values or not flag.optional:
            _add_words(account, flag, values)
    if path := account["--custom-config-path"]:
        _add_custom_config(account, path)
    return account


def read_yaml(name: str, path: str) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            return yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{name} {path} cannot be read: {' '.join(str(error).split())}") from None


def read_custom_config(path: str) -> dict[str, Any]:
    values = read_yaml("--custom-config-path", path) or {}
    if not (isinstance(values, dict) and all(isinstance(key, str) for key in values)):
        raise ConfigError(f"--custom-config-path {path} must be a map of names to values, such as `max_turns: 4`.")
    return values


def namespace(values: dict[str, Any]) -> SimpleNamespace:
    """Every flag's default, replaced by `values`."""
    return SimpleNamespace(**{flag.dest: flag.unset for flag in all_flags().values()} | values)


def _split(words: Sequence[str], account: Account) -> Iterator[tuple[str, list[str]]]:
    starts = [i for i, word in enumerate(words) if word.startswith("--")]
    if stray := [word for word in words[: starts[0] if starts else None] if word]:
        account.problems.append(f"{stray[0]!a} is not a flag. Flags start with two plain hyphens.")
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        name, equals, first = words[start].partition("=")
        yield name, [word for word in [*[first] * bool(equals), *words[start + 1 : end]] if word]


def _add_words(account: Account, flag: Flag, words: list[str]) -> None:
    most = 0 if flag.kind is bool else len(words) if flag.many else 1
    if len(words) > most:
        extra = "another word" if flag.secret else ascii(words[most])
        account.problems.append(f"{flag.name} takes {'one' if most else 'no'} value, and {extra} follows. Remove it.")
    elif flag.kind is bool:
        account.add(flag, True)
    elif not words:
        account.problems.append(f"{flag.name} has no value. Give one, and check that the script's variables are set.")
    else:
        try:
            values = [flag.kind(word) for word in words]
        except ValueError:
            said = flag.name if flag.secret else f"{flag.name} {' '.join(words)!a}"
            account.problems.append(f"{said} must be {KIND_NAMES[flag.kind]}.")
        else:
            account.add(flag, values if flag.many else values[0])


def _add_custom_config(account: Account, path: str) -> None:
    if not Path(path).expanduser().exists():
        why = "there is no such file here. It is read at launch, and then only plug-ins see its keys"
        return account.differ("--custom-config-path", why)
    try:
        values = read_custom_config(path)
    except ConfigError as error:
        return account.problems.extend(error.problems)
    for key in _NEGATED & values.keys():
        values[f"disable_{key}"] = not values.pop(key)
    flags = {key: all_flags().get(f"--{key.replace('_', '-')}") for key in values}
    if own := [key for key, flag in flags.items() if not flag]:
        account.judge(
            "--custom-config-path", Verdict.MAPPED, f"on `args`, for plug-ins alone: {', '.join(map(ascii, own))}"
        )
    for key, value in values.items():
        if not (flag := flags[key]):
            continue
        if value is None or (flag.kind is bool and value is False):
            account.given.pop(flag.name, None)
            account.verdicts.pop(flag.name, None)
        else:
            items = [] if flag.kind is bool and value is True else value if isinstance(value, list) else [value]
            _add_words(account, flag, [json.dumps(item) if isinstance(item, dict) else str(item) for item in items])


def _allowed(flag: Flag) -> str:
    values = " or ".join(map(str, flag.only))
    return f"{flag.note}, so only {values} is taken" if flag.verdict is Verdict.NOT_NEEDED else f"miles has {values}"


def _unknown_problems(names: list[str]) -> Iterator[str]:
    strange = []
    for name in dict.fromkeys(names):
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            start = re.split(r"(?<=[\s])", name)[0]  # What follows may be a key.
            fix = "Retype it, and leave a plain space, outside quotes, before its value."
            yield f"{start!a} is not a known flag. {fix}"
        elif close := difflib.get_close_matches(name.replace("_", "-"), all_flags(), 1, 0.85):
            yield f"{name} is not a known flag. Did you mean {close[0]}?"
        else:
            strange.append(name)
    if len(strange) > _LISTED:
        yield (
            f"{len(strange)} flags are not known: {' '.join(strange)}. If they describe the model, look for its family "
            f"in docs/models.md. {_UNKNOWN_FIX}"
        )
    else:
        yield from (f"{name} is not a known flag. {_UNKNOWN_FIX}" for name in strange)


def _shown(name: str, value: Any) -> str:
    if value is True:
        return name
    if all_flags()[name].secret:
        return f"{name} ..."
    items = list(map(str, value if isinstance(value, list) else [value]))
    if name == "--set":
        items = [item.partition("=")[0] for item in items]
    text = SECRET_IN_URL.sub("...", shlex.join(items))
    text = text if text.isprintable() else ascii(text)
    return f"{name} {text if len(text) <= _SHOWN else '...' + text[3 - _SHOWN :]}"
