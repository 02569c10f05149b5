"""Names a worker's processes so that another process can see them end. The kernel frees a device's memory only then."""

import contextlib
import time
from collections.abc import Iterable, Sequence

import psutil

# An id and the seconds from the machine's boot to the start, because ids are used again.
ProcessId = tuple[int, float]

_TIDY_UP_S = 10.0
_POLL_S = 0.02


def own_processes() -> list[ProcessId]:
    """This process, and then its descendants."""
    found = []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(identify(process))
    return found


def end_workers(workers: Sequence[Sequence[ProcessId]], timeout_s: float) -> list[int]:
    """Waits for workers that Ray has been told to end, or has seen lose their driver. Kills them if they stay, and
    then what they started. Returns the ids that outlast this."""
    began, processes = time.monotonic(), living(identity for worker in workers for identity in worker)
    for process in list(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.update(process.children(recursive=True))
    roots, tidy_up_s = living(worker[0] for worker in workers), min(_TIDY_UP_S, timeout_s / 2)
    while processes and (waited := time.monotonic() - began) < timeout_s:
        overdue = processes if waited > tidy_up_s else roots if waited > tidy_up_s / 5 else set()
        for process in overdue:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_POLL_S)
        processes = set(filter(_holds_memory, processes))
    return sorted(process.pid for process in processes)


def identify(process: psutil.Process) -> ProcessId:
    return process.pid, round(process.create_time() - psutil.boot_time(), 2)


def living(identities: Iterable[ProcessId]) -> set[psutil.Process]:
    found = set()
    for pid, started in identities:
        with contextlib.suppress(psutil.NoSuchProcess):
            if identify(process := psutil.Process(pid))[1] == started:
                found.add(process)
    return found


def _holds_memory(process: psutil.Process) -> bool:
    """A process is a zombie as soon as its first thread ends, while the others may still be tearing it down."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
