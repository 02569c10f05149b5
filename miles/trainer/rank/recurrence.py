"""A delta net's convolution and recurrence over a trie, exactly as over each of its sequences.

The trie is cut into chains, so that each fork ends one. A chain starts from the last state of its parent's chain, and
the convolution sees its nearest ancestors in front of it. Chains of one depth are the sequences of one call.

States are large. So the chains go in waves, in the trie's order, and a wave runs again for the backward pass: only the
states of one wave exist at a time, with those of the path that leads to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from miles.devices.delta_rule import Bounds, DeltaKernel
from miles.models.mixers import DeltaNet
from miles.trainer.memory import WAVE_CHAINS
from miles.trainer.rank.attention import Upload
from miles.trainer.trie import Array, Trie

_NO_NODE = -1


@dataclass(frozen=True)
class _Chain:
    """A run of nodes without a fork."""

    nodes: range
    before: Array  # The ancestors that the convolution reaches. The last is the parent.

    @property
    def parent(self) -> int:
        return int(self.before[-1])


@dataclass(frozen=True)
class _Level:
    """The chains of a wave that run together. A wave has a pool of states, which starts with one of zeros."""

    bounds: Bounds
    parents: Tensor  # Each chain's first state, in the pool.
    forks: Tensor  # The chains whose last states join the pool.


@dataclass(frozen=True)
class _Wave:
    """Some neighbouring chains, level by level."""

    convolved: Tensor  # The input's rows: each chain's nodes, after its ancestors.
    blanks: Tensor  # Those of `convolved` that stand before a root.
    own: Tensor  # Those of `convolved` that are the chains' own nodes.
    levels: list[_Level]
    carried: Tensor  # The pool's states that later waves need.


class Recurrence:
    """What all of a micro-batch's delta nets call. Node `i` is in row `rows[i]` of their inputs and results."""

    def __init__(self, trie: Trie, rows: Array, taps: int, kernel: DeltaKernel, upload: Upload) -> None:
        self._trie, self._rows, self._kernel, self._upload = trie, rows, kernel, upload
        reach = max(1, taps - 1)
        chains = [_Chain(x, np.r_[[_NO_NODE] * reach, trie.ancestors(x.start)][-reach:]) for x in trie.chains()]
        self._waves: list[_Wave] = []
        pool, order = [_NO_NODE], list[range]()  # The node after which each state stands, and the results' nodes.
        for start in range(0, len(chains), WAVE_CHAINS):
            levels = _by_level(chains[start : start + WAVE_CHAINS])
            wave, pool = self._plan_wave(levels, pool)
            self._waves.append(wave)
            order += [chain.nodes for level in levels for chain in level]
        self._in_order = self._indices(rows[_nodes(order)].argsort())

    def __call__(self, spec: DeltaNet, taps: Tensor, mixed: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        """From [rows, key heads, ...] to [rows, value heads, value_dim]. `mixed` has queries, keys and values."""
        pool, results = decay.new_zeros(1, decay[0].numel(), spec.key_dim, spec.value_dim), []
        for wave in self._waves:
            inputs = wave, taps, mixed, decay.flatten(1), strength.flatten(1), pool
            result, pool = checkpoint(self._run, *inputs, use_reentrant=False, preserve_rng_state=False)
            results.append(result)
        return torch.cat(results).index_select(0, self._in_order)

    def _run(
        self, wave: _Wave, taps: Tensor, mixed: Tensor, decay: Tensor, strength: Tensor, pool: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = mixed.flatten(1).index_select(0, wave.convolved).index_fill_(0, wave.blanks, 0)
        x = self._kernel.convolve(x, taps).index_select(0, wave.own).unflatten(1, mixed.shape[1:])
        rows, sizes = wave.convolved[wave.own], [int(level.bounds.on_host[-1]) for level in wave.levels]
        _, heads, key_dim, value_dim = pool.shape
        parts = (each.split(sizes) for each in (x, decay.index_select(0, rows), strength.index_select(0, rows)))
        results = []
        for level, own, own_decay, own_strength in zip(wave.levels, *parts, strict=True):
            query, key, value = own.split([key_dim, key_dim, own.shape[2] - 2 * key_dim], 2)
            inputs = query, key, value.reshape(-1, heads, value_dim), own_decay, own_strength
            result, last = self._kernel.recur(*inputs, pool.index_select(0, level.parents), level.bounds)
            pool = torch.cat([pool, last.index_select(0, level.forks)])
            results.append(result)
        return torch.cat(results), pool.index_select(0, wave.carried)

    def _plan_wave(self, by_level: list[list[_Chain]], pool: list[int]) -> tuple[_Wave, list[int]]:
        """Also gives the next wave's pool."""
        ends, levels = self._trie.ends, []
        for chains in by_level:
            bounds = Bounds.of([len(chain.nodes) for chain in chains], self._upload)
            forks = [i for i, chain in enumerate(chains) if ends[chain.nodes[-1]] > chain.nodes.stop]
            parents = self._indices([pool.index(chain.parent) for chain in chains])
            levels.append(_Level(bounds, parents, self._indices(forks)))
            pool = pool + [chains[i].nodes[-1] for i in forks]
        chains = [chain for level in by_level for chain in level]
        nodes = _nodes([part for chain in chains for part in (chain.before, chain.nodes)])
        is_own = np.concatenate([np.arange(-len(chain.before), len(chain.nodes)) >= 0 for chain in chains])
        stop = max(chain.nodes.stop for chain in chains)
        carried = [i for i, node in enumerate(pool) if node == _NO_NODE or ends[node] > stop]
        rows = map(self._indices, (self._rows[nodes], np.flatnonzero(nodes == _NO_NODE), np.flatnonzero(is_own)))
        convolved, blanks, own = rows
        return _Wave(convolved, blanks, own, levels, self._indices(carried)), [pool[i] for i in carried]

    def _indices(self, values: Array | list[int]) -> Tensor:
        return self._upload(torch.tensor(values, dtype=torch.long))


def _by_level(chains: Sequence[_Chain]) -> list[list[_Chain]]:
    """Each comes one level after its parent's chain, or first if that is not among them."""
    levels: dict[int, list[_Chain]] = {}
    depths: dict[int, int] = {}  # By a chain's last node.
    for chain in chains:
        depths[chain.nodes[-1]] = depth = depths.get(chain.parent, -1) + 1
        levels.setdefault(depth, []).append(chain)
    return list(levels.values())


def _nodes(parts: Sequence[range | Array]) -> Array:
    return np.concatenate([np.arange(x.start, x.stop) if isinstance(x, range) else x for x in parts])
