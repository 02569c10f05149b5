"""The reader of each file format, and those of JSON. Each streams records with the line on which they start."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from miles.data.arrow import read_arrow, read_parquet
from miles.data.files import CHUNK, UNDECODED, Records, open_text
from miles.data.problems import MAX_RECORD_BYTES, NOT_UTF8, TOO_DEEP, TOO_LARGE, BadRecord
from miles.data.records import Fields
from miles.data.tables import read_table

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def _json_problem(error: Exception, text: str) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord(TOO_DEEP)
    if UNDECODED.search(text):
        return BadRecord(NOT_UTF8)
    detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return BadRecord(f"not valid JSON ({detail}). Fix or remove the record.")


def read_jsonl(path: Path, fields: Fields) -> Records:
    decode = msgspec.json.Decoder().decode
    with open_text(path) as file:
        if file.read(1) == "[":
            yield from read_json(path, fields)
            return
    with open_text(path) as file:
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
    with open_text(path) as file:
        text, line, start = file.read(CHUNK), 1, 0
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
                if len(rest) <= MAX_RECORD_BYTES and (more := file.read(max(CHUNK, len(rest)))):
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


READERS: dict[str, Callable[[Path, Fields], Records]] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
}
