"""From an image to the pixels that a tower reads and the tokens that stand for them, as a model's processor has it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from miles.image import BadImage, Image

Size = tuple[int, int]  # Width and height.
_WIDEST_RATIO = 200


class Grid(NamedTuple):
    """An image's tokens: so many runs of them, each for one tile of rows by columns."""

    tiles: int
    rows: int
    columns: int

    @property
    def run(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.tiles * self.run


@dataclass(frozen=True)
class Whole:
    """Qwen's way: one tile with about the image's shape, and a token for each square of `cell` pixels a side."""

    cell: int
    least_pixels: int
    most_pixels: int
    resample: int
    pad = "<|image_pad|>"

    @property
    def most_tokens(self) -> int:
        return max(1, self.most_pixels // self.cell**2)

    def grid(self, size: Size) -> Grid:
        if max(size) > _WIDEST_RATIO * min(size):
            raise BadImage(f"has one side over {_WIDEST_RATIO} times the other, which the model refuses. Crop it.")
        area, cells = math.prod(size), [round(side / self.cell) for side in size]
        if math.prod(cells) * self.cell**2 > self.most_pixels:
            cells = [max(1, math.floor(side / math.sqrt(area / self.most_pixels) / self.cell)) for side in size]
        elif math.prod(cells) * self.cell**2 < self.least_pixels:
            cells = [math.ceil(side * math.sqrt(self.least_pixels / area) / self.cell) for side in size]
        return Grid(1, cells[1], cells[0])

    def text(self, size: Size) -> str:
        return f"<|vision_start|>{self.pad * self.grid(size).run}<|vision_end|>"

    def pixels(self, image: Image) -> NDArray[Any]:
        """Bytes, as [tiles, height, width, 3]."""
        _, rows, columns = self.grid(image.size)
        return np.array(image.open().resize((columns * self.cell, rows * self.cell), self.resample))[None]


@dataclass(frozen=True)
class Tiled:
    """SmolVLM's way: the image gets a `longest` side and is cut into square tiles, and a last tile shows all of it."""

    cell: int
    tile: int
    longest: int
    is_cut: bool
    resample: int
    pad = "<image>"

    @property
    def most_tokens(self) -> int:
        return self.grid((1, 1)).tokens

    def grid(self, size: Size) -> Grid:
        return Grid(math.prod(self._cuts(size)) + 1, self.tile // self.cell, self.tile // self.cell)

    def text(self, size: Size) -> str:
        (columns, rows), pads, edge = self._cuts(size), self.pad * self.grid(size).run, "<fake_token_around_image>"
        lines = ("".join(f"{edge}<row_{r + 1}_col_{c + 1}>{pads}" for c in range(columns)) for r in range(rows))
        return "".join(f"{line}\n" for line in lines) + "\n" * bool(rows) + f"{edge}<global-img>{pads}{edge}"

    def pixels(self, image: Image) -> NDArray[Any]:
        """Bytes, as [tiles, height, width, 3]."""
        (columns, rows), tile = self._cuts(image.size), self.tile
        whole = image.open().resize(self._scaled(image.size), self.resample)
        whole = whole.resize((columns * tile, rows * tile), self.resample) if rows else whole
        corners = [(column * tile, row * tile) for row in range(rows) for column in range(columns)]
        tiles = [whole.crop((left, top, left + tile, top + tile)) for left, top in corners]
        return np.stack([np.array(each) for each in (*tiles, whole.resize((tile, tile), self.resample))])

    def _scaled(self, size: Size) -> Size:
        shorter = _shorter_side(size, self.longest)
        return _oriented(size, self.longest, max(1, shorter + shorter % 2))

    def _cuts(self, size: Size) -> Size:
        """The columns and the rows of tiles, or zeros if it is shown only whole."""
        scaled = self._scaled(size)
        along = math.ceil(max(scaled) / self.tile)
        if along == 1 or not self.is_cut:
            return 0, 0
        return _oriented(scaled, along, max(1, math.ceil(_shorter_side(scaled, along * self.tile) / self.tile)))


Sizing = Whole | Tiled


def _shorter_side(size: Size, longer: int) -> int:
    """With the processor's own order of operations, which decides how it rounds."""
    ratio = size[0] / size[1]
    return int(longer / ratio if size[0] >= size[1] else longer * ratio)


def _oriented(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
