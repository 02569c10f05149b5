"""The driver's side of the grading processes."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Coroutine, Sequence
from typing import Any

from miles.plugins import shared_config
from miles.rewards.scores import RewardError, RewardFailure, RewardTimeout
from miles.rewards.worker import HEADER, frame

_START_TIMEOUT_S = 600.0
_GROW_AFTER_S = 0.25


class _Worker:
    """One process, in a session of its own: the terminal's Ctrl-C misses it, and its children can be killed with it."""

    def __init__(self, names: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        lifeline, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        descriptors = [theirs.fileno(), lifeline]
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from miles.rewards.worker import main; main()"
        with theirs, os.fdopen(lifeline, "rb"):
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", code, *map(str, descriptors), *names],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                # The order of a set must not differ by worker: reasoning-gym's items depend on it.
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONHASHSEED": "0"},
            )

    async def exchange(self, request: bytes) -> Any:
        """Sends the request and returns the next message."""
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, request)
            return pickle.loads(await self._read(*HEADER.unpack(await self._read(HEADER.size))))
        except (ConnectionError, EOFError):
            raise RewardError(f"lost its worker process, which ended with status {await self.kill()}.") from None

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await asyncio.get_running_loop().sock_recv(self._socket, size - len(data))):
                raise EOFError
            data += more
        return data

    async def kill(self) -> int:
        if self._process.returncode is None:  # Until it is reaped, its id cannot be another's.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._lifeline.close()
        self._socket.close()
        while self._process.poll() is None:
            await asyncio.sleep(0.005)
        return self._process.returncode


class WorkerPool:
    """The processes that run `def` rewards. It starts with one, and adds others only while calls are kept waiting."""

    def __init__(self, names: Sequence[str], size: int, timeout_s: float) -> None:
        self._names = names
        self._size = size
        self._timeout_s = timeout_s
        self._workers: set[_Worker] = set()
        self._idle: asyncio.Queue[_Worker | str] = asyncio.Queue()  # Text says why a worker did not start.
        self._waiting = 0
        self._wanted = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> "WorkerPool":
        self._spawn(self._supply())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(worker.kill() for worker in self._workers))
        for _call in range(self._waiting):
            self._idle.put_nowait("was not called, because the run is stopping.")

    async def call(self, name: str, argument: Any) -> Any:
        self._waiting += 1
        self._wanted.set()
        try:
            worker = await self._idle.get()
        finally:
            self._waiting -= 1
        if isinstance(worker, str):
            raise RewardFailure(worker)
        try:
            request = frame((name, argument))  # Only now, so that waiting calls hold no copies.
        except Exception as error:  # Pickling raises whatever the object's own methods do.
            self._idle.put_nowait(worker)
            raise RewardFailure(f"cannot be sent this sample ({error}). Keep plain data in its metadata.") from None
        # A cancelled caller leaves the call to finish, which is cheaper than a new worker.
        result = await asyncio.shield(self._spawn(self._run(worker, request)))
        if isinstance(result, RewardFailure):
            raise result
        return result

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(self, worker: _Worker, request: bytes) -> Any:
        """The worker's answer, or the failure that it was killed for."""
        answer = self._spawn(worker.exchange(request))
        await asyncio.wait([answer], timeout=self._timeout_s)
        if not answer.done():
            # If it was the driver that stalled, the answer is in the socket by now.
            await asyncio.wait([answer], timeout=0.05)
        if answer.done() and not answer.exception():
            self._idle.put_nowait(worker)
            return answer.result()
        failure = answer.exception() if answer.done() else RewardTimeout.after(self._timeout_s)
        answer.cancel()
        await asyncio.wait([answer])
        await self._retire(worker)
        return failure

    async def _retire(self, worker: _Worker) -> None:
        await worker.kill()
        self._workers.discard(worker)
        self._wanted.set()

    async def _supply(self) -> None:
        await self._start()
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            if self._workers:
                await asyncio.sleep(_GROW_AFTER_S)
            if self._waiting and self._idle.empty() and len(self._workers) < self._size:
                await self._start()
                self._wanted.set()

    async def _start(self) -> None:
        worker = None
        try:
            self._workers.add(worker := _Worker(self._names))
            problem = await asyncio.wait_for(worker.exchange(frame(shared_config())), _START_TIMEOUT_S)
        except (OSError, RewardFailure) as error:  # A time-out is an OSError.
            problem = str(error) or f"loading took over {_START_TIMEOUT_S:g} s."
        if worker and problem is None:
            self._idle.put_nowait(worker)
            return
        if worker:
            await self._retire(worker)
        for _ in range(0 if self._workers else self._waiting):
            self._idle.put_nowait(f"did not start in its worker: {problem}")
