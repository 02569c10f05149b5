"""A grading process. It runs rewards on its main thread, where signals such as a grader's alarm work."""

import asyncio
import copyreg
import fcntl
import functools
import inspect
import io
import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

from miles.plugins import load_plugin, share_config
from miles.rewards import builtin
from miles.rewards.scores import Result, raised, to_results
from miles.sample import Sample
from miles.stored import Stored

HEADER = struct.Struct("!Q")


def frame(message: Any) -> bytes:
    """A stored reply goes as its ticket, and is fetched only if the reward reads its tokens."""
    pickler = pickle.Pickler(body := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {Stored: Stored.by_ticket}
    pickler.dump(message)
    return HEADER.pack(body.tell()) + body.getbuffer()


def main() -> None:
    """Takes a socket and a lifeline as file descriptors, then the rewards' names. The first message is the config."""
    channel, lifeline = int(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(channel, False)  # A reward's own child would hide this process's death from the driver.
    die_with_driver(lifeline)
    names, sys.argv[1:] = sys.argv[3:], []
    with socket.socket(fileno=channel) as connection, connection.makefile("rb") as requests:
        share_config(pickle.loads(requests.read(*HEADER.unpack(requests.read(HEADER.size)))))
        try:
            functions = {name: _load(name) for name in names}
        except Exception as error:
            connection.sendall(frame(str(error)))
            return
        connection.sendall(frame(None))
        while header := requests.read(HEADER.size):
            name, argument = pickle.loads(requests.read(*HEADER.unpack(header)))
            connection.sendall(frame(_call(functions[name], argument)))


def die_with_driver(lifeline: int) -> None:
    """Has the kernel kill this process group when the pipe's other end closes.

    A watching thread could not run while a reward holds the GIL, and PR_SET_PDEATHSIG would miss a reward's children.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _load(name: str) -> Callable[[Any], Any]:
    if name not in builtin.COMPARISONS:
        return load_plugin("reward.function", name)
    builtin.warm_up(name)
    return functools.partial(builtin.grade, name)


def _call(function: Callable[[Any], Any], argument: Sample | list[Sample]) -> list[Result]:
    group_size = len(argument) if isinstance(argument, list) else None
    try:
        result = function(argument)
        if inspect.iscoroutine(result):  # An async reward behind a plain decorator.
            result = asyncio.run(result)
        return to_results(result, group_size)
    except BaseException as error:  # Code under test may well call exit().
        return [raised(error)] * (group_size or 1)
