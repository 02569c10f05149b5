"""Reads CSV and TSV, as people and programs save them."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from miles.data.cells import NO_VALUE, LabelCells
from miles.data.files import CHUNK, UNDECODED, Records, format_of, open_text
from miles.data.keys import find_column
from miles.data.problems import MAX_RECORD_BYTES, NOT_UTF8, TOO_LARGE, BadRecord, quoted
from miles.data.records import Fields
from miles.data.stray_rows import Rows, StrayRows

_HEADER_WITHIN = 20
_QUOTE_ADVICE = 'Put a cell that holds quotes in quotes, and write each of its own twice: "a ""b"" c".'
_UNBALANCED = f"unbalanced quotes. {_QUOTE_ADVICE}"
_ESCAPED_QUOTE = re.compile(r'(?:^|\t)"[^\t"]*+""[^\t]*"(?:\t|$)')


@dataclass(frozen=True)
class _Table:
    """A file, where its header is, and how its cells are split."""

    path: Path
    header: list[str]
    header_line: int
    delimiter: str
    is_padded: bool
    has_quoting: bool = True

    def lines(self) -> Iterator[str]:
        return itertools.islice(_lines(self.path), self.header_line, None)

    def rows(self) -> Rows:
        """The cells below the header, and the line on which each row starts."""
        reader = csv.reader(
            self.lines(),
            delimiter=self.delimiter,
            skipinitialspace=self.is_padded,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            strict=True,  # Or a stray quote would swallow the rows after it in silence.
        )
        line = first = self.header_line + 1
        try:
            for cells in reader:
                following = first + reader.line_num
                if following > line + 1 and any("\t" in cell for cell in cells) and self.may_lack_quoting:
                    doubt = f"a quote opens here and closes on line {following - 1}, but each line looks like a row."
                    yield line, BadRecord(f"{doubt} {_QUOTE_ADVICE} If they are one row, save the data as CSV.")
                else:
                    yield line, cells
                line = following
        except csv.Error as error:
            yield line, BadRecord(TOO_LARGE if "limit" in str(error) else _UNBALANCED)

    @functools.cached_property
    def may_lack_quoting(self) -> bool:
        """Whether this is TSV in which each line would pass for a row, and no quote is escaped."""
        return self.delimiter == "\t" and all(
            "\t" in line and line.rstrip().count("\t") < len(self.header) and not _ESCAPED_QUOTE.search(line)
            for line in self.lines()
            if line.strip()
        )

    def column(self, index: int) -> Iterator[str]:
        return (cells[index] for _, cells in self.rows() if isinstance(cells, list) and index < len(cells))


def read_table(path: Path, fields: Fields) -> Records:
    """Every cell stays text, so that a label such as 007 or 1.50 is not changed."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    head = list(itertools.islice(_lines(path), _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    above, delimiter, header = _find_header(head, fields, "\t,;" if format_of(path) == ".tsv" else ",;\t|")
    if problem := _header_problem(header, fields, head[0] + head[above]):
        yield above + 1, problem
        return
    table = _Table(path, header, above + 1, delimiter, is_padded=f"{delimiter} " in head[above])
    if delimiter == "\t" and _has_plain_quotes(table):
        table = replace(table, has_quoting=False)
    yield from _records(table, fields)


def _records(table: _Table, fields: Fields) -> Records:
    header, width, has_unnamed = table.header, len(table.header), not all(table.header)
    names = tuple(filter(None, header))
    layout = fields.layout(names)
    label = key if (key := layout.label or layout.reference) in names else None
    label_at = header.index(label) if label else None
    inputs = [name for name in (*layout.prompt, layout.input, layout.system, layout.tools) if name in names]
    has_decimal_commas = label_at is not None and table.delimiter == ";"
    labels = LabelCells(functools.partial(table.column, label_at or 0) if has_decimal_commas else None)
    strays = StrayRows(
        str(table.path), header, header.index(find_column(layout.prompt[0], names) or names[0]), label_at
    )
    for line, cells in strays.filter(table.rows()):
        try:
            if isinstance(cells, BadRecord):
                raise cells
            record = dict(zip(header, cells if len(cells) == width else _fitted(cells, table)))  # noqa: B905
            if has_unnamed:  # Such as the index that pandas writes.
                del record[""]
            for name in inputs:
                if record[name] in NO_VALUE:
                    record[name] = ""
            if label and labels.may_differ(record[label]) and fields.is_compared(record):
                record[label] = labels.meaning(record[label])
            yield line, record
        except BadRecord as problem:
            yield line, problem


def _lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from iter(functools.partial(file.readline, MAX_RECORD_BYTES + 1), "")


def _has_plain_quotes(table: _Table) -> bool:
    """Many programs write TSV with no quoting. That shows if its quotes do not balance, while every line is a row."""
    with open_text(table.path) as file:
        if not any('"' in chunk for chunk in iter(functools.partial(file.read, CHUNK), "")):
            return False
    return table.may_lack_quoting and any(
        isinstance(row, BadRecord) and str(row) == _UNBALANCED for _, row in table.rows()
    )


def _find_header(head: list[str], fields: Fields, delimiters: str) -> tuple[int, str, list[str]]:
    """The first line and delimiter that show the most of the wanted columns, or failing that the most columns."""
    split = {
        (above, delimiter): [cell.strip() for cell in cells]
        for above, line in enumerate(head)
        for delimiter in delimiters
        for cells in csv.reader([line[:CHUNK].lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True)
    }
    known = {place: fields.count_known(cells) for place, cells in split.items()}
    best = max(split, key=known.__getitem__)
    if not known[best]:
        best = next((place for place, cells in split.items() if sum(map(bool, cells)) > 1), best)
    # A title has no rows of its own, so what has some is the header of the first of two joined files.
    above, delimiter = best
    for earlier in range(above - 1):
        cells, below = split[earlier, delimiter], split[earlier + 1, delimiter]
        if known[earlier, delimiter] and all(cells[1:]) and len(below) == len(cells) > 1 and any(below):
            return earlier, delimiter, cells
    return above, delimiter, split[best]


def _header_problem(header: list[str], fields: Fields, text: str) -> BadRecord | None:
    if UNDECODED.search(text):
        return BadRecord(NOT_UTF8)
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        return BadRecord(f"the header repeats a name ({quoted(names)}). Give each column its own.")
    try:
        fields.layout(tuple(names))
    except BadRecord as problem:
        return problem
    return None


def _fitted(cells: list[str], table: _Table) -> list[str]:
    header, delimiter = table.header, table.delimiter
    if any(map(str.strip, cells[len(header) :])):
        raise BadRecord(
            f"{len(cells)} cells under a header of {len(header)}. Put quotes around cells that hold {delimiter!r}."
        )
    # Some programs leave off empty cells at the end, but a lone cell is more likely a note than a prompt.
    if len(cells) == 1 and any(header[1:]):
        raise BadRecord(f"1 cell under a header of {len(header)}. Complete the row, or remove it.")
    return cells + [""] * (len(header) - len(cells))
