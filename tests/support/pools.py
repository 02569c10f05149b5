"""Sweeps and pools, as a user runs and sees them."""

import re

import psutil

from tests.support.runs import Run, miles, wait_until


class Sweep(Run):
    """`miles train --multirun` in the background. Use it in a `with`."""

    arguments = ("train", "--multirun")

    def job(self, name):
        return Run.of(self.folder / name)


def status(pool):
    return miles("status", pool).stdout


def pool_process(pool):
    return psutil.Process(int(wait_until(lambda: re.search(r"process (\d+)", status(pool)), "the pool")[1]))


def family(*processes):
    return {each for process in processes for each in [process, *process.children(recursive=True)]}
