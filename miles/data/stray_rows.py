"""Tells a table's records from its blank rows, its totals and the headers of files that were joined to it."""

import itertools
import logging
import re
from collections.abc import Iterator

from miles.config.inputs import plain_name
from miles.data.problems import BadRecord, quoted

log = logging.getLogger(__name__)

# A row's cells, or why they cannot be read, with the line on which it starts.
Rows = Iterator[tuple[int, list[str] | BadRecord]]

_MOST_TOTALS = 20
_USUAL_PROMPTS = ("question", "problem", "instruction", "input", "query")
_USUAL_NAMES = {*_USUAL_PROMPTS, "prompt", "label", "answer", "solution", "output", "response", "target", "id", ""}
_TOTAL_WORDS = "total|totaal|sum|average|count|gesamt|ergebnis|итого|合计|总计|合計|総計|합계"
_FIGURE = r"[-+$€£(]*+\d[\d\s.,]*+[%$€£)]*+"
_TOTAL = re.compile(
    rf"(?:(?:grand|sub|overall)[ -]?)?total[es]?(?: \w+)?\s*+(?:[:=(]\s*+(?:{_FIGURE}\w*+\)?)?)?"
    rf"|(?:{_TOTAL_WORDS}|summe|gesamtsumme|gesamtergebnis)\s*+:?",
    re.IGNORECASE,
)
_SUMMARY_CELL = re.compile(rf"{_FIGURE}(?:rows|items|questions)?|=\w+\(.*\)|-*")


class StrayRows:
    """Filters the rows below `header`, whose prompt and label are in the columns with these indexes."""

    def __init__(self, name: str, header: list[str], prompt_at: int, label_at: int | None) -> None:
        self._name = name
        self._header = header
        self._headings = list(map(_heading, header))
        self._prompt_at = prompt_at
        self._label_at = label_at
        self._totals: list[tuple[int, list[str]]] = []  # Held back until it is known whether they close their file.
        self._words_kept: set[str] = set()

    def filter(self, rows: Rows) -> Rows:
        at, totals, has_records = self._prompt_at, self._totals, False
        # Most rows show that they are records by a long prompt, or by having none of these words.
        longest, most_spaces = len(self._header[at]) + 32, self._header[at].count(" ") + 3
        stem = re.escape(re.split(r"[\s_-]", self._header[at].casefold())[0])
        has_clue = re.compile("|".join([stem, "\ufeff", _TOTAL_WORDS, *_USUAL_PROMPTS])).search
        for line, cells in rows:
            prompt = cells[at].strip() if type(cells) is list and at < len(cells) else ""
            if len(prompt) <= longest and prompt.count(" ") <= most_spaces and isinstance(cells, list):
                if not (text := "".join(cells).strip()):
                    continue
                is_suspect = len(text) <= 2 * longest * len(cells) and has_clue(text.casefold())
                if is_suspect and self._is_header(cells):
                    yield from self._settle(closing=True)
                    if problem := self._header_problem(cells):
                        yield line, problem
                        return
                    continue
                if is_suspect and has_records and _total_word(cells) and len(totals) < _MOST_TOTALS:
                    totals.append((line, cells))
                    continue
            if totals:
                yield from self._settle(closing=False)
            has_records = has_records or isinstance(cells, BadRecord) or not _total_word(cells)
            yield line, cells
        yield from self._settle(closing=True)

    def _is_header(self, cells: list[str]) -> bool:
        headings, at = list(map(_heading, cells)), self._prompt_at
        if cells[0].startswith("\ufeff") or headings == self._headings:
            return True
        if _USUAL_NAMES.issuperset(headings) and len({*headings} - {""}) > 1:
            return True
        if self._headings[at] not in headings:
            return False
        shares_names = len({*headings}.intersection(self._headings) - {""}) > 1
        has_figures = any(re.fullmatch(_FIGURE, heading) for heading in headings)
        return shares_names or (headings[at : at + 1] == [self._headings[at]] and not has_figures)

    def _header_problem(self, cells: list[str]) -> BadRecord | None:
        headings = list(map(_heading, cells))
        pairs = itertools.zip_longest(headings, self._headings, fillvalue="")
        if not any(headings) or all(new == old for new, old in pairs):
            return None
        names = quoted(cell.strip('\ufeff"') for cell in cells)
        return BadRecord(
            f"another file seems to begin here, with the columns {names} and not {quoted(self._header)}. "
            "Give both the same header, or list them as two files."
        )

    def _settle(self, closing: bool) -> Rows:
        """Leaves out the totals that lack a label. Any other could be a prompt, and is one unless it closes."""
        at = self._label_at
        for line, cells in self._totals:
            word = _total_word(cells)
            has_label = at is not None and at < len(cells) and bool(cells[at].strip())
            is_total = closing or word.casefold().startswith(("sub", "grand")) or (at is not None and not has_label)
            if word in self._words_kept or not is_total:
                self._words_kept.add(word)
                yield line, cells
            elif has_label:
                advice = "Remove it or, if it is a prompt, save the data as JSONL."
                yield line, BadRecord(f"{word!r} looks like a row of totals. {advice}")
            else:
                log.warning("%s, line %d: the row %r is left out, as a row of totals.", self._name, line, word)
        self._totals.clear()


def _heading(cell: str) -> str:
    """A byte-order mark keeps the parser from seeing the quotes after it."""
    return plain_name(cell.strip('\ufeff" '))


def _total_word(cells: list[str]) -> str:
    """The row's "Total", if it has one and otherwise only figures."""
    words = [cell for cell in map(str.strip, cells) if not _SUMMARY_CELL.fullmatch(cell)]
    return words[0] if len(words) == 1 and _TOTAL.fullmatch(words[0]) else ""
