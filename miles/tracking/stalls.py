"""Names a plug-in that blocks the driver's event loop, where no deadline can reach it."""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from miles import plugins

log = logging.getLogger(__name__)

_NOTICED_AFTER_S = 5.0


@contextmanager
def naming_stalls(shortest_deadline_s: float) -> Iterator[None]:
    """A thread watches the running loop. It names a plug-in again only for a stall that is much longer."""
    loop, thread, is_over = asyncio.get_running_loop(), threading.get_ident(), threading.Event()
    patience = min(_NOTICED_AFTER_S, shortest_deadline_s)
    answered, named = threading.Event(), dict[str, float]()

    def watch() -> None:
        while not is_over.wait(patience / 10):
            answered.clear()
            loop.call_soon_threadsafe(answered.set)
            stalled = 0.0
            while not (is_over.is_set() or answered.wait(patience / 2)):
                stalled += patience / 2
                if stalled >= patience and (found := _culprit(thread)) and stalled > 4 * named.get(found[0], 0):
                    named[found[0]] = stalled
                    log.warning(
                        "%s has blocked the driver for %.3g s, at %s. Nothing else runs meanwhile, and no deadline "
                        "can end it. Await that call, as in `await asyncio.to_thread(...)`, or make a reward a plain "
                        "`def`, which runs in a process of its own.",
                        found[0],
                        stalled,
                        found[1],
                    )

    watcher = threading.Thread(target=watch, name="stalls", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        answered.set()
        watcher.join()


def _culprit(thread: int) -> tuple[str, str] | None:
    """The plug-in that the thread is in, and its line."""
    stack = traceback.extract_stack(sys._current_frames()[thread])
    if not (own := [frame for frame in stack if frame.filename in plugins.loaded]):
        return None
    names = plugins.loaded[own[0].filename]
    culprit = next((names[frame.name] for frame in own if frame.name in names), " or ".join(names.values()))
    return culprit, f"{own[-1].filename}, line {own[-1].lineno} (`{own[-1].line}`)"
