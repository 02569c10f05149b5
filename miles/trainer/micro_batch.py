"""What travels to a rank. The rank builds the trie, so that the driver does not."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from miles.image import Image
from miles.models.vision.places import positions
from miles.stored import fetch
from miles.trainer.datum import UNROUTED, AnyDatum, Datum, Distributions, StepBatch, StoredDatum
from miles.trainer.trie import Array, Trie, build_trie

IMAGE_KEYS = 2**30  # Above every token's id.


@dataclass(frozen=True)
class MicroBatch:
    """The datums of one forward pass. A replica that has run out of them takes part with none."""

    datums: list[Datum]
    places: list[int]  # Of each datum's first scored token.
    types: dict[str, str]  # Of the named arrays.
    share_prefix: bool
    widest: int  # The nodes of the largest trie that any replica computes at the same time.

    @property
    def trie(self) -> Trie:
        return self._built[0]

    @functools.cached_property
    def scored(self) -> dict[str, Array]:
        """For each scored token: the named arrays, its id and place, and the node of the trie that predicts it."""
        added = dict.fromkeys(["targets", "places", "nodes"], "int32")
        assert not added.keys() & self.types.keys(), "a datum's array has a name that the trainer uses"
        types = self.types | added
        parts = {name: [np.empty(0, kind)] for name, kind in types.items()}
        for datum, place, path in zip(self.datums, self.places, self._built[1], strict=True):
            targets, nodes = datum.ids[datum.is_scored], path[datum.is_scored[1:]]
            own = {"targets": targets, "places": place + np.arange(len(targets)), "nodes": nodes}
            for name, values in (datum.arrays | own).items():
                parts[name].append(np.full(len(targets), values, types[name]))
        return {name: np.concatenate(each) for name, each in parts.items()}

    def distributions(self, temperature: float) -> Distributions | None:
        """For each scored token, unless all were drawn from the whole vocabulary at this temperature."""
        if not any(datum.distributions for datum in self.datums):
            return None
        return Distributions.join([d.distributions or Distributions.plain(d.count, temperature) for d in self.datums])

    def experts(self, nodes: int) -> Array | None:
        """By node, layer and choice, if any are given. `nodes` counts any padding after the trie."""
        given = [(p, d.experts) for d, p in zip(self.datums, self._built[1], strict=True) if d.experts is not None]
        if not given:
            return None
        experts = np.full((nodes, *given[0][1].shape[1:]), UNROUTED, np.int16)
        for path, own in given:
            experts[path] = own
        return experts

    def image_rows(self, nodes: int) -> tuple[list[Image], Array]:
        """The images to compute, and for each node its image and its row in that: [nodes, 2], with -1 for text."""
        found: dict[tuple[int, int], tuple[int, Image]] = {}
        rows = np.full((nodes, 2), -1)
        for index, (datum, path) in enumerate(zip(self.datums, self._built[1], strict=True)):
            for number, placed in datum.images:
                which, _ = found.setdefault((number, 0 if self.share_prefix else index), (len(found), placed.image))
                own = path[placed.places]
                rows[own, 0], rows[own, 1] = which, np.arange(len(own))
        return [image for _, image in found.values()], rows

    def positions(self, nodes: int) -> Array:
        """[nodes, 3], for a RoPE with sections."""
        found = np.zeros((nodes, 3), np.int32)
        for datum, path in zip(self.datums, self._built[1], strict=True):
            found[path] = positions(len(path), [placed for _, placed in datum.images])
        return found

    @functools.cached_property
    def _built(self) -> tuple[Trie, list[Array]]:
        return build_trie(list(map(trie_keys, self.datums)), self.share_prefix)


Update = list[MicroBatch]  # A replica's part of one optimizer step.
RankBatch = StepBatch[MicroBatch]


def fetched(batch: RankBatch) -> RankBatch:
    """A batch as the driver packed it may hold stored datums. This one has their tokens."""
    given: list[AnyDatum] = [datum for update in batch.updates for each in update for datum in each.datums]
    if not (stored := [datum for datum in given if isinstance(datum, StoredDatum)]):
        return batch
    whole = {id(datum): datum.whole(own) for datum, own in zip(stored, fetch([d.reply for d in stored]), strict=True)}
    updates = [
        [replace(each, datums=[whole.get(id(datum), datum) for datum in each.datums]) for each in update]
        for update in batch.updates
    ]
    return replace(batch, updates=updates)


def trie_keys(datum: AnyDatum) -> Array:
    """The inputs in the low 32 bits. A digest of the experts above them keeps differently routed tokens apart.

    An image's tokens have its number, counted from IMAGE_KEYS, in place of the pad's id. So no two are ever merged.
    """
    inputs = datum.ids[:-1].copy() if datum.images else datum.ids[:-1]
    for number, placed in datum.images:
        inputs[placed.places] = IMAGE_KEYS + number
    if datum.experts is None:
        return inputs
    rows = datum.experts.reshape(len(inputs), -1)
    return (rows @ _digest_factors(rows.shape[1]) << 32) | inputs


@functools.cache
def _digest_factors(count: int) -> Array:
    return np.random.default_rng(0).integers(2**32, size=count) | 1
