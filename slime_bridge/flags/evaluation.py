"""The evaluation sets, from `--eval-prompt-data` or from the file that `--eval-config` names."""

import difflib
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from miles import ConfigError
from slime_bridge.dialect.rewards import type_problem
from slime_bridge.flags.data import prompt_limit, source
from slime_bridge.flags.flag import KIND_NAMES, Verdict, count, number
from slime_bridge.flags.parse import Account, read_yaml

# A set's settings that miles' entries have too: what reads each, and its name there.
_SETTINGS: dict[str, tuple[Any, str]] = {
    "n_samples_per_eval_prompt": (count, "samples_per_prompt"),
    "max_response_len": (count, "max_new_tokens"),
    "temperature": (number, "temperature"),
    "top_p": (number, "top_p"),
    "top_k": (int, "top_k"),
    "input_key": (str, "prompt_key"),
    "label_key": (str, "label_key"),
    "tool_key": (str, "tools_key"),
    "metadata_key": (str, "metadata_key"),
}
_KINDS = {name: kind for name, (kind, _) in _SETTINGS.items()} | dict.fromkeys(["name", "path", "rm_type"], str)
_OVERRIDES = "metadata_overrides"


def read_sets(account: Account) -> list[dict[str, Any]]:
    """In slime's names, each with only the settings that it has of its own."""
    if not account["--eval-interval"]:
        return []
    fields = {f"{name}_key": value for name in ("input", "label", "tool") if (value := account[f"--eval-{name}-key"])}
    if path := account["--eval-config"]:
        account.judge("--eval-prompt-data", Verdict.NOT_NEEDED, "`--eval-config` has the sets")
        try:
            return [fields | _checked(account, each) for each in _read_config(path)]
        except ConfigError as error:
            account.problems += error.problems
            return []
    words = account["--eval-prompt-data"] or []
    words = ["aime", *words] if len(words) == 1 else words  # slime's name for a lone set.
    if len(words) % 2:
        account.problems.append("--eval-prompt-data takes pairs of a name and a path. Complete the last one.")
    return [fields | {"name": name, "path": path} for name, path in zip(words[::2], words[1::2], strict=False)]


def evaluation_keys(account: Account, sets: list[dict[str, Any]]) -> dict[str, Any]:
    if not sets:
        return {}
    keys: dict[str, Any] = {
        "eval.path": {each["name"]: _entry(account, each) for each in sets},
        "eval.max_prompt_tokens": account["--eval-max-prompt-len"] or (0 if prompt_limit(account) else None),
    }
    for name in ("temperature", "top-p", "top-k"):
        own = account[f"--eval-{name}"]
        keys[f"eval.{name.replace('-', '_')}"] = account[f"--rollout-{name}"] if own is None else own
    return keys


def _entry(account: Account, own: dict[str, Any]) -> Any:
    entry = {key: own[name] for name, (_, key) in _SETTINGS.items() if name in own}
    if account["--eval-config"]:
        entry["name"] = own["name"]  # It becomes each sample's `source`, by which the bridge finds the set's settings.
    path = source(account, "--eval-config" if account["--eval-config"] else "--eval-prompt-data", own["path"])
    return {"path": path} | entry if entry or not isinstance(path, str) else path


def _read_config(path: str) -> list[dict[str, Any]]:
    """Its sets, with its defaults. slime reads it with OmegaConf, so it may hold `${oc.env:NAME}`."""
    given = read_yaml("--eval-config", path)
    try:
        whole: Any = OmegaConf.to_container(OmegaConf.create(given), resolve=True) if _is_map(given) else {}
    except OmegaConfBaseException as error:
        raise ConfigError(f"--eval-config {path} cannot be read: {str(error).splitlines()[0]}") from None
    section = whole["eval"] if _is_map(whole.get("eval")) else whole
    defaults, sets = section.get("defaults") or {}, section.get("datasets")
    if _is_map(sets) and all(map(_is_map, sets.values())):
        sets = [{"name": name} | each for name, each in sets.items()]
    if not (sets and isinstance(sets, list) and all(map(_is_map, [defaults, *sets]))):
        raise ConfigError(
            f"--eval-config {path} has no sets. Under `eval`, list `datasets`, each with a `name` and a `path`."
        )
    if unknown := [key for key in section if key not in ("defaults", "datasets") and section is not whole]:
        raise ConfigError(f"--eval-config {path}: `eval` has {unknown[0]}. It takes only `defaults` and `datasets`.")
    if len({str(each.get("name")) for each in sets}) < len(sets):
        raise ConfigError(f"--eval-config {path}: two sets have the same name, or none. Give each its own.")
    return [_without_nulls(defaults) | _without_nulls(each) for each in sets]


def _checked(account: Account, given: dict[str, Any]) -> dict[str, Any]:
    where = f"--eval-config {account['--eval-config']}: the set {given.get('name', 'without a name')}"
    problems = [f"{where} has no {key}. Add it." for key in ("name", "path") if key not in given]
    own = {}
    for key, value in given.items():
        if key == _OVERRIDES and _is_map(value):
            own[key] = value
        elif key not in _KINDS:
            close = difflib.get_close_matches(str(key), _KINDS, 1, 0.8)
            fix = f"Did you mean {close[0]}?" if close else f"A set takes: {', '.join(_KINDS)}, and a map {_OVERRIDES}."
            problems.append(f"{where} has {key}, which is not supported. {fix}")
        else:
            try:
                own[key] = _KINDS[key](str(value))
            except ValueError:
                problems.append(f"{where} has {key}: {value!a}, which must be {KIND_NAMES[_KINDS[key]]}.")
    is_built_in = own.get("rm_type") and not account["--custom-rm-path"]
    if is_built_in and (problem := type_problem(own["rm_type"], account["--rm-url"], account["--reward-key"])):
        problems.append(f"{where}: {problem.replace('--rm-type', 'rm_type', 1)}")
    if problems:
        raise ConfigError(*problems)
    return own


def _is_map(value: Any) -> bool:
    return isinstance(value, dict)


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
