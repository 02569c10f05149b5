"""Tasks that cannot be run. Training leaves them out. An evaluation keeps them, so that they count as wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

from miles.data import PromptSet
from miles.data.tasks import TASK_FIELD
from miles.errors import Problems
from miles.rollout.evaluation import EvalSet

_SHOWN = 20


def leave_out_unrunnable(
    training: PromptSet | None, sets: Sequence[EvalSet], causes: Mapping[str, str]
) -> tuple[PromptSet | None, tuple[str, ...]]:
    """The prompts to train on, and what to tell the user. `causes` are by folder."""
    problems, cautions = Problems(), []

    def check(title: str, prompts: PromptSet, fate: str) -> None:
        runnable, folders = _split(prompts, causes)
        lines = [f"  {folder}: {causes[folder]}" for folder in folders[:_SHOWN]]
        lines += [f"  and {len(folders) - _SHOWN:,} more, which a run names in logs/driver.log"] * (
            len(folders) > _SHOWN
        )
        if not len(runnable):
            problems.add("\n".join([f"{title}: no task can be run.", *lines]))
        elif count := len(prompts) - len(runnable):
            cautions.append(
                "\n".join([f"{title}: {count:,} of {len(prompts):,} tasks cannot be run, and {fate}.", *lines])
            )

    for name, own in training.by_source().items() if training else ():
        check(f"data.path ({name})" if name else "data.path", own, "are left out")
    for each in sets:
        check(f'The evaluation set "{each.name}"', each.prompts, "count as wrong")
    problems.raise_any()
    return _split(training, causes)[0] if training else None, tuple(cautions)


def _split(prompts: PromptSet, causes: Mapping[str, str]) -> tuple[PromptSet, list[str]]:
    """Those that can be run, and the folders of the others."""
    folders: dict[str, None] = {}

    def is_unrunnable(metadata: dict[str, Any]) -> bool:
        if (folder := str(metadata.get(TASK_FIELD))) in causes:
            folders[folder] = None
        return folder in causes

    return prompts.without(is_unrunnable), list(folders)
