"""Where a sample's images lie among its ids, and the positions that this gives each token."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from miles.image import CANNOT_SEE, MARK, Image
from miles.models.vision.sizing import Grid, Size
from miles.models.vision.tower import Tower

Array = NDArray[Any]
_NO_ACCIDENT = 4  # Pads in a row.


class Placed(NamedTuple):
    """An image in a sequence. `starts` has the place of the first token of each of its tiles."""

    image: Image
    grid: Grid
    starts: tuple[int, ...]

    @property
    def places(self) -> Array:
        """Of its tokens, in the order of the tower's outputs."""
        return np.add.outer(self.starts, np.arange(self.grid.run)).ravel()

    @property
    def stop(self) -> int:
        return self.starts[-1] + self.grid.run


def expanded(tower: Tower, text: str, size_of: Callable[[str], Size | None]) -> str:
    """With its tokens in place of each mark that has a size."""
    return MARK.sub(lambda mark: tower.sizing.text(size) if (size := size_of(mark[0])) else mark[0], text)


def place(
    tower: Tower | None, ids: Sequence[int] | Array, images: Sequence[Image], prompt_ids: Sequence[int]
) -> list[Placed]:
    """Each image takes the next runs of pads that are exactly as long as its tiles. Raises ValueError without them.

    Any other pad, such as one that the model sampled, is a token like the rest. A run of them that is left
    over in `prompt_ids` was made for an image that is not there, and raises too.
    """
    if not tower:
        if images:
            raise ValueError(CANNOT_SEE)
        return []
    runs, placed = iter(_runs(ids, tower.pad_id) if images else ()), []
    for number, image in enumerate(images, 1):
        grid = tower.sizing.grid(image.size)
        starts = [next((start for start, count in runs if count == grid.run), -1) for _ in range(grid.tiles)]
        if starts[-1] < 0:
            raise ValueError(
                f"Its ids have no place for the {grid.tokens} tokens of image {number} of sample.images. "
                "Keep the prompt's ids, and add an image with context.append_image."
            )
        placed.append(Placed(image, grid, tuple(starts)))
    taken = {start for each in placed for start in each.starts}
    if any(count >= _NO_ACCIDENT and start not in taken for start, count in _runs(prompt_ids, tower.pad_id)):
        raise ValueError("It has an image's tokens in its prompt, but not the image. Set its images.")
    return placed


def positions(length: int, placed: Sequence[Placed]) -> Array:
    """[tokens, 3], for a RoPE with sections. Text has three equal ones, and an image takes up only its longer side."""
    found = np.arange(length)[:, None].repeat(3, 1)
    for _, (_, rows, columns), [start] in placed:
        stop = start + rows * columns
        found[start:stop] = found[start] + np.indices((1, rows, columns)).reshape(3, -1).T
        found[stop:] -= rows * columns - max(rows, columns)
    return found


def _runs(ids: Sequence[int] | Array, pad_id: int) -> list[tuple[int, int]]:
    """The start and the length of each."""
    edges = np.flatnonzero(np.diff(np.asarray(ids) == pad_id, prepend=False, append=False))
    return list(zip(edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist(), strict=True))
