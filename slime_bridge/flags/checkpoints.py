"""What the folders behind `--load` and `--save` hold, if they exist, and what follows from that."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from miles import ConfigError
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account
from slime_bridge.flags.table import FRESH_START
from slime_bridge.flags.weights import export_advice, is_hugging_face, is_slimes, is_trained, resolved

_ORIGIN = "copied_from"  # A link, by which the same command line resumes the copy.


def folder_keys(account: Account, model: str | None) -> dict[str, Any]:
    reference, load, save = (account[name] for name in ("--ref-load", "--load", "--save"))
    if not load:
        pass
    elif _same(load, reference) or (_same(load, model) and not is_trained(resolved(load))):
        account.judge("--load", Verdict.NOT_NEEDED, "it is the starting model")
    elif is_slimes(resolved(load)):
        account.problems.append(
            f"--load {load} holds one of slime's own checkpoints, which miles cannot read. "
            f"{export_advice(resolved(load), model)}\n"
            "Then start from --ref-load NEW, with new folders for --load and --save."
        )
    elif is_hugging_face(resolved(load)):
        account.problems.append(f"--load {load} is a Hugging Face model. To start from it, give it as --ref-load.")
    elif not _checkpoints(load):
        account.judge("--load", Verdict.MAPPED, "resumes the run in this folder, which holds no checkpoint now")
    elif save and not _same(load, save):
        account.judge(
            "--load", Verdict.MAPPED, "its run is copied to a new `--save` at launch. A recipe does not do that"
        )
    else:
        save = load
    return {"run.dir": save} | _saving_keys(account)


def _saving_keys(account: Account) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if account["--save-interval"]:
        keys["checkpoint.keep"] = 1 if account["--save-retain-interval"] else 10**6
    if account["--save-hf"] and account["--async-save"]:
        account.judge("--async-save", Verdict.HINT, "`--save-hf` exports each checkpoint, and so waits for it")
        keys["checkpoint.background"] = False
    return keys


def prepare_resume(account: Account) -> None:
    """slime resumes from `--load` and writes to `--save`. A run of miles is one folder."""
    load, save = account["--load"], account["--save"]
    if save and _checkpoints(save):
        origin = resolved(save) / _ORIGIN
        if not (load and (_same(load, save) or (origin.exists() and origin.resolve() == resolved(load)))):
            raise ConfigError(f"--save {save} holds a run. To resume it, add --load {save}. Or name a new folder.")
    if not (load and (found := _checkpoints(load))):
        return
    if fresh := [name for name in FRESH_START if account[name]]:
        raise ConfigError(f"{fresh[0]}: a run resumes whole. For its weights alone, give {load}/hf as --ref-load.")
    if save and not _checkpoints(save):
        _copy_run(resolved(load), found[:-1], resolved(save))


def _copy_run(source: Path, older: list[Path], target: Path) -> None:
    if target.exists() and any(target.iterdir()):
        raise ConfigError(f"--save {target} is not empty, so the run in --load cannot go on there. Name a new folder.")
    left = {source / "hf", source / _ORIGIN, *source.glob(".*"), *older}

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in left]

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as staging:
        copy = shutil.copytree(source, Path(staging, "run"), ignore=ignored)
        (copy / _ORIGIN).symlink_to(source)
        copy.rename(target)


def _same(one: str, other: str | None) -> bool:
    return other is not None and resolved(one) == resolved(other)


def _checkpoints(folder: str) -> list[Path]:
    found = (path for path in resolved(folder).glob("checkpoints/step_*") if path.name[5:].isdecimal())
    return sorted(found, key=lambda path: int(path.name[5:]))
