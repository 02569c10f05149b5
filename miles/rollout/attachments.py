"""What an episode adds to a sample's messages: text, in which each image has become its mark."""

from collections.abc import Callable
from typing import Any

from miles.image import Image, as_image, is_image
from miles.sample import Sample


def has_image(content: Any) -> bool:
    if isinstance(content, dict | list | tuple):
        return any(map(has_image, content.values() if isinstance(content, dict) else content))
    return is_image(content)


def attached(sample: Sample, content: Any, as_text: Callable[[Any], str] = str) -> str:
    """`content` is an image, or lists and maps that hold some. Raises BadImage."""
    found: dict[str, Image] = {}

    def marked(value: Any) -> Any:
        if is_image(value):
            image = as_image(value).checked()
            found[image.mark] = image
            return image.mark
        if isinstance(value, dict):
            return {key: marked(each) for key, each in value.items()}
        return list(map(marked, value)) if isinstance(value, list | tuple) else value

    text = "".join(map(as_text, marked(content if isinstance(content, list | tuple) else [content])))
    sample.attached = sample.attached | found  # Copies of a sample may share the map.
    return text
