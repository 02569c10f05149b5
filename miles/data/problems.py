"""The limits of a record, and how to say what is wrong with one."""

from collections.abc import Iterable
from typing import Any

MAX_RECORD_BYTES = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB. Shorten or remove it."
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep. Flatten or remove it."
NOT_UTF8 = "the text is not valid UTF-8. Save the file as UTF-8."


class BadRecord(Exception):
    """What is wrong with one record, and the fix. Whoever catches it knows the file and the line."""


def quoted(names: Iterable[Any]) -> str:
    shown = [f'"{str(name)[:40]}"' for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "no fields"
