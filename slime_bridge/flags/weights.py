"""Finds, for a flag that names one of slime's checkpoints, the Hugging Face folder with the same weights."""

import json
import re
from pathlib import Path

from miles import ConfigError
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account
from slime_bridge.flags.torch_dist import has_same_weights

_TRACKER = "latest_checkpointed_iteration.txt"
_CONVERTED = re.compile(r"[_-]torch[_-]dist$")  # As slime's guides name a conversion, after its model.


def starting_model(account: Account) -> str | None:
    """In slime, `--hf-checkpoint` need only have the architecture, and the weights are those of `--ref-load`."""
    named: str | None = account["--hf-checkpoint"]
    if not (named and account["--ref-load"]):
        return named
    model = find_weights(account, "--ref-load") or named
    if model != named:
        account.judge("--hf-checkpoint", Verdict.NOT_NEEDED, f"{model} has the config and the tokenizer too")
        if is_hugging_face(resolved(named)) and _chat_template(named) != _chat_template(model):
            why = f"slime takes its chat template, and miles that of {model}, which is another. Copy it there"
            account.differ("--hf-checkpoint", why)
    return model


def _chat_template(model: str) -> object:
    folder = resolved(model)
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8", "replace")
    try:
        return json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def find_weights(account: Account, name: str) -> str | None:
    """None if there is no such folder, which is then a problem in the account."""
    try:
        model, why = _find(name, account[name], account["--hf-checkpoint"] or "")
    except ConfigError as error:
        account.problems += error.problems
        return None
    is_stand_in, config = resolved(model) != resolved(account[name]), resolved(model) / "config.json"
    is_guess = is_stand_in and not resolved(account[name]).exists()
    account.judge(name, Verdict.DIFFERS if is_guess else Verdict.MAPPED, why)
    if is_stand_in and config.is_file() and b'"quant_method"' in config.read_bytes():
        account.differ(name, f"{why}, dequantized and with its layers unchecked. For other weights, give their folder")
    return model


def _find(name: str, given: str, named: str) -> tuple[str, str]:
    folder = resolved(given)
    fix = f"{export_advice(folder, named)}\nThen give {name} NEW."
    if is_trained(folder):  # Megatron reads these even if a Hugging Face model is in the same folder.
        raise ConfigError(f"{name} {given} holds weights that slime trained, which miles cannot read. {fix}")
    if given == named or folder == resolved(named):
        return named, "it is `--hf-checkpoint`"
    if is_hugging_face(folder):
        return given, "it is a Hugging Face folder, and is read as it is"
    stem = _CONVERTED.sub("", Path(given).name)
    beside = Path(given).parent / stem
    origins = [str(beside)] if is_hugging_face(resolved(beside)) and resolved(beside) != resolved(named) else []
    if not folder.exists():
        origins += [named] * (Path(named).name.casefold() == stem.casefold())
        if origins and stem != Path(given).name:
            return origins[0], f"there is no such folder. Going by its name, the weights are those of {origins[0]}"
        raise ConfigError(
            f"{name} {given} does not exist. Give the Hugging Face folder with the weights that it means."
        )
    if (folder / "checkpoints").is_dir():
        raise ConfigError(
            f"{name} {given} is a run of miles. Give its model: {Path(given, 'hf')} if it has finished, "
            f"or else the NEW of `miles export {given} NEW`."
        )
    if not is_slimes(folder):
        raise ConfigError(f"{name} {given} holds no model. Give a Hugging Face folder, with its config.json.")
    if found := next((each for each in [*origins, named] if has_same_weights(_newest(folder), resolved(each))), None):
        return found, f"it is a conversion of {found}, which is read in its place"
    raise ConfigError(
        f"{name} {given} is a conversion, which miles cannot read, and its weights were not found in {named}. "
        f"Give the Hugging Face folder that it was made from. If that is gone: {fix}"
    )


def export_advice(folder: Path, origin: str | None) -> str:
    return (
        "Export it with slime:\n  python tools/convert_torch_dist_to_hf.py "
        f"--input-dir {_newest(folder)} --output-dir NEW --origin-hf-dir {origin}"
    )


def resolved(folder: str | Path) -> Path:
    return Path(folder).expanduser().resolve()


def is_hugging_face(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def is_slimes(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in (_TRACKER, "iter_[0-9]*", "*.distcp"))


def is_trained(folder: Path) -> bool:
    return is_slimes(folder) and _newest(folder).name != "release"


def _newest(folder: Path) -> Path:
    """The checkpoint that Megatron would load."""
    mark = (folder / _TRACKER).read_bytes().strip() if (folder / _TRACKER).exists() else b""
    if mark == b"release":
        return folder / "release"
    return folder / f"iter_{int(mark):07}" if mark.isdigit() else max(folder.glob("iter_[0-9]*"), default=folder)
