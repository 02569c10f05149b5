"""Reads Parquet and Arrow data as plain values."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from miles.data.files import CHUNK, Records, open_bytes
from miles.data.problems import BadRecord
from miles.data.records import Fields

_Convert = Callable[[Any], Any]


def read_parquet(path: Path, fields: Fields) -> Records:
    import pyarrow.parquet

    with open_bytes(path) as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK, pre_buffer=False)
        yield from read_batches(file.iter_batches(batch_size=1024, use_threads=False), fields)


def read_arrow(path: Path, fields: Fields) -> Records:
    """The stream that `datasets` saves to disk."""
    import pyarrow.ipc

    with open_bytes(path) as stream:
        yield from read_batches(pyarrow.ipc.open_stream(stream), fields)


def read_batches(batches: Iterator[Any], fields: Fields) -> Records:
    number = 0
    for batch in batches:
        names = batch.schema.names
        try:
            read = fields.layout(tuple(names)).columns(names)
        except BadRecord:  # Each record will say so.
            read = set()
        columns = [_column_values(column, name in read) for name, column in zip(names, batch.columns, strict=True)]
        for values in zip(*columns, strict=True):
            number += 1
            yield number, dict(zip(names, values))  # noqa: B905


def _column_values(column: Any, is_read: bool) -> list[Any]:
    # The option and the clean-ups are slow, so they are used only where they matter.
    if "map<" in str(column.type):
        values = _without_nulls(column.to_pylist(maps_as_pydicts="lossy"))
    else:
        values = _without_nulls(column.to_pylist()) if _holds_nulls(column) else column.to_pylist()
    convert = _converter(column.type) if is_read else None
    return [value if value is None else convert(value) for value in values] if convert else values


def _converter(kind: Any) -> _Convert | None:
    """Gives values of an Arrow type as their writer meant them: bytes as text, and a float32's 0.1 as 0.1."""
    from pyarrow import types

    if types.is_float32(kind) or types.is_float16(kind):
        narrow = np.float32 if types.is_float32(kind) else np.float16
        return lambda value: value if value % 1 == 0 else float(str(narrow(value)))
    if "binary" in str(kind) and not kind.num_fields:
        return lambda value: value.decode(errors="surrogateescape")  # Bad bytes are refused with their record.
    if types.is_struct(kind):
        inner = {field.name: convert for field in kind if (convert := _converter(field.type))}
        return (lambda value: value | {k: inner[k](value[k]) for k in inner if k in value}) if inner else None
    if types.is_map(kind):
        entry = _converter(kind.item_type)
        return (lambda value: {key: entry(each) for key, each in value.items()}) if entry else None
    item = _converter(kind.value_type) if hasattr(kind, "value_type") else None
    if types.is_dictionary(kind):
        return item
    return item and (lambda value: [each if each is None else item(each) for each in value])


def _holds_nulls(array: Any) -> bool:
    if not array.type.num_fields:
        return False
    inner = array.flatten()  # An array of a list's items, or a list of a struct's fields.
    return any(child.null_count or _holds_nulls(child) for child in (inner if type(inner) is list else [inner]))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls, which a chat template would print."""
    if type(value) is dict:
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if type(value) is list else value
