"""The prompts of a run: checked, kept on disk, and tokenized when asked for."""

import dataclasses
import hashlib
import os
import tempfile
import weakref
from array import array
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import msgspec
import numpy as np

from miles.data.records import Example
from miles.data.rendering import Renderer
from miles.data.roster import Roster
from miles.data.tokenizer import reply_text
from miles.errors import ConfigError, MilesError
from miles.sample import Sample, Status


class Store:
    """Encoded examples in a nameless file: they take little memory, and editing the data cannot disturb a run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        self._ends = array("q", [0])
        self.hash = hashlib.sha256()
        weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, encoded: bytes) -> int:
        """Returns the example's row."""
        try:
            self._ends.append(self._ends[-1] + self._file.write(encoded))
        except OSError as error:
            raise _no_room(error) from None
        self.hash.update(encoded)
        return len(self._ends) - 2

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise _no_room(error) from None

    def __getitem__(self, row: int) -> Example:
        self.flush()
        start, end = self._ends[row : row + 2]
        return tuple(msgspec.json.decode(os.pread(self._file.fileno(), end - start, start)))


def _no_room(error: OSError) -> MilesError:
    return MilesError(
        f"Cannot keep the prompts in {tempfile.gettempdir()}: {error.strerror}. Free some space there, or set TMPDIR."
    )


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing tries a failed write again.
        file.close()


@dataclass(frozen=True, eq=False)
class PromptSet:
    """Prompts to train or to evaluate on."""

    _store: Store
    _renderer: Renderer
    roster: Roster
    questions: np.ndarray  # The `question_hash` of each prompt.
    _shares: list[tuple[int, float]]  # For each weighted source, the row after its last one, and its weight.
    dropped: int

    def __len__(self) -> int:
        return len(self.roster)

    @property
    def digest(self) -> str:
        """Changes with the records, and not with their order, or the name or the format of their file."""
        return hashlib.sha256(np.sort(self.roster.records).tobytes()).hexdigest()

    @property
    def order_digest(self) -> str:
        """Changes with all of the data that decides which prompt a run draws when."""
        parts = self.roster.records.tobytes(), self.roster.rows.tobytes(), repr(self.pools()).encode()
        return hashlib.sha256(b"".join(parts)).hexdigest()

    @property
    def format_1_digest(self) -> str:
        """What a run folder of format 1 has in place of `order_digest`."""
        return hashlib.sha256(self._store.hash.digest() + self.roster.rows.tobytes()).hexdigest()

    def sample(self, i: int) -> Sample:
        """A new sample of prompt `i`. In a supervised set it comes with its reply."""
        row = int(self.roster.rows[i])
        example = self._store[row]
        ids, mask = self._renderer.encode(example)
        sample = Sample(self._renderer.prompt(example), label=example[1], metadata=example[2], row=row, prompt_ids=ids)
        sample.messages, sample.tool_schemas = self._renderer.conversation(example)
        if self._renderer.supervised:
            start = mask.index(1)
            sample.prompt_ids = ids[:start]
            sample.append_context(ids[start:])
            sample.loss_mask, sample.status = mask[start:], Status.COMPLETED
            sample.response = reply_text(self._renderer.tokenizer, ids[start:])
        return sample

    def render(self, i: int) -> str:
        """Prompt `i` as the model sees it."""
        return self._renderer.text(self._store[int(self.roster.rows[i])])

    def pools(self) -> list[tuple[range, float]]:
        """The runs of prompts that are drawn from separately, and their weights."""
        ends = [int(np.searchsorted(self.roster.rows, end)) for end, _ in self._shares]
        spans = map(range, [0, *ends], ends)
        return [(span, weight) for span, (_, weight) in zip(spans, self._shares, strict=True) if span]

    def split_holdout(self, size: float | int, earlier: Roster | None = None) -> tuple["PromptSet", "PromptSet"]:
        """The training and the held-out prompts. `size` is a share below 1, or a count.

        A prompt's side follows from its text, so copies of it stay together, and may make the count a little larger.
        If the run has held prompts out `earlier`, those stay the held-out ones, and new copies of them are left out.
        """
        count = max(1, round(size * len(self))) if size < 1 else int(size)
        if size <= 0 or (size >= 1 and size != count):
            raise ConfigError(f"eval.holdout={size} must be a share between 0 and 1, or a whole number of prompts.")
        # Near-equal texts have related checksums. Multiplying by an odd constant scatters them.
        ranks = self.roster.fingerprints * np.uint32(0x9E3779B1)
        held = barred = ranks <= np.sort(ranks)[min(count, len(self)) - 1]
        if earlier and (still_held := np.isin(np.arange(len(self)), earlier.places_in(self.roster))).any():
            held, barred = still_held, np.isin(self.roster.fingerprints, earlier.fingerprints)
        if barred.all():
            raise ConfigError(
                f"eval.holdout={size} leaves none of the {len(np.unique(ranks))} distinct prompts to train on. "
                "Lower it, or add prompts."
            )
        return self._subset(~barred, self.dropped), self._subset(held, 0)

    def _subset(self, chosen: np.ndarray, dropped: int) -> "PromptSet":
        return dataclasses.replace(
            self, roster=self.roster.subset(chosen), questions=self.questions[chosen], dropped=dropped
        )
