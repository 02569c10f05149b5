"""The images of a set of prompts. Each is kept once: in its own file, or else on a temporary disk."""

import weakref
from pathlib import Path
from typing import NamedTuple

from miles.data.store import Store
from miles.image import MARK, MAX_BYTES, BadImage, Image
from miles.models.vision.places import expanded
from miles.models.vision.sizing import Size
from miles.models.vision.tower import Tower

# At start-up, images are decoded until they come to this. Later ones are decoded when they are first drawn.
_DECODED_BYTES = 256 << 20
NO_PICTURES = "Correct it, or set data.image_key=null if the field holds no pictures."
_ENDINGS = {"png": b"IEND", "jpeg": b"\xff\xd9"}


class _Kept(NamedTuple):
    """Where an image is: its file, or its row in the store."""

    size: Size
    place: Path | int


class ImageStore:
    """Images by their marks. Without a `tower` it stays empty."""

    def __init__(self, tower: Tower | None = None) -> None:
        self.tower = tower
        self._kept: dict[str, _Kept] = {}
        self._undecoded: set[str] = set()
        self._in_use: weakref.WeakValueDictionary[str, Image] = weakref.WeakValueDictionary()
        self._files: dict[Path, str] = {}
        self._store: Store | None = None
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._kept)

    def add_file(self, path: Path) -> str:
        if path not in self._files:
            self._files[path] = self.add(_read(path), path)
        return self._files[path]

    def add(self, image: Image, path: Path | None = None) -> str:
        """Returns its mark. Raises BadImage."""
        assert self.tower
        if image.mark not in self._kept:
            self.tower.sizing.grid(image.size)
            self._bytes += len(image.data)
            if self._bytes > _DECODED_BYTES and image.data[-64:].count(_ENDINGS.get(image.format, b"")):
                self._undecoded.add(image.mark)
            else:
                image.checked()
            if self._store is None:
                self._store = Store()
            self._kept[image.mark] = _Kept(image.size, path or self._store.append(image.data))
        return image.mark

    def load(self, text: str) -> list[Image]:
        """Those that the text has marks of. Raises BadImage for one that has changed, or is found damaged only now."""
        return [self._load(mark) for mark in MARK.findall(text) if mark in self._kept]

    def expanded(self, text: str) -> str:
        if not (self._kept and self.tower):
            return text
        return expanded(self.tower, text, lambda mark: self._kept[mark].size if mark in self._kept else None)

    def token_counts(self) -> list[int]:
        return [self.tower.sizing.grid(each.size).tokens for each in self._kept.values()] if self.tower else []

    def _load(self, mark: str) -> Image:
        if not (image := self._in_use.get(mark)):
            place = self._kept[mark].place
            assert self._store is not None
            image = _read(place) if isinstance(place, Path) else Image(self._store[place])
            if image.mark != mark:
                raise BadImage(f"{place} has changed since the run read it. Restore it.")
            self._in_use[mark] = image.checked() if mark in self._undecoded else image
            self._undecoded.discard(mark)
        return image


def _read(path: Path) -> Image:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise BadImage(f"is not a file: there is none at {path}. {NO_PICTURES}")
        with path.open("rb") as file:
            return Image(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise BadImage(f"cannot be read ({error.strerror}). Check the path.") from None
