"""A worker in a Ray actor."""

import asyncio
import contextlib
import faulthandler
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from miles.cluster.handle import R, W, WorkerHandle
from miles.cluster.in_process import guarded
from miles.cluster.processes import ProcessId, own_processes
from miles.devices.host import allocator_environment, collect_garbage_rarely, socket_environment
from miles.errors import MilesError, WorkerError, WorkerUnreachable
from miles.secrecy import hidden, hide

_PROBE_S = 1.0
_CLOSE_S = 10.0


class _Actor:
    """The Ray actor around a worker.

    Errors travel as values, because Ray wraps a raised one in a type and a traceback of its own.
    """

    _worker: Any

    def start(
        self, name: str, create: Callable[[], Any], env: Mapping[str, str], log: Path, secrets: Mapping[str, str]
    ) -> Any:
        hide(secrets)
        # Here and not in a runtime_env, which Ray puts on a command line and in its logs.
        os.environ.update(env)
        os.environ.update(allocator_environment(os.environ))
        collect_garbage_rarely()
        os.environ.update(socket_environment(ray.util.get_node_ip_address()))
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        faulthandler.enable(2)
        print(f"{name} is process {os.getpid()} on {os.uname().nodename}", flush=True)
        self._name = name
        return self._run(lambda: setattr(self, "_worker", create()))

    def call(self, method: str, kwargs: dict[str, Any], *args: Any) -> Any:
        """Ray fetches the `args` that are in its object store. Their arrays are then views of it."""
        return self._run(lambda: getattr(self._worker, method)(*args, **kwargs))

    def processes(self) -> list[ProcessId]:
        return own_processes()

    def close(self) -> None:
        if hasattr(self._worker, "close"):
            self._worker.close()

    def _run(self, work: Callable[[], Any]) -> Any:
        try:
            return guarded(self._name, work)
        except MilesError as error:
            with contextlib.suppress(OSError):
                print(error, flush=True)
            return error


class RayHandle(WorkerHandle[W]):
    """A handle to a worker in a Ray actor."""

    def __init__(
        self, name: str, deadline_s: float, create: Callable[[], W], env: Mapping[str, str], log: Path, strategy: Any
    ) -> None:
        super().__init__(name, deadline_s)
        self._log = log
        self._calls = 0
        # Ray would keep a record of each call, up to 100,000 of them.
        options = {"num_cpus": 0, "scheduling_strategy": strategy, "enable_task_events": False}
        self._actor = ray.remote(_Actor).options(**options).remote()
        self._started = self._actor.start.remote(name, create, dict(env), log, hidden())

    def stored(self, value: R) -> R:
        return cast(R, ray.put(value))

    async def probe_is_dead(self) -> bool:
        try:
            await asyncio.wait_for(self._actor.__ray_ready__.remote(), _PROBE_S)
        except ActorDiedError:
            return True
        except (TimeoutError, RayError):
            pass
        return False

    async def kill(self) -> None:
        if not self._calls:  # An idle worker can tidy up first.
            with contextlib.suppress(TimeoutError, RayError):
                await asyncio.wait_for(self._actor.close.remote(), _CLOSE_S)
        ray.kill(self._actor)

    async def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        try:
            return await self._result(self._actor.call.remote(method, kwargs, *args))
        except asyncio.CancelledError:
            self._calls += 1  # Nobody waits for the call any more, but the worker may still be in it.
            raise
        finally:
            self._calls -= 1

    async def _ready(self) -> None:
        await self._result(self._started)

    async def _result(self, reference: Any) -> Any:
        try:
            result = await reference
        except RayTaskError as error:
            raise WorkerError(f"{self.name} failed:\n{error}") from None
        except RayError as error:
            cause = type(error).__name__
            raise WorkerUnreachable(
                f"{self.name} died ({cause}), perhaps out of memory. Its log: {self._log}"
            ) from None
        if isinstance(result, WorkerError):
            raise WorkerError(f"{result}\nIts log: {self._log}")
        if isinstance(result, MilesError):
            raise result
        return result
