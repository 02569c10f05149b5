"""The signals with which Slurm announces a job's end. Apart, so that a task can hold them before its slow imports."""

import signal

NOTICES = {signal.SIGUSR1, signal.SIGTERM}


def hold_notices() -> None:
    """Slurm sends these to a task alone or to all its descendants, as the site has it. So they stay blocked in Ray
    and the workers, which must live to save, and the driver hears of them from its task."""
    signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
