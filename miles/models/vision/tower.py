"""A vision tower without its numbers: a transformer over an image's patches, whose outputs replace embeddings."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from miles.models.vision.sizing import Sizing
from miles.models.weights import Weight, in_parts

MODULE = "tower"  # Its attribute in the trainer's model and in the engine's.


@dataclass(frozen=True)
class TowerNames:
    """The published names of a tower's modules. Those from `norms` to `down` follow a `block`'s."""

    patches: str
    positions: str | None
    block: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # One module, or three.
    output: str
    ups: tuple[str, ...]  # A gate comes first.
    down: str
    merger: tuple[str, ...]  # A norm, and then one or two linear layers.
    deep_merger: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tower:
    """It joins each square of `merge` patches a side into one token."""

    names: TowerNames
    sizing: Sizing
    pad_id: int
    scale: float  # A pixel's byte is multiplied by this, and then normalised.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    depth: int
    width: int
    units: int
    heads: int
    patch: int
    merge: int
    output_size: int
    frames: int = 0  # In a video's patch, if it reads videos. An image is repeated that often.
    position_side: int = 0  # Of the square of learned positions, which is stretched over an image.
    rope_theta: float | None = None
    eps: float = 1e-6
    has_rms_norms: bool = False
    window: int = 0  # The tokens on a side of the squares that attend apart, in all but `full_blocks`.
    full_blocks: tuple[int, ...] = ()
    deep_blocks: tuple[int, ...] = ()  # Their outputs are added after the language model's first layers, in turn.
    # The language model's RoPE: how many frequencies follow time, the row and the column. Without, an image is a line.
    sections: tuple[int, ...] = ()
    interleaved: bool = False
    trained: bool = False

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Every rank that has the tower has all of it."""
        weights: list[Weight] = []
        for name, shape in self._tensors():
            own = f"{MODULE}.{parameter_name(name)}"
            whole = Weight(name, own, own, (shape[0], math.prod(shape[1:])) if shape[2:] else shape)
            weights += in_parts(whole, {"rows": shape[0]}, shape) if shape[2:] else [whole]
        return tuple(weights)

    @functools.cached_property
    def num_parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def flops(self) -> int:
        """Of the matrix products for a largest image, without attention's own."""
        return 2 * self.num_parameters * self.merge**2 * self.sizing.most_tokens

    @property
    def axes(self) -> list[int]:
        """For each of the language model's frequencies, which of a token's three positions it follows."""
        if not self.interleaved:
            return [axis for axis, count in enumerate(self.sections) for _ in range(count)]
        return [i % 3 if i < 3 * self.sections[i % 3] else 0 for i in range(sum(self.sections))]

    def _tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        names, width, joined = self.names, self.width, self.width * self.merge**2

        def module(name: str, *shape: int, bias: bool = True) -> list[tuple[str, tuple[int, ...]]]:
            return [(f"{name}.weight", shape), *[(f"{name}.bias", shape[:1])] * bias]

        def merger(norm: str, *linear: str, normed: int) -> Iterator[tuple[str, tuple[int, ...]]]:
            yield from module(norm, normed, bias=not self.has_rms_norms)
            yield from module(linear[0], joined, joined) if linear[1:] else ()
            yield from module(linear[-1], self.output_size, joined, bias=len(linear) > 1)

        frames = [self.frames] * bool(self.frames)
        yield from module(names.patches, width, 3, *frames, self.patch, self.patch, bias=bool(names.positions))
        yield from module(names.positions, self.position_side**2, width, bias=False) if names.positions else ()
        for block in map(names.block.format, range(self.depth)):
            for name in names.norms:
                yield from module(block + name, width, bias=not self.has_rms_norms)
            for name in names.qkv:
                yield from module(block + name, 3 * width // len(names.qkv), width)
            yield from module(block + names.output, width, width)
            for name in names.ups:
                yield from module(block + name, self.units, width)
            yield from module(block + names.down, width, self.units)
        for number in range(len(self.deep_blocks)):
            yield from merger(*(name.format(number) for name in names.deep_merger), normed=joined)
        yield from merger(*names.merger, normed=width)


def parameter_name(tensor: str) -> str:
    return tensor.replace(".", "_")
