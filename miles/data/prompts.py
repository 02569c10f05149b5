"""The prompts of a run: checked, kept on disk, and tokenized when asked for."""

import dataclasses
import hashlib
import os
import tempfile
import weakref
from array import array
from dataclasses import dataclass

import msgspec
import numpy as np

from miles.data.records import Example
from miles.data.rendering import Renderer
from miles.errors import ConfigError
from miles.sample import Sample, Status


class Store:
    """Encoded examples in a nameless file: they take little memory, and editing the data cannot disturb a run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        self._ends = array("q", [0])
        self.hash = hashlib.sha256()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, encoded: bytes) -> int:
        """Returns the example's row."""
        self._ends.append(self._ends[-1] + self._file.write(encoded))
        self.hash.update(encoded)
        return len(self._ends) - 2

    def __getitem__(self, row: int) -> Example:
        self._file.flush()
        start, end = self._ends[row : row + 2]
        return tuple(msgspec.json.decode(os.pread(self._file.fileno(), end - start, start)))


@dataclass(frozen=True, eq=False)
class PromptSet:
    _store: Store
    _renderer: Renderer
    _rows: np.ndarray  # Ascending.
    _fingerprints: np.ndarray  # For each of `_rows`, a hash of the prompt alone.
    _shares: list[tuple[int, float]]  # For each weighted source, the row after its last one, and its weight.
    dropped: int

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def digest(self) -> str:
        """Changes with the records, and not with the name or the format of their file."""
        return hashlib.sha256(self._store.hash.digest() + self._rows.tobytes()).hexdigest()

    def sample(self, i: int) -> Sample:
        """A new sample of prompt `i`. In a supervised set it comes with its reply."""
        row = int(self._rows[i])
        example = self._store[row]
        ids, mask = self._renderer.encode(example)
        sample = Sample(prompt=example[0], label=example[1], metadata=example[2], row=row, prompt_ids=ids)
        if self._renderer.supervised:
            start = mask.index(1)
            sample.prompt_ids = ids[:start]
            sample.append_context(ids[start:])
            sample.loss_mask, sample.status = mask[start:], Status.COMPLETED
            sample.response = self._renderer.tokenizer.decode(ids[start:], skip_special_tokens=True)
        return sample

    def render(self, i: int) -> str:
        """Prompt `i` as the model sees it."""
        return self._renderer.text(self._store[int(self._rows[i])])

    def pools(self) -> list[tuple[range, float]]:
        """The runs of prompts that are drawn from separately, and their weights."""
        ends = [int(np.searchsorted(self._rows, end)) for end, _ in self._shares]
        spans = map(range, [0, *ends], ends)
        return [(span, weight) for span, (_, weight) in zip(spans, self._shares, strict=True) if span]

    def split_holdout(self, size: float | int) -> tuple["PromptSet", "PromptSet"]:
        """The training and the held-out prompts. `size` is a share below 1, or a count.

        A prompt's side follows from its text, so copies of it stay together, and may make the count a little larger.
        """
        count = max(1, round(size * len(self))) if size < 1 else int(size)
        if size <= 0 or (size >= 1 and size != count):
            raise ConfigError(f"eval.holdout={size} must be a share between 0 and 1, or a whole number of prompts.")
        # Near-equal texts have related checksums. Multiplying by an odd constant scatters them.
        ranks = self._fingerprints * np.uint32(0x9E3779B1)
        held = ranks <= np.sort(ranks)[min(count, len(self)) - 1]
        if held.all():
            raise ConfigError(
                f"eval.holdout={size} leaves none of the {len(np.unique(ranks))} distinct prompts to train on. "
                "Lower it, or add prompts."
            )
        return self._subset(~held, self.dropped), self._subset(held, 0)

    def _subset(self, chosen: np.ndarray, dropped: int) -> "PromptSet":
        rows, fingerprints = self._rows[chosen], self._fingerprints[chosen]
        return dataclasses.replace(self, _rows=rows, _fingerprints=fingerprints, dropped=dropped)
