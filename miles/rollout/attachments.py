"""What an episode adds to a sample's messages: text, in which each image has become its mark."""

from collections.abc import Callable
from typing import Any

from miles.image import as_image, is_image
from miles.sample import Sample


def has_image(content: Any) -> bool:
    return any(map(is_image, content if isinstance(content, list | tuple) else [content]))


def attached(sample: Sample, content: Any, as_text: Callable[[Any], str] = str) -> str:
    """`content` is an image, or a list of images and texts. Raises BadImage."""
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if is_image(part):
            image = as_image(part).checked()
            sample.attached = sample.attached | {image.mark: image}  # Copies of a sample may share the map.
            part = image.mark
        texts.append(as_text(part))
    return "".join(texts)
