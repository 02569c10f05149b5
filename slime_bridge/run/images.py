"""Between Pillow's images, which slime's plug-ins have, and those of miles. No string is ever opened or fetched."""

import base64
import functools
import hashlib
import io
import re
import weakref
from collections.abc import Sequence
from typing import Any

import miles

_QWEN_PAD, _TILED_PAD = "<|image_pad|>", "<image>"
_NOT_BYTES = "is not base64 or a data URL. Give the file's bytes: no path is opened, and no address fetched."

# By the digest of the file and by that of the pixels. A plug-in that encodes an image anew still gets the same object.
_known: weakref.WeakValueDictionary[str, miles.Image] = weakref.WeakValueDictionary()


class ImageTokens:
    """The tokens that the run's model has for images, as miles makes them."""

    def __init__(self, context: miles.RolloutContext) -> None:
        self._context = context
        self._by_size: dict[tuple[int, int], list[int]] = {}

    def encode(self, tokenizer: Any, text: str, images: Sequence[miles.Image]) -> list[int]:
        """With each image's tokens in the place that the chat template left for it."""
        tokens, mark = list(map(self._of, images)), placeholder(tokenizer)
        if len(texts := text.split(mark)) != len(images) + 1:
            raise ValueError(
                f"the text has {mark} {len(texts) - 1} times, for {len(images)} images. Give one for each."
            )
        ids = []
        for before, own in zip(texts, [*tokens, []], strict=True):
            ids += tokenizer.encode(before, add_special_tokens=False) + own
        return ids

    def spare_pads(self, ids: Sequence[int], images: Sequence[miles.Image]) -> int:
        """How many more of an image's tokens the ids have than these images fill."""
        pad = self._context.tokenizer.convert_tokens_to_ids(pad_token(self._context.tokenizer))
        return ids.count(pad) - sum(self._of(image).count(pad) for image in images)

    def _of(self, image: miles.Image) -> list[int]:
        if image.size not in self._by_size:
            try:
                self._context.append_image(blank := miles.Sample(""), image)
            except ValueError as error:
                raise ValueError(f"an image {error}") from None
            self._by_size[image.size] = blank.response_ids
        return self._by_size[image.size]


def pad_token(tokenizer: Any) -> str:
    is_qwen = any(token.content == _QWEN_PAD for token in tokenizer.added_tokens_decoder.values())
    return _QWEN_PAD if is_qwen else _TILED_PAD


def placeholder(tokenizer: Any) -> str:
    """What the model's chat template writes for an image."""
    return f"<|vision_start|>{_QWEN_PAD}<|vision_end|>" if pad_token(tokenizer) == _QWEN_PAD else _TILED_PAD


def with_placeholders(text: str, images: Sequence[miles.Image], tokenizer: Any) -> str:
    for image in images:
        text = text.replace(image.mark, placeholder(tokenizer))
    return text


def with_parts(message: dict[str, Any], images: Sequence[miles.Image]) -> dict[str, Any]:
    """In transformers' form, if its text has the mark of one of `images`."""
    by_mark = {image.mark: image for image in images}
    if len(texts := re.split(f"({'|'.join(by_mark)})", message["content"])) == 1:
        return message
    parts = [
        {"type": "image", "image": by_mark[text].url} if text in by_mark else {"type": "text", "text": text}
        for text in filter(None, texts)
    ]
    return message | {"content": parts}


def as_pillow(image: miles.Image) -> Any:
    """A copy, which a plug-in may draw on."""
    picture, key = _decoded(image)
    _known.setdefault(key, image)
    return picture.copy()


def read_images(values: Any) -> tuple[miles.Image, ...]:
    """One or a list of Pillow's images, or of files as bytes, base64 or data URLs. Raises ValueError."""
    images = []
    for number, value in enumerate([] if values is None else values if isinstance(values, list | tuple) else [values]):
        try:
            images.append(_read(value))
        except ValueError as error:
            raise ValueError(f"image {number + 1} {error}") from None
    return tuple(images)


def _read(value: Any) -> miles.Image:
    import PIL.Image

    if isinstance(value, PIL.Image.Image):
        picture = value if value.mode == "RGB" else value.convert("RGB")
        if not (image := _known.get(key := _pixels_key(picture))):
            picture.save(file := io.BytesIO(), "PNG")
            image = _known.setdefault(key, miles.Image(file.getvalue()))
        return image
    image = miles.Image(value if isinstance(value, bytes) else _from_base64(value))
    return _known.get(image.digest) or _known.setdefault(image.digest, _known.setdefault(_decoded(image)[1], image))


def _from_base64(text: Any) -> bytes:
    if not isinstance(text, str):
        raise ValueError(_NOT_BYTES)
    try:
        return base64.b64decode("".join(re.sub(r"\Adata:[^,]*,", "", text).split()), validate=True)
    except ValueError:
        raise ValueError(_NOT_BYTES) from None


@functools.lru_cache(maxsize=4)  # The samples of a group come one after another.
def _decoded(image: miles.Image) -> tuple[Any, str]:
    return (picture := image.open()), _pixels_key(picture)


def _pixels_key(picture: Any) -> str:
    return f"{picture.size}{hashlib.sha256(picture.tobytes()).hexdigest()}"
