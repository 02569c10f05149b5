"""The files that grow with each step: metrics, samples and the ledger. After a resume they hold each step once."""

import asyncio
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from miles.files import (
    commit_file,
    explaining_disk_errors,
    json_lines,
    partial_name,
    stream_records,
    sync,
    write_parts,
    write_text,
)
from miles.image import IMAGES
from miles.rollout.batches import Batch
from miles.rundir.row_scores import SCORES, evaluation_file, write_row_scores
from miles.rundir.sample_file import Writers, sample_lines, stage_samples
from miles.sample import Group
from miles.tracking.scores import BASELINE, EVAL, Scores
from miles.tracking.uncertainty import RowScore

Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    return list(stream_records(path))


def write_images(folder: Path, groups: Sequence[Group]) -> Iterator[None]:
    """Writes those that the folder lacks, one for each item that is taken."""
    for image in dict.fromkeys(each for group in groups for sample in group.samples for each in sample.images):
        if not (path := folder / IMAGES / image.file_name).exists():
            with explaining_disk_errors(path):
                path.parent.mkdir(exist_ok=True)
                partial_name(path).write_bytes(image.data)
                partial_name(path).replace(path)
            yield


class JournalListener:
    """What hears of the journal's changes. Each method gets the record of the step in progress."""

    def rewound(self, record: Record) -> None:
        """After the files have gone back to a checkpoint, or to nothing."""

    def saving(self, record: Record) -> None:
        """Before a checkpoint appears."""

    def ended(self, record: Record) -> None:
        """After the record is written."""


class Journal:
    """Writes each step's metrics, samples and ledger entries. `record` is the step in progress, which all add to."""

    def __init__(self, folder: Path, save_samples_every: int, changed_at: Sequence[int] = ()) -> None:
        self._folder, self._save_samples_every = folder, save_samples_every
        self._metrics, self._ledger = folder / "metrics.jsonl", folder / "ledger.jsonl"
        self.record: Record = {"step": 0}
        self.changed_at, self.scores, self._before = changed_at, Scores(changed_at), self.record
        self.listener = JournalListener()
        self._last_written = -1

    def rewind(self, step: int, in_checkpoint: Record) -> None:
        """Forgets what came after a checkpoint. Its own step is open again, as its evaluation may be missing."""
        kept = [record for record in read_records(self._metrics) if 0 < step >= record["step"]]
        if self._metrics.exists():
            write_text(self._metrics, json_lines(kept))
        if self._ledger.exists():  # It can have millions of lines.
            entries = itertools.takewhile(lambda entry: entry["step"] <= step, stream_records(self._ledger))
            write_parts(self._ledger, (json_lines([entry]).encode() for entry in entries))
        patterns = "samples/step_*.jsonl", "eval/*/*_*.jsonl", f"{SCORES}/*/*_*.jsonl"
        for path in [path for pattern in patterns for path in self._folder.glob(pattern)]:
            number = path.stem.removeprefix("step_").removeprefix(f"{BASELINE}_")
            if number.isdecimal() and int(number) > step:
                path.unlink()
        records = {record["step"]: record for record in kept}
        self.scores = Scores(self.changed_at, kept)
        self.record = records.get(step) or in_checkpoint | {"step": step}
        self._last_written = max(records, default=-1)
        self.listener.rewound(self.record)

    def begin_step(self, batch: Batch) -> None:
        self._before, self.record = self.record, {"step": batch.step} | batch.metrics

    def return_to(self, step: int) -> None:
        """Gives up the step after it, if that has begun."""
        if self.record["step"] > step:
            self.record = self._before

    async def stage_samples(self, batch: Batch, writers: Writers) -> None:
        """While the batch is trained."""
        if path := self._samples_file(batch):
            for _ in write_images(self._folder, batch.groups):
                await asyncio.sleep(0)
            await stage_samples(path, batch.groups, writers)

    def add_batch(self, batch: Batch) -> None:
        """Once it is trained, and before its checkpoint, so that no checkpoint is ahead of the ledger."""
        self._append(self._ledger, [{"step": batch.step} | entry for entry in batch.ledger_entries])

    def commit_samples(self, batch: Batch) -> None:
        if path := self._samples_file(batch):
            commit_file(path)

    def add_evaluation(
        self, name: str, groups: Sequence[Group], metrics: dict[str, float], rows: Sequence[RowScore], kind: str = EVAL
    ) -> None:
        """`metrics` are named as an evaluation's, whatever the `kind`."""
        self.record |= {kind + key.removeprefix(EVAL): value for key, value in metrics.items()}
        file = evaluation_file(name, kind, self.record["step"])
        write_row_scores(self._folder / SCORES / file, rows)
        if self._save_samples_every and groups:
            with explaining_disk_errors(self._folder / "eval"):
                (self._folder / "eval").mkdir(exist_ok=True)
            list(write_images(self._folder, groups))
            write_parts(self._folder / "eval" / file, sample_lines(groups))

    def end_step(self) -> None:
        # JSON has no NaN, and strict readers refuse a file that holds one.
        record = {key: value if value is None or math.isfinite(value) else None for key, value in self.record.items()}
        if record["step"] == self._last_written:
            write_text(self._metrics, json_lines([*read_records(self._metrics)[:-1], record]))
        elif len(record) > 1:
            self._append(self._metrics, [record])
            self._last_written = self.record["step"]
        self.listener.ended(self.record)

    def sync(self) -> None:
        self.listener.saving(self.record)
        for path in (self._metrics, self._ledger):
            if path.exists():
                sync(path)

    def _samples_file(self, batch: Batch) -> Path | None:
        is_due = self._save_samples_every and batch.step % self._save_samples_every == 0
        return self._folder / "samples" / f"step_{batch.step}.jsonl" if is_due else None

    def _append(self, path: Path, records: list[Record]) -> None:
        with explaining_disk_errors(path), path.open("a", encoding="utf-8") as file:
            file.write(json_lines(records))
