"""An image as its file's bytes, and the mark that stands for it in a message's text."""

import base64
import binascii
import hashlib
import io
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES, MAX_PIXELS = 32 << 20, 64_000_000
IMAGES = "images"  # The folder beside saved samples that has each of their images once.
CANNOT_SEE = (
    "Images need a model that miles can show them to (see docs/images.md), "
    "with its preprocessor_config.json and without model.vision=none."
)
MARK = re.compile(r"<image:[0-9a-f]{32}>")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Some of Pillow's others run a program.
_SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)


class BadImage(ValueError):
    """Bytes that a model cannot be shown. The text goes on from "the image"."""


class Image:
    """The bytes of an image file. It never changes, so all copies of a sample share it.

    `size` is its width and height once it is upright.
    """

    def __init__(self, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise BadImage(f"is over {MAX_BYTES >> 20} MiB. Save it smaller.")
        self.data, self.digest = bytes(data), hashlib.sha256(data).hexdigest()[:32]
        with self._opened() as file:
            width, height = file.size
            if width * height > MAX_PIXELS:
                raise BadImage(f"has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}. Scale it down.")
            self.format = str(file.format).lower().replace("mpo", "jpeg")
            # Pillow decodes a whole PNG to look for this. A TIFF has its upright size already.
            may_turn = self.format != "tiff" and (self.format != "png" or re.search(b"(?i)exif|xmp", self.data))
            is_turned = may_turn and file.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
        self.size = (height, width) if is_turned else (width, height)

    def __repr__(self) -> str:
        return self.mark

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, _: Any) -> "Image":
        return self

    @property
    def mark(self) -> str:
        return f"<image:{self.digest}>"

    @property
    def file_name(self) -> str:
        return f"{self.digest}.{self.format}"

    @property
    def url(self) -> str:
        """A data URL."""
        return f"data:image/{self.format};base64,{base64.b64encode(self.data).decode()}"

    def open(self) -> "PIL.Image.Image":
        """Upright and in RGB, as transformers loads it."""
        import PIL.ImageOps

        with self._opened() as file:
            return PIL.ImageOps.exif_transpose(file).convert("RGB")

    def checked(self) -> "Image":
        """Raises unless all of it can be decoded. A JPEG is decoded at an eighth of its size."""
        with self._opened() as file:
            file.draft(None, (1, 1))
            file.load()
        return self

    @contextmanager
    def _opened(self) -> Iterator["PIL.Image.Image"]:
        import PIL.Image

        try:
            with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
                file = PIL.Image.open(io.BytesIO(self.data), formats=_FORMATS)
            with file:
                yield file
        except BadImage:
            raise
        except PIL.UnidentifiedImageError:
            raise BadImage(f"is not one of {', '.join(_FORMATS)}. Convert it.") from None
        except PIL.Image.DecompressionBombError:
            raise BadImage(f"has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except Exception as error:  # Pillow's decoders have no common error.
            raise BadImage(f"is damaged or cut short ({error}). Replace it.") from None


def from_base64(text: str) -> Image:
    """Of a data URL, or of base64 alone."""
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    try:
        return Image(base64.b64decode(text + "=="))
    except (binascii.Error, ValueError) as error:
        raise error if isinstance(error, BadImage) else BadImage("is not valid base64. Encode it again.") from None


def is_image(value: Any) -> bool:
    """Ours, Pillow's, or the bytes of a file that plainly is one. Text never is."""
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES) or value[:4] + value[8:12] == b"RIFFWEBP"
    return isinstance(value, (Image, getattr(sys.modules.get("PIL.Image"), "Image", Image)))


def as_image(value: Any) -> Image:
    """Of what `is_image`."""
    if isinstance(value, Image | bytes):
        return value if isinstance(value, Image) else Image(value)
    import PIL.ImageOps

    upright = PIL.ImageOps.exif_transpose(value)
    (upright if upright.mode in _MODES_OF_PNG else upright.convert("RGB")).save(file := io.BytesIO(), "PNG")
    return Image(file.getvalue())


def marked_in(text: str, known: Mapping[str, Image]) -> list[Image]:
    """In the text's order. `known` are by their marks, and any other mark is only text."""
    return [known[mark] for mark in MARK.findall(text) if mark in known] if known else []
