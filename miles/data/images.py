"""Finds a record's images, wherever data sets have them, and leaves a mark for each in the prompt's text."""

import functools
import logging
import os
import re
import urllib.parse
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

from miles.config.inputs import DataConfig
from miles.data.image_parts import PLACEHOLDER, has_placeholder
from miles.data.image_store import NO_PICTURES, ImageStore
from miles.data.literals import decoded
from miles.data.messages import IMAGE_PART, as_messages, is_blank
from miles.data.problems import BadRecord
from miles.image import CANNOT_SEE, MAX_BYTES, BadImage, Image, from_base64
from miles.sample import Messages

log = logging.getLogger(__name__)

TAG = "<image>"  # As verl's and LLaVA's files have it.
_PLACES = re.compile(f"{PLACEHOLDER}|{IMAGE_PART}")
_BASE64 = re.compile(r"data:|iVBORw0KGg|/9j/[\w+/]{64}|R0lGOD[dl]h|UklGR[\w+/]{16}", re.IGNORECASE)
_SOURCE_KEYS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")
_FETCH_S = 60


class ImageReader:
    """Puts one entry's images in a store. `folder` is that of the file that is being read."""

    def __init__(self, config: DataConfig, store: ImageStore) -> None:
        self._config, self._store = config, store
        self._warn, self._fetched = functools.cache(log.warning), dict[str, str]()
        self.folder = Path()

    @property
    def can_see(self) -> bool:
        return self._store.tower is not None

    def marked(self, prompt: str | Messages, field: Any) -> str | Messages:
        """`field` is the value of the record's field for images. They fill the places that name no image, in order."""
        messages, free = as_messages(prompt), _listed(field)
        if not self.can_see:
            self._refuse(messages, free)
            return prompt
        places = _PLACES if self._config.image_key else re.compile(IMAGE_PART)
        if not (free or any("images" in each or places.search(each["content"]) for each in messages)):
            return prompt
        messages = [_with_places(message) for message in messages]
        empty = sum(len(places.findall(x["content"])) - sum(map(bool, x.get("images", ()))) for x in messages)
        if free and not empty:  # They go before the user's first words.
            first = next((each for each in messages if each["role"] == "user"), messages[0])
            first |= {"content": IMAGE_PART * len(free) + first["content"], "images": free + first.get("images", [])}
            free = []
        elif len(free) != empty:
            raise BadRecord(
                f'the prompt has places for {empty} images, and "{self._config.image_key}" has {len(free)}. '
                f"Give one for each, or set data.image_key: to their field, or to null if {TAG} is only text."
            )
        messages = [self._filled(message, places, free) for message in messages]
        return str(messages[0]["content"]) if isinstance(prompt, str) else messages

    def _refuse(self, messages: Messages, free: list[Any]) -> None:
        """Unless the field may be a text model's own business."""
        is_named = self._config.image_key != DataConfig().image_key
        is_shown = free and (is_named or any(has_placeholder(message["content"]) for message in messages))
        if is_shown or any(message.get("images") for message in messages):
            raise BadRecord(f"the prompt has an image. {CANNOT_SEE}")
        if free:
            self._warn("The records have a field of images, which the model is not shown. %s", CANNOT_SEE)

    def _filled(self, message: dict[str, Any], places: re.Pattern[str], free: list[Any]) -> dict[str, Any]:
        own = iter(message.pop("images", ()))

        def mark(place: re.Match[str]) -> str:
            if message["role"] == "assistant":
                raise BadRecord("an assistant's turn has an image, which no model here can write. Move it.")
            return self._add((next(own, None) if place[0] == IMAGE_PART else None) or free.pop(0))

        return message | {"content": places.sub(mark, message["content"])}

    def _add(self, source: Any) -> str:
        try:
            if isinstance(source, bytes):
                return self._store.add(Image(source))
            if not isinstance(source, str):
                raise BadImage(f"must be a path, bytes or a data URL. {NO_PICTURES}")
            if _BASE64.match(source := source.strip()):
                return self._store.add(from_base64(source))
            if source.lower().startswith(("http://", "https://")):
                return self._fetch(source)
            return self._store.add_file(self._path(source))
        except BadImage as error:
            shown = f"of {len(source):,} bytes" if isinstance(source, bytes) else f"{source!r:.60}"
            raise BadRecord(f"the image {shown} {error}") from None

    def _path(self, source: str) -> Path:
        """Beside the file, or else from the working folder. A table from Windows has backslashes."""
        name = urllib.parse.unquote(source[7:]) if source.lower().startswith("file://") else source
        names = [Path(os.path.expanduser(each)) for each in (name, name.replace("\\", "/"))]
        paths = [(folder / each).absolute() for folder in (self.folder, Path()) for each in names]
        try:
            return next((path for path in paths if path.is_file()), paths[0])
        except OSError as error:
            raise BadImage(f"cannot be read ({error.strerror}). Check the path.") from None

    def _fetch(self, url: str) -> str:
        if not self._config.fetch_images:
            raise BadImage("is an address. Download it, or set data.fetch_images=true.")
        if url not in self._fetched:
            try:
                with urllib.request.urlopen(url, timeout=_FETCH_S) as reply:
                    data = reply.read(MAX_BYTES + 1)
            except (OSError, ValueError, HTTPException) as error:
                raise BadImage(f"cannot be fetched ({error}). Check the address.") from None
            self._fetched[url] = self._store.add(Image(data))
        return self._fetched[url]


def _with_places(message: dict[str, Any]) -> dict[str, Any]:
    """A copy, with a source or None for each image part. Ollama's form lists a message's images beside its text."""
    if "images" not in message:
        return dict(message)
    content = message["content"]
    if IMAGE_PART in content:
        return message | {"images": list(map(_source, message["images"]))}
    sources = _listed(message["images"])
    tagged, count = _PLACES.subn(IMAGE_PART, content)
    content = tagged if count == len(sources) else IMAGE_PART * len(sources) + content
    return message | {"content": content, "images": sources}


def _listed(field: Any) -> list[Any]:
    """A table's cell has a list as text."""
    if type(field) is str and field.lstrip().startswith(("[", "{")):
        field = decoded(field)
    return [source for each in (field if type(field) is list else [field]) if (source := _source(each)) is not None]


def _source(value: Any) -> Any:
    """The path, address or bytes in a part of a message, or in a cell of `datasets`. None if it has none."""
    if type(value) is not dict:
        return None if is_blank(value) else value
    for key in _SOURCE_KEYS:
        if (source := _source(value.get(key))) is not None:
            is_binary = key == "bytes" and type(source) is str and not _BASE64.match(source)
            return source.encode(errors="surrogateescape") if is_binary else source  # As Arrow's prompts are read.
    return None
