"""The files that keep each record's part in an evaluation, so that two evaluations can be compared by prompt."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from miles.files import explaining_disk_errors, json_lines, stream_records, write_text
from miles.rollout.eval_figures import row_scores
from miles.sample import Group, Sample, Status
from miles.tracking.scores import EVAL
from miles.tracking.uncertainty import RowScore

SCORES = "scores"  # The folder, beside that of the evaluations' samples.
_SCORED_FIELDS = ("prompt", "label", "metadata", "row", "index", "reward", "penalized")


def evaluation_file(name: str, kind: str, step: int) -> Path:
    """Within the folder of the samples, or that of the scores."""
    return Path(name, f"{'step' if kind == EVAL else kind}_{step}.jsonl")


def write_row_scores(path: Path, scores: Sequence[RowScore]) -> None:
    with explaining_disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json_lines(map(asdict, scores)))


def read_row_scores(run: Path, file: Path) -> list[RowScore]:
    """An evaluation that has no such file may have its samples. Empty if it has neither."""
    if saved := [RowScore(**each) for each in stream_records(run / SCORES / file)]:
        return saved
    by_group = itertools.groupby(stream_records(run / EVAL / file), lambda each: each["group"])
    groups = [Group(number, list(map(_scored_sample, rows))) for number, rows in by_group]
    return row_scores(groups) if groups else []


def _scored_sample(saved: dict[str, Any]) -> Sample:
    return Sample(**{name: saved[name] for name in _SCORED_FIELDS if name in saved}, status=Status(saved["status"]))
