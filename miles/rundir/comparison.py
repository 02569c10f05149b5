"""A run's closing lines: each set's first and last score, and whether they differ by more than chance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from miles.errors import ConfigError
from miles.files import stream_records
from miles.rundir.row_scores import evaluation_file, read_row_scores
from miles.tracking.scores import EVAL, Scores
from miles.tracking.uncertainty import FEWEST_MOVED, RowScore, mean_of, paired_change, stderr_of

_DAMAGE = (ConfigError, OSError, LookupError, TypeError, ValueError)  # No reason to fail a run that has finished.


@dataclass(frozen=True)
class _Measure:
    """What a set is scored by, and how that is printed."""

    name: str
    form: str = ".3f"
    sign: int = 1  # Of a change for the better.

    def amount(self, value: float, stderr: float) -> str:
        if self.form.endswith("%"):
            return f"{100 * value:.1f} +/- {100 * stderr:.1f} points"
        digits = max(3, 1 - math.floor(math.log10(max(value, stderr, 1e-7))))  # A small change is not shown as 0.
        return f"{value:.{digits}f} +/- {stderr:.{digits}f}"


_ACCURACY, _REWARD, _LOSS = _Measure("accuracy", ".0%"), _Measure("reward"), _Measure("loss", sign=-1)


def comparisons(run: Path, scores: Scores) -> Iterator[str]:
    """Scores are compared only within a stretch that no change interrupts."""
    for number, stretches in enumerate(zip(scores.stretches, scores.losses, strict=True)):
        for stretch, is_loss in zip(stretches, (False, True), strict=True):
            for name in dict.fromkeys(name for each in stretch.values() for name in each):
                steps = [step for step, each in stretch.items() if name in each]
                if len(steps) == 1 and number < len(scores.stretches) - 1:
                    continue
                ends = {step: stretch[step][name] for step in (steps[0], steps[-1])}
                files = [evaluation_file(name, scores.kind_of(number, step), step) for step in ends]
                is_accuracy = all(_is_right_or_wrong(run / EVAL / file) for file in files)
                measure = _LOSS if is_loss else _ACCURACY if is_accuracy else _REWARD
                rows = [_rows(run, file, score) for file, score in zip(files, ends.values(), strict=True)]
                span = " to ".join(map(str, ends)) + " (after a change: see changes.jsonl)" * bool(number)
                figures = " -> ".join(format(score, measure.form) for score in ends.values())
                remark = _verdict(measure, *rows) if len(rows) > 1 else _precision(measure, *rows)
                yield f"Held-out {measure.name} ({name}), step {span}: {figures}{remark}"


def _is_right_or_wrong(samples: Path) -> bool:
    try:
        rewards = {sample["reward"] for sample in stream_records(samples)}
    except _DAMAGE:
        return False
    return bool(rewards) and rewards <= {0, 1, None}


def _rows(run: Path, file: Path, score: float) -> list[RowScore]:
    """Empty unless they give the score that was logged. Format 1 left failed samples out of that."""
    try:
        rows = read_row_scores(run, file)
        return rows if rows and math.isfinite(score) and math.isclose(mean_of(rows), score, abs_tol=1e-9) else []
    except _DAMAGE:
        return []


def _precision(measure: _Measure, rows: list[RowScore]) -> str:
    stderr = stderr_of(rows) if rows else None
    return "" if stderr is None else f" +/- {stderr:{measure.form}}"


def _verdict(measure: _Measure, before: list[RowScore], after: list[RowScore]) -> str:
    if not (before and after):
        return ", with no standard error: the prompts' own scores are not on record"
    if not (change := paired_change(before, after)):
        return ", with no standard error: that takes several prompts, and the same ones both times"
    if not change.moved:
        return ", and no prompt's score changed"
    way = "better" if measure.sign * change.value >= 0 else "worse"
    verdict = "beyond the noise" if change.is_beyond_noise else "within the noise"
    if change.moved < FEWEST_MOVED:
        verdict += f", as only {change.moved} of {change.prompts} prompts changed"
    return f", {way} by {measure.amount(abs(change.value), change.stderr)}: {verdict}"
