"""Readers of the file formats. Each streams records with the line on which they start."""

import csv
import functools
import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from miles.config.inputs import plain_name
from miles.data.records import (
    MAX_RECORD_BYTES,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LARGE,
    BadRecord,
    Fields,
    quoted,
)

# A record that cannot be read comes as a BadRecord, so that the reader can go on and find the others.
Records = Iterator[tuple[int, Any]]

_CHUNK = 2**20
_HEADER_WITHIN = 20
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open_text(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    # Bad bytes pass through as surrogates, to be refused with the line that they are on.
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _json_problem(error: Exception, text: str) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord(TOO_DEEP)
    if _UNDECODED.search(text):
        return BadRecord(NOT_UTF8)
    detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return BadRecord(f"not valid JSON ({detail}). Fix or remove the record.")


def read_jsonl(path: Path, fields: Fields) -> Records:
    decode = msgspec.json.Decoder().decode
    with _open_text(path) as file:
        if file.read(1) == "[":
            yield from read_json(path, fields)
            return
    with _open_text(path) as file:
        for number in itertools.count(1):
            line = file.readline(MAX_RECORD_BYTES + 1)
            if not line:
                return
            if len(line) > MAX_RECORD_BYTES:
                yield number, BadRecord(TOO_LARGE)
                return
            try:
                yield number, decode(line)
            except (ValueError, RecursionError):
                # The slower parser takes the NaN that Python writes. Joined files have byte-order marks inside.
                if line := line.lstrip("\ufeff").rstrip():
                    try:
                        yield number, json.loads(line)
                    except (ValueError, RecursionError) as error:
                        yield number, _json_problem(error, line)


def read_json(path: Path, fields: Fields) -> Records:
    """An array of records, or records one after another. Read in pieces, since a parsed file is many times its size."""
    decode = json.JSONDecoder().raw_decode
    with _open_text(path) as file:
        text, line, start = file.read(_CHUNK), 1, 0
        in_array = text.lstrip().startswith("[")
        end = text.index("[") + 1 if in_array else 0
        while True:
            end = _BETWEEN_RECORDS.match(text, end).end()  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, end), end
            if in_array and text.startswith("]", start):
                in_array, end = False, start + 1
                continue
            try:
                record, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                rest = text[start:]
                if len(rest) <= MAX_RECORD_BYTES and (more := file.read(max(_CHUNK, len(rest)))):
                    text, start, end = rest + more, 0, 0
                    continue
                if rest or in_array:
                    yield _unreadable(error, text, start, line)
                return
            yield line, record


def _unreadable(error: Exception, text: str, start: int, line: int) -> tuple[int, BadRecord]:
    if not isinstance(error, json.JSONDecodeError):
        return line, _json_problem(error, "")
    cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
    if cut_short and len(text) - start > MAX_RECORD_BYTES:
        return line, BadRecord(TOO_LARGE)
    return line + text.count("\n", start, error.pos), _json_problem(error, text[start : error.pos + 1])


def read_table(path: Path, fields: Fields) -> Records:
    """CSV or TSV. Every cell stays text, so that a label such as 007 or 1.50 is not changed."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    with _open_text(path) as file:
        lines = iter(functools.partial(file.readline, MAX_RECORD_BYTES + 1), "")
        head = list(itertools.islice(lines, _HEADER_WITHIN))
        if not any(line.strip() for line in head):
            return
        above, delimiter, header = _find_header(head, fields, "\t,;" if format_of(path) == ".tsv" else ",;\t|")
        if problem := _header_problem(header, fields, head[0] + head[above]):
            yield above + 1, problem
            return
        # Without `strict`, a stray quote would swallow the rows after it in silence.
        dialect: dict[str, Any] = {"strict": True, "skipinitialspace": f"{delimiter} " in head[above]}
        rows = csv.reader(itertools.chain(head[above + 1 :], lines), delimiter=delimiter, **dialect)
        line, full_width = above + 2, len(header) if all(header) else None
        try:
            for cells in rows:
                if len(cells) == full_width and cells[0].strip() and cells != header:
                    yield line, dict(zip(header, cells))  # noqa: B905
                elif any(map(str.strip, cells)) and cells != header:
                    yield line, _uneven_record(header, cells, delimiter)
                line = above + 2 + rows.line_num
        except csv.Error as error:
            advice = 'Put a cell that holds quotes in quotes, and write each of its own twice: "a ""b"" c".'
            yield line, BadRecord(TOO_LARGE if "limit" in str(error) else f"unbalanced quotes. {advice}")


def _find_header(head: list[str], fields: Fields, delimiters: str) -> tuple[int, str, list[str]]:
    """The first line and delimiter that show the most of the wanted columns, or failing that the most columns."""
    wanted = {plain_name(name) for name in [*fields.required, fields.label] if name}
    candidates = [
        (above, delimiter, [cell.strip() for cell in cells])
        for above, line in enumerate(head)
        for delimiter in delimiters
        for cells in csv.reader([line[:_CHUNK]], delimiter=delimiter, skipinitialspace=True)
    ]
    best = max(candidates, key=lambda found: len(wanted.intersection(map(plain_name, found[2]))))
    if wanted.intersection(map(plain_name, best[2])):
        return best
    return next((found for found in candidates if sum(map(bool, found[2])) > 1), best)


def _header_problem(header: list[str], fields: Fields, text: str) -> BadRecord | None:
    if _UNDECODED.search(text):
        return BadRecord(NOT_UTF8)
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        return BadRecord(f"the header repeats a name ({quoted(names)}). Give each column its own.")
    try:
        fields.spellings(tuple(names))
    except BadRecord as problem:
        return problem
    return None


def _uneven_record(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRecord:
    if len(cells) != len(header):
        if any(map(str.strip, cells[len(header) :])):
            return BadRecord(
                f"{len(cells)} cells under a header of {len(header)}. Put quotes around cells that hold {delimiter!r}."
            )
        # Some programs leave off empty cells at the end, but a lone cell is more likely a note than a prompt.
        if len(cells) == 1 and any(header[1:]):
            return BadRecord(f"1 cell under a header of {len(header)}. Complete the row, or remove it.")
        cells += [""] * (len(header) - len(cells))
    record = dict(zip(header, cells, strict=False))
    record.pop("", None)
    return record


def read_parquet(path: Path, fields: Fields) -> Records:
    import pyarrow.parquet

    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=_CHUNK, pre_buffer=False)
        yield from read_arrow(file.iter_batches(batch_size=1024, use_threads=False))


def read_arrow(batches: Iterator[Any]) -> Records:
    number = 0
    for batch in batches:
        names = batch.schema.names
        for values in zip(*map(_column_values, batch.columns), strict=True):
            number += 1
            yield number, dict(zip(names, values))  # noqa: B905


def _column_values(column: Any) -> list[Any]:
    # Both the option and the clean-up are slow, so they are used only where they matter.
    if "map<" in str(column.type):
        return _without_nulls(column.to_pylist(maps_as_pydicts="lossy"))
    return _without_nulls(column.to_pylist()) if _holds_nulls(column) else column.to_pylist()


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


READERS: dict[str, Callable[[Path, Fields], Records]] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
}
