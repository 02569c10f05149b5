"""Rewards for the tests. The reply tells them what to do."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path


def evaluate(sample):
    return eval(sample.response)


async def evaluate_async(sample):
    result = eval(sample.response)
    return await result if asyncio.iscoroutine(result) else result


def hang():
    """Holds the GIL, so that only a kill can end it."""
    re.match(r"(a+)+$", "a" * 100 + "b")


def hang_with_a_child(file):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(f"{file}.new").write_text(f"{os.getpid()} {child.pid}")
    os.rename(f"{file}.new", file)
    hang()


def use_an_alarm():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return 1


async def swallow_one_cancellation():
    try:
        await asyncio.sleep(600)
    except asyncio.CancelledError:
        await asyncio.sleep(600)


async def meet(sample):
    await sample.metadata["barrier"].wait()
    return 1


def length(sample):
    return {"reward": len(sample.response), "words": len(sample.response.split()), "note": "not a number"}


def shortest(samples):
    best = min(len(sample.response) for sample in samples)
    return [None if sample.response == "odd" else len(sample.response) == best for sample in samples]


async def too_few(samples):
    return [1]


def takes_two(response, label):
    return 1


async def behind_a_server(sample):
    if sample.metadata["is_down"]():
        raise RuntimeError("503")
    return 1


def refuse():
    raise OSError("no judge") from ConnectionRefusedError()


def each_number(samples):
    return [int(sample.response) for sample in samples]


async def ranked(samples):
    return [{"reward": 0, "place": f"{place} of {len(samples)}"} for place, _ in enumerate(samples, 1)]


async def count_the_others(sample):
    inside = sample.metadata["inside"]
    inside.append(sample)
    count = len(inside)
    await asyncio.sleep(0.02)
    inside.pop()
    return count
