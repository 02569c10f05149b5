"""Sweeps and pools, as a user runs and sees them."""

import os
import re
import sys
import time

import psutil

from tests.support.runs import Run, miles, wait_until, words


class Sweep(Run):
    """`miles train --multirun` in the background. Use it in a `with`."""

    def __init__(self, folder, settings, env=None):
        self.folder, self.seen = folder, set()
        self._output = folder.with_name(f"{folder.name}-{time.monotonic_ns()}.out")
        command = [sys.executable, "-m", "miles", "train", "--multirun", *words(settings), f"run.dir={folder}"]
        with self._output.open("w") as output:
            self.process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))

    def job(self, name):
        return Run.of(self.folder / name)


def status(pool):
    return miles("status", pool).stdout


def pool_process(pool):
    return psutil.Process(int(wait_until(lambda: re.search(r"process (\d+)", status(pool)), "the pool")[1]))


def family(*processes):
    return {each for process in processes for each in [process, *process.children(recursive=True)]}
