"""What the folders behind `--ref-load`, `--load` and `--save` hold, if they exist, and what follows from that."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from miles import ConfigError
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account
from slime_bridge.flags.table import FRESH_START

_ORIGIN = "copied_from"  # A link, by which the same command line resumes the copy.


def folder_keys(account: Account) -> dict[str, Any]:
    model, reference, load, save = (account[name] for name in ("--hf-checkpoint", "--ref-load", "--load", "--save"))
    if reference and _is_hugging_face(reference):
        model = reference
        account.judge("--ref-load", Verdict.MAPPED, "`model.path`, because it is a Hugging Face folder")
        account.judge("--hf-checkpoint", Verdict.NOT_NEEDED, "`--ref-load` has the config and the tokenizer too")
    if not load:
        pass
    elif any(_same(load, other) for other in (model, reference)):
        account.judge("--load", Verdict.NOT_NEEDED, "it is the starting model, which comes from `--hf-checkpoint`")
    elif newest := _slime_checkpoint(_path(load)):
        account.problems.append(
            f"--load {load} holds one of slime's own checkpoints, which miles cannot read. Export it with slime:\n"
            f"  python tools/convert_torch_dist_to_hf.py --input-dir {newest} --output-dir NEW "
            f"--origin-hf-dir {model}\nThen start from --hf-checkpoint NEW, with new folders for --load and --save."
        )
    elif _is_hugging_face(load):
        account.problems.append(f"--load {load} is a Hugging Face model. To start from it, give it as --hf-checkpoint.")
    elif not _checkpoints(load):
        account.judge("--load", Verdict.MAPPED, "resumes the run in this folder, which holds no checkpoint now")
    elif save and not _same(load, save):
        account.judge(
            "--load", Verdict.MAPPED, "its run is copied to a new `--save` at launch. A recipe does not do that"
        )
    else:
        save = load
    return {"model.path": model, "run.dir": save} | ({"checkpoint.keep": 10**6} if account["--save-interval"] else {})


def prepare_resume(account: Account) -> None:
    """slime resumes from `--load` and writes to `--save`. A run of miles is one folder."""
    load, save = account["--load"], account["--save"]
    if save and _checkpoints(save):
        origin = _path(save) / _ORIGIN
        if not (load and (_same(load, save) or (origin.exists() and origin.resolve() == _path(load)))):
            raise ConfigError(f"--save {save} holds a run. To resume it, add --load {save}. Or name a new folder.")
    if not (load and (found := _checkpoints(load))):
        return
    if fresh := [name for name in FRESH_START if account[name]]:
        raise ConfigError(f"{fresh[0]}: a run resumes whole. For its weights alone, give {load}/hf as --hf-checkpoint.")
    if save and not _checkpoints(save):
        _copy_run(_path(load), found[:-1], _path(save))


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


def _path(folder: str) -> Path:
    return Path(folder).expanduser().resolve()


def _same(one: str, other: str | None) -> bool:
    return other is not None and _path(one) == _path(other)


def _is_hugging_face(folder: str) -> bool:
    return any(_path(folder).glob("config.json")) and any(_path(folder).glob("*.safetensors"))


def _checkpoints(folder: str) -> list[Path]:
    found = (path for path in _path(folder).glob("checkpoints/step_*") if path.name[5:].isdecimal())
    return sorted(found, key=lambda path: int(path.name[5:]))


def _slime_checkpoint(folder: Path) -> Path | None:
    if saved := sorted(folder.glob("iter_[0-9]*")):
        return saved[-1]
    return folder if any(any(folder.glob(name)) for name in ("latest_checkpointed_iteration.txt", "*.distcp")) else None
