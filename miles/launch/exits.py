"""How a command's process ends: what it prints of an error, and its status."""

import errno
import os
import threading
import traceback
from asyncio import CancelledError
from collections.abc import Callable

from miles.errors import MilesError
from miles.files import describe_temporary_disks
from miles.tracking.console import printable, write

_EXIT_S = 10.0
_FULL = (errno.ENOSPC, errno.EDQUOT)


def exit_status(work: Callable[[], object]) -> int:
    try:
        work()
    except MilesError as error:
        _report("\n".join([str(error), *getattr(error, "__notes__", [])]))
        return error.exit_status
    except KeyboardInterrupt:
        return 1
    except (Exception, CancelledError) as error:
        is_full = isinstance(error, OSError) and error.errno in _FULL
        _report("".join(traceback.format_exception_only(error) if is_full else traceback.format_exception(error)))
        return 1
    return 0


def _report(text: str) -> None:
    if any(os.strerror(number) in text for number in _FULL):
        text = f"{text.rstrip()}\n{describe_temporary_disks()}"
    write(printable(text.rstrip()) + "\n", error=True)


def exit_soon(status: int) -> None:
    """Call it before an orderly exit, which would wait for ever for a thread that a plug-in has left stuck."""
    watchdog = threading.Timer(_EXIT_S, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()
