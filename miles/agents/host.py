"""The worker that holds a node's runners. A process for each would cost an attempt a second and 100 MiB."""

import contextlib
import os
import queue
import resource
import signal
import socket
import tempfile
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from miles.agents.runner import Runner
from miles.agents.sandbox.base import Outage, SandboxFailure
from miles.cluster.guard import STOP_SIGNALS
from miles.plugins import share_config

_CLOSE_S = 5.0


@dataclass(frozen=True)
class Identity:
    """Where a node's runners live: the host, the process, and its folder for temporary files."""

    host: str
    pid: int
    temporary: str


@dataclass(frozen=True)
class Order:
    """A call of a method of an attempt's runner. `__init__` makes the runner, and `remove` is its last call."""

    attempt: str
    method: str
    args: tuple[Any, ...] = ()
    number: int = 0


class RunnerHost:
    """The worker that holds a node's runners, each on a thread of its own."""

    def __init__(self) -> None:
        self._runners: dict[str, tuple[Runner, queue.SimpleQueue[Order], threading.Thread]] = {}
        self._results: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        allow_all_descriptors()

    def identify(self, gateway: str, config: dict[str, Any]) -> Identity:
        share_config(config)  # For a sandbox plug-in.
        address = urlsplit(gateway)
        socket.create_connection((address.hostname, address.port or 0), timeout=30).close()
        return Identity(socket.gethostname(), os.getpid(), tempfile.gettempdir())

    def exchange(self, orders: Sequence[Order], wait_s: float) -> list[tuple[int, Any]]:
        """Takes new orders, and returns the results that are ready, by number. A failure is a SandboxFailure."""
        for order in orders:
            self._take(order)
        results = []
        with contextlib.suppress(queue.Empty):
            results.append(self._results.get(timeout=wait_s))
            while True:
                results.append(self._results.get_nowait())
        return results

    def close(self) -> None:
        threads = [thread for _, _, thread in self._runners.values()]
        self.exchange([Order(attempt, method) for attempt in self._runners for method in ("cancel", "remove")], 0)
        for thread in threads:
            thread.join(_CLOSE_S / len(threads))

    def _take(self, order: Order) -> None:
        if order.method == "__init__":
            self._answer(order, self._add, order.attempt)
        elif order.attempt not in self._runners:
            self._results.put((order.number, Outage("The attempt's runner is gone.")))
        elif order.method in ("time_out", "cancel"):  # These do not wait for their turn.
            self._answer(order, getattr(self._runners[order.attempt][0], order.method))
        else:
            self._runners[order.attempt][1].put(order)
            if order.method == "remove":
                del self._runners[order.attempt]

    def _add(self, attempt: str, *args: Any) -> None:
        runner, orders = Runner(*args), queue.SimpleQueue[Order]()

        def serve() -> None:
            # Workers block these, and an agent's `timeout` or `kill` would inherit that.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            while (order := orders.get()).method != "remove":
                self._answer(order, getattr(runner, order.method))
            self._answer(order, runner.remove)

        thread = threading.Thread(target=serve, name=f"runner-{attempt}", daemon=True)
        thread.start()
        self._runners[attempt] = runner, orders, thread

    def _answer(self, order: Order, method: Any, *first: Any) -> None:
        try:
            result = method(*first, *order.args)
        except SandboxFailure as failure:
            result = (Outage if isinstance(failure, Outage) else SandboxFailure)(str(failure))
        except (Exception, SystemExit):
            result = Outage(traceback.format_exc().rstrip())
        self._results.put((order.number, result))


def allow_all_descriptors() -> None:
    """Each attempt holds several, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
