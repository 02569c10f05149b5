"""The files that grow with each step: metrics, samples and the ledger. After a resume they hold each step once."""

import json
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from miles.files import explaining_disk_errors, json_lines, sync, write_text
from miles.rollout.batches import Batch
from miles.sample import Group

Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    """A line without its end was cut short by a kill."""
    lines = path.read_text("utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n") and line.strip()]


def eval_rewards(record: Record) -> dict[str, float]:
    return {found[1]: value for key, value in record.items() if (found := re.fullmatch(r"eval/([^/]+)/reward", key))}


def sample_lines(groups: Sequence[Group]) -> str:
    def rows() -> Iterator[Record]:
        for group in groups:
            for sample in group.samples:
                yield {"group": group.number} | vars(sample)

    return json_lines(rows())


class JournalListener:
    """Each method gets the record of the step in progress."""

    def rewound(self, record: Record) -> None:
        """After the files have gone back to a checkpoint, or to nothing."""

    def saving(self, record: Record) -> None:
        """Before a checkpoint appears."""

    def ended(self, record: Record) -> None:
        """After the record is written."""


class Journal:
    """`record` is the step in progress. Everything that measures something adds to it."""

    def __init__(self, folder: Path, save_samples_every: int) -> None:
        self._folder, self._save_samples_every = folder, save_samples_every
        self._metrics, self._ledger = folder / "metrics.jsonl", folder / "ledger.jsonl"
        self.record: Record = {"step": 0}
        self.evaluations: dict[int, dict[str, float]] = {}
        self.listener = JournalListener()
        self._last_written = -1

    def rewind(self, step: int, in_checkpoint: Record) -> None:
        """Forgets what came after a checkpoint. Its own step is open again, as its evaluation may be missing."""
        kept = {}
        for path in (self._ledger, self._metrics):
            kept[path] = [record for record in read_records(path) if 0 < step >= record["step"]]
            if path.exists():
                write_text(path, json_lines(kept[path]))
        for path in [*self._folder.glob("samples/step_*.jsonl"), *self._folder.glob("eval/*/step_*.jsonl")]:
            if (number := path.stem.removeprefix("step_")).isdecimal() and int(number) > step:
                path.unlink()
        records = {record["step"]: record for record in kept[self._metrics]}
        self.evaluations = {number: rewards for number, record in records.items() if (rewards := eval_rewards(record))}
        self.record = records.get(step) or in_checkpoint | {"step": step}
        self._last_written = max(records, default=-1)
        self.listener.rewound(self.record)

    def begin_step(self, batch: Batch) -> None:
        self.record = {"step": batch.step} | batch.metrics

    def add_batch(self, batch: Batch) -> None:
        """Once it is trained, and before its checkpoint, so that no checkpoint is ahead of these files."""
        if self._save_samples_every and batch.step % self._save_samples_every == 0:
            write_text(self._folder / "samples" / f"step_{batch.step}.jsonl", sample_lines(batch.groups))
        self._append(self._ledger, [{"step": batch.step} | entry for entry in batch.ledger_entries])

    def add_evaluation(self, name: str, groups: Sequence[Group], metrics: dict[str, float]) -> None:
        step = self.record["step"]
        self.record |= metrics
        self.evaluations[step] = eval_rewards(self.record)
        if self._save_samples_every:
            (self._folder / "eval").mkdir(exist_ok=True)
            write_text(self._folder / "eval" / name / f"step_{step}.jsonl", sample_lines(groups))

    def end_step(self) -> None:
        # JSON has no NaN, and strict readers refuse a file that holds one.
        record = {key: value if value is None or math.isfinite(value) else None for key, value in self.record.items()}
        if record["step"] == self._last_written:
            write_text(self._metrics, json_lines([*read_records(self._metrics)[:-1], record]))
        elif len(record) > 1:
            self._append(self._metrics, [record])
            self._last_written = self.record["step"]
        self.listener.ended(self.record)

    def best_step(self, among: Sequence[int]) -> int | None:
        evaluated = [step for step in among if step in self.evaluations]
        return max(evaluated, key=lambda step: (statistics.fmean(self.evaluations[step].values()), step), default=None)

    def sync(self) -> None:
        self.listener.saving(self.record)
        for path in (self._metrics, self._ledger):
            if path.exists():
                sync(path)

    def _append(self, path: Path, records: list[Record]) -> None:
        with explaining_disk_errors(path), path.open("a", encoding="utf-8") as file:
            file.write(json_lines(records))
