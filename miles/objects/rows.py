"""Writes rows in memory to a file of prompts, which is then read and checked like any other."""

import datetime
import functools
import json
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, BinaryIO
from uuid import UUID

from miles.errors import ConfigError
from miles.image import as_image, is_image
from miles.objects.store import keep

_ROW_FIELDS = {"prompt", "messages"}


def is_rows(value: Any) -> bool:
    """A list of maps that each have a `path` and no prompt names sources, as it does in a recipe."""
    if isinstance(value, list | tuple):
        are_maps = all(isinstance(each, Mapping) for each in value)
        return are_maps and any("path" not in each or not _ROW_FIELDS.isdisjoint(each) for each in value)
    return is_a(value, "datasets", "Dataset") or is_a(value, "pandas", "DataFrame")


def is_a(value: Any, library: str, kind: str) -> bool:
    """Without importing a library that the user has not."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def named_rows(key: str, rows: Any) -> str:
    if is_a(rows, "pandas", "DataFrame"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    # What a transform gives is in no table.
    if is_a(rows, "datasets", "Dataset") and rows.format["type"] != "custom":
        return str(keep("rows-{}.arrow", functools.partial(_write_arrow, rows)))
    return str(keep("rows-{}.jsonl", functools.partial(_write_json, key, rows)))


def _write_arrow(data_set: Any, file: BinaryIO) -> None:
    import pyarrow.ipc

    tables = data_set.with_format("arrow")
    with pyarrow.ipc.new_stream(file, tables[:0].schema) as writer:
        for table in tables.iter(batch_size=1024):
            writer.write_table(table)


def _write_json(key: str, rows: Iterable[Any], file: BinaryIO) -> None:
    for number, row in enumerate(rows):
        try:
            line = json.dumps(row, ensure_ascii=False, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(
                f"{key}: the row at index {number} cannot be saved: {error}. Use text, numbers, lists and dicts."
            ) from None
        file.write(line.encode(errors="backslashreplace") + b"\n")  # The reader names a surrogate's line.


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | Decimal | PurePath | UUID):
        return str(value)
    if is_image(value):
        return as_image(value).url
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
