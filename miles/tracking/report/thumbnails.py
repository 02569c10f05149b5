"""Small copies of a run's images, for its page."""

import contextlib
import io
from collections.abc import Iterable
from pathlib import Path

from miles.image import IMAGES, BadImage, Image

_SIDE, _QUALITY, _MOST_AT_ONCE = 192, 70, 8


class Thumbnails:
    """Data URLs by the images' file names. `spent` counts their bytes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / IMAGES
        self.urls: dict[str, str] = {}
        self.spent = 0

    def add(self, names: Iterable[str], room: int) -> None:
        """Those that fit in `room` more bytes. One that is gone or damaged is left out."""
        for name in [name for name in dict.fromkeys(names) if name not in self.urls][:_MOST_AT_ONCE]:
            with contextlib.suppress(OSError, BadImage):
                picture = Image((self._folder / Path(name).name).read_bytes()).open()
                picture.thumbnail((_SIDE, _SIDE))
                picture.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
                if len(url := Image(file.getvalue()).url) > room:
                    return
                self.urls[name], self.spent, room = url, self.spent + len(url), room - len(url)
