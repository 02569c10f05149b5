"""The prompts of a run: checked, kept on disk, and tokenized when asked for."""

import bisect
import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from miles.data.holdout import choose_held_out
from miles.data.image_store import ImageStore
from miles.data.records import Example
from miles.data.rendering import Renderer
from miles.data.roster import Roster
from miles.data.store import Store
from miles.data.tokenizer import reply_text
from miles.image import BadImage
from miles.sample import Sample, Status


def example_at(store: Store, row: int) -> Example:
    return tuple(msgspec.json.decode(store[row]))


@dataclass(frozen=True)
class Span:
    """The rows of one entry. `end` is the row after its last one, and `dropped` counts those that are too long."""

    end: int
    source: str | None
    renderer: Renderer
    dropped: int


@dataclass(frozen=True, eq=False)
class PromptSet:
    """Prompts to train or to evaluate on."""

    _store: Store
    _spans: list[Span]
    roster: Roster
    questions: np.ndarray  # The `question_hash` of each prompt.
    _shares: list[tuple[int, float]]  # For each weighted source, the row after its last one, and its weight.
    dropped: int
    images: ImageStore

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
        example, span = example_at(self._store, row), self._span(row)
        renderer = span.renderer
        ids, mask = renderer.encode(example)
        sample = Sample(renderer.prompt(example), example[1], example[2], source=span.source, row=row, prompt_ids=ids)
        sample.messages, sample.tool_schemas = renderer.conversation(example)
        if renderer.supervised:
            start = mask.index(1)
            sample.prompt_ids = ids[:start]
            sample.append_context(ids[start:])
            sample.loss_mask, sample.status = mask[start:], Status.COMPLETED
            sample.response = reply_text(renderer.tokenizer, ids[start:])
        try:
            sample.images = self.images.load(renderer.counted_text(example)) if self.images else []
        except BadImage as error:
            sample.fail(f"An image of row {row} {error}")
        return sample

    def render(self, i: int) -> str:
        """Prompt `i` as the model sees it."""
        row = int(self.roster.rows[i])
        return self._span(row).renderer.text(example_at(self._store, row))

    def by_source(self) -> dict[str | None, "PromptSet"]:
        """The prompts of each source that has any. None stands for the entries that have no name."""
        return {
            name: self._subset(own, sum(span.dropped for span in self._spans if span.source == name and self.dropped))
            for name, own in self._source_masks().items()
        }

    def pools(self) -> list[tuple[range, float]]:
        """The runs of prompts that are drawn from separately, and their weights."""
        ends = [int(np.searchsorted(self.roster.rows, end)) for end, _ in self._shares]
        spans = map(range, [0, *ends], ends)
        return [(span, weight) for span, (_, weight) in zip(spans, self._shares, strict=True) if span]

    def source_shares(self) -> dict[str | None, float]:
        """The share of a run's draws that each source gets."""
        pools = self.pools()
        weights = np.concatenate([np.full(len(pool), weight / len(pool)) for pool, weight in pools])
        return {name: float(weights[own].sum() / weights.sum()) for name, own in self._source_masks().items()}

    def split_holdout(self, size: float | int, earlier: Roster | None = None) -> tuple["PromptSet", "PromptSet"]:
        """The training and the held-out prompts. `size` is a share below 1, or a count, of each source.

        A prompt's side follows from its text, so copies of it stay together, and may make the count a little larger.
        If the run has held prompts out `earlier`, those stay the held-out ones, and new copies of them are left out.
        """
        held, barred = choose_held_out(size, self.roster, self._source_masks(), earlier)
        return self._subset(~barred, self.dropped), self._subset(held, 0)

    def without(self, is_unwanted: Callable[[dict[str, Any]], bool]) -> "PromptSet":
        """Less the prompts whose metadata is unwanted."""
        kept = [not is_unwanted(example_at(self._store, int(row))[2]) for row in self.roster.rows]
        return self._subset(np.array(kept, bool), self.dropped)

    def _span(self, row: int) -> Span:
        return self._spans[bisect.bisect_right(self._spans, row, key=lambda span: span.end)]

    def _source_masks(self) -> dict[str | None, np.ndarray]:
        places = np.searchsorted([span.end for span in self._spans], self.roster.rows, side="right")
        names = [span.source for span in self._spans]
        masks = {name: np.array([each == name for each in names])[places] for name in dict.fromkeys(names)}
        return {name: own for name, own in masks.items() if own.any()}

    def _subset(self, chosen: np.ndarray, dropped: int) -> "PromptSet":
        return dataclasses.replace(
            self, roster=self.roster.subset(chosen), questions=self.questions[chosen], dropped=dropped
        )
