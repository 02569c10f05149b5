"""Runs a command, then prints its wall time and the peak summed PSS of it and all its descendants.

    python benchmarks/memory.py miles train quickstart

PSS splits each shared page between the processes that map it, so the sum counts the page once.
"""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import IO, NamedTuple

import psutil

# Reading PSS walks a process's page tables on the cores being timed, so it is rare. A shorter peak can be missed.
SAMPLE_SECONDS = 2.0


class Usage(NamedTuple):
    returncode: int
    seconds: float
    peak_pss_gib: float


def tree_pss(root: psutil.Process) -> int:
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def measure(command: Sequence[str], output: IO[bytes] | None = None) -> Usage:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=output, stderr=output) as child:
        root = psutil.Process(child.pid)
        # Ctrl-C reaches the command as well. Outlive it, so that it can clean up and still be reported.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            while child.poll() is None:
                peak = max(peak, tree_pss(root))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(SAMPLE_SECONDS)
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
    return Usage(child.returncode, time.perf_counter() - start, peak / 2**30)


def main() -> int:
    command = sys.argv[1:]
    if not command or command[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if command else 2
    try:
        usage = measure(command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 2
    print(f"wall time {usage.seconds:.1f} s, peak summed PSS {usage.peak_pss_gib:.2f} GiB", file=sys.stderr)
    return usage.returncode if usage.returncode >= 0 else 128 - usage.returncode


if __name__ == "__main__":
    sys.exit(main())
