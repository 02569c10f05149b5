"""What a label means when a spreadsheet or pandas has written it into a table's cell."""

import functools
import json
import re
from collections.abc import Callable, Iterable

from miles.data.literals import decoded
from miles.data.problems import BadRecord

# What programs write in place of a value. Not "None", "NULL" or "NA", which are answers too.
NO_VALUE = frozenset(
    ["nan", "NaN", "<NA>", "NaT", "\\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#ERROR!"]
)

_NUMBER = re.compile(
    r"(\s*+[-+\u2212]?[$€£]?\s?)(\d(?:[\d.,]|[ \xa0\u202f](?=\d{3}))*+)((?:[eE][-+]?\d+)?\s?[%$€£]?\s*)"
)
_WITH_COMMA = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+)(?:,\d+)?")
_WITH_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[, \xa0\u202f]\d{3})+)(?:\.\d+)?")
_QUOTED_LIST = re.compile(r"""\s*+\[\s*+['"]""")
_PRINTED_LIST = re.compile(r"""\s*+(?:array\()?\[""")


class LabelCells:
    """Rewrites the cells of a label column as the text that a comparison reads.

    Spreadsheets save with semicolons where the decimal mark is a comma. For such a table, `column` reads all the
    labels again: whether 1,234 is above a thousand shows only in the others.
    """

    def __init__(self, column: Callable[[], Iterable[str]] | None) -> None:
        self._column = column

    def may_differ(self, cell: str) -> bool:
        return cell in NO_VALUE or "[" in cell or (self._column is not None and ("," in cell or "." in cell))

    def meaning(self, cell: str) -> str:
        if cell in NO_VALUE:
            return ""
        if _PRINTED_LIST.match(cell):
            return _json_list(cell)
        number = _NUMBER.fullmatch(cell) if self._column else None
        if not number or not _WITH_COMMA.fullmatch(number[2]):
            return cell
        if self._marks == {","}:
            return number[1] + re.sub(r"[^\d,]", "", number[2]).replace(",", ".") + number[3]
        if "," not in cell or ("," not in self._marks and self._marks) or "list" in self._marks:
            return cell
        raise BadRecord(
            f"the comma in the label {cell!r:.40} may or may not be a decimal mark, as the cells are split by "
            'semicolons. Write numbers as 1234.5, and a list as "2, 5".'
        )

    @functools.cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the column's numbers prove, and "list" if it has the likes of 1,2,3."""
        assert self._column
        marks = set()
        for number in filter(None, map(_NUMBER.fullmatch, self._column())):
            comma, point = _WITH_COMMA.fullmatch(number[2]), _WITH_POINT.fullmatch(number[2])
            if bool(comma) != bool(point):
                marks.add("," if comma else ".")
            elif not comma and number[2].count(",") > 1:
                marks.add("list")
        return marks


def _json_list(cell: str) -> str:
    """A list of answers that Python or NumPy printed. One of numbers with commas is JSON, or an interval."""
    items = decoded(cell)
    if items is cell and re.search(r"""['"\d.]\s+\.\.\.\s+['"\d-]""", cell):
        raise BadRecord("the label is a list that NumPy has cut short with `...`. Save the data as JSONL or Parquet.")
    if type(items) is not list or not all(type(item) in (str, int, float) for item in items):
        return cell
    if _QUOTED_LIST.match(cell) and "\\" not in cell and all(type(item) is str for item in items):
        return cell  # The built-ins read this themselves, and a task may ask for the list as it is printed.
    try:
        json.loads(cell)
    except ValueError:
        if "," not in cell or "'" in cell or "(" in cell:
            return json.dumps(items, ensure_ascii=False)
    return cell
