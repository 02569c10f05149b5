"""The images that one attempt sends. They come as bytes: no text of an agent is ever opened or fetched."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from miles.chat.codec import Refusal
from miles.image import BadImage, Image, from_base64
from miles.models.vision.tower import Tower

MAX_BYTES = 256 << 20
_receiving: ContextVar[tuple[Tower | None, dict[str, Image]]] = ContextVar("images")


@contextmanager
def receiving(tower: Tower | None, known: dict[str, Image]) -> Iterator[None]:
    """The images of a request that is read inside go into `known`, by their marks."""
    before = _receiving.set((tower, known))
    try:
        yield
    finally:
        _receiving.reset(before)


def can_see() -> bool:
    return _receiving.get((None, {}))[0] is not None


def mark_of(encoded: str, where: str) -> str:
    """`encoded` is base64, or a data URL."""
    tower, known = _receiving.get()
    assert tower
    try:
        image = from_base64(encoded)
        if image.mark not in known:
            tower.sizing.grid(image.size)
            if sum(len(each.data) for each in [image, *known.values()]) > MAX_BYTES:
                raise BadImage(f"would take this attempt's images over {MAX_BYTES >> 20} MiB.")
            known[image.mark] = image.checked()
    except BadImage as error:
        raise Refusal(f"The image at {where} {error}", code="invalid_image", param=where) from None
    return image.mark
