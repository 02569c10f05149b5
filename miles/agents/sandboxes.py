"""A run's sandboxes on all of its nodes: where the next one goes, and that each one is removed or marked."""

import asyncio
import functools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from miles.agents.node import Node
from miles.agents.program import Program, Setting
from miles.agents.runner import TASK_PROGRAMS, Exit, Runner
from miles.agents.sandbox.base import SandboxFailure
from miles.agents.sandbox.kinds import FIXES
from miles.agents.sandbox.limits import OPTIONS
from miles.agents.sandbox.markers import LEFT_BEHIND, Markers, Record
from miles.cluster.handle import gather
from miles.errors import ConfigError, MilesError

_FIND = 'for each; do command -v "$each" || { echo "There is no $each in it." >&2; exit 1; }; done'

Call = Callable[..., asyncio.Future[Any]]


class Sandboxes:
    """All of a run's sandboxes. It opens each on the node that has the fewest."""

    def __init__(self, program: Program, nodes: list[Node], markers: Markers, gateway: str) -> None:
        self._program, self._nodes, self._markers, self._gateway = program, nodes, markers, gateway
        self._config = program.config
        self._freed = asyncio.Event()
        self._removals: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Removes what a killed run has left, and then tries a sandbox on each node."""
        await gather(node.start() for node in self._nodes)
        hosts = {node.identity.host: node for node in self._nodes}
        for record in self._markers.records():
            if not record.cause and record.host in hosts:
                await self._remove(hosts[record.host], record, LEFT_BEHIND, has_runner=False)
            else:
                self._markers.mark(record, LEFT_BEHIND)
        if refusals := list(filter(None, map(self._markers.refusal, hosts))):
            raise MilesError("\n".join(refusals))
        await gather(map(self._try, self._nodes))

    async def stop(self) -> None:
        if self._removals:
            await asyncio.wait(self._removals)
        await gather(node.stop() for node in self._nodes)

    @asynccontextmanager
    async def open(
        self, attempt: str, setting: Setting, env: Mapping[str, str], node: Node | None = None
    ) -> AsyncIterator[Call]:
        """Gives a way to call the attempt's runner. However this ends, the sandbox is then removed or marked."""
        node = node or await self._free_node()
        identity, call = node.identity, functools.partial(node.call, attempt)
        spec = self._program.spec(setting, f"miles-agent-{attempt}", identity.temporary, self._gateway)
        record = Record(attempt, identity.host, identity.pid, self._config.sandbox, spec)
        self._markers.enter(record)
        node.attempts += 1
        cause = None
        try:
            await self.in_time(
                "made", gather([call(Runner.__init__, record.kind, spec), call(Runner.create, setting.task, env)])
            )
            yield call
        except SandboxFailure as failure:
            cause = str(failure)
            raise
        finally:
            removal = asyncio.create_task(self._release(node, record, cause))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)
            await asyncio.shield(removal)

    async def _free_node(self) -> Node:
        while True:
            refusals = [self._markers.refusal(node.identity.host) for node in self._nodes]
            if all(refusals):
                raise MilesError("\n".join(dict.fromkeys(filter(None, refusals))))
            allowed = [node for node, refusal in zip(self._nodes, refusals, strict=True) if not refusal]
            if (node := min(allowed, key=lambda node: node.attempts)).attempts < self._config.max_concurrent:
                return node
            self._freed.clear()
            await self._freed.wait()

    async def _try(self, node: Node) -> None:
        setting = self._program.first
        assert setting
        env = self._program.environment(setting, 1, 1)
        try:
            async with self.open(secrets.token_hex(8), setting, env, node) as call:
                programs = [setting.command.words[0], *TASK_PROGRAMS * bool(setting.task)]
                ended: Exit = await self.in_time("tried", call(Runner.run, ["sh", "-c", _FIND, "-", *programs], "", ""))
                if ended.cut in OPTIONS:
                    raise ConfigError(f"{OPTIONS[ended.cut]} is too low for a sandbox that does nothing. Raise it.")
                if ended.status:
                    raise SandboxFailure(ended.stderr.strip())
        except SandboxFailure as failure:
            kind = self._config.sandbox
            raise ConfigError(
                f"agent.sandbox={kind} does not work on {node.identity.host}: {failure}\n{FIXES.get(kind, '')}".strip()
            ) from None

    async def _release(self, node: Node, record: Record, cause: str | None) -> None:
        try:
            await self._remove(node, record, cause)
        finally:
            node.attempts -= 1
            self._freed.set()

    async def _remove(self, node: Node, record: Record, cause: str | None, *, has_runner: bool = True) -> None:
        """If the attempt's runner cannot do it, a new one tries: the first may be stuck, or dead with its worker."""
        causes = [cause] if cause else []
        tries: dict[str, tuple[Any, ...]] = {record.attempt: (Runner.cancel,)} if has_runner else {}
        tries[f"{record.attempt}-again"] = Runner.__init__, record.kind, record.spec
        for attempt, first in tries.items():
            try:
                await self.in_time("removed", gather([node.call(attempt, *first), node.call(attempt, Runner.remove)]))
                return self._markers.clear(record)
            except SandboxFailure as failure:
                causes.append(str(failure))
        self._markers.mark(record, "\nThen: ".join(dict.fromkeys(causes)))

    async def in_time(self, done: str, work: Awaitable[Any], extra_s: float = 0) -> Any:
        limit = self._config.sandbox_timeout_s
        try:
            return await asyncio.wait_for(work, limit + extra_s)
        except TimeoutError:
            raise SandboxFailure(f"The sandbox was not {done} in agent.sandbox_timeout_s={limit:g}.") from None
