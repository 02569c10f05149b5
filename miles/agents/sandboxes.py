"""A run's sandboxes on all of its nodes: where the next one goes, and that each one is removed or marked."""

import asyncio
import functools
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from miles.agents.node import Node
from miles.agents.program import Program, Setting
from miles.agents.runner import FIND, TASK_PROGRAMS, Runner, ended_tests
from miles.agents.sandbox.base import Outage, SandboxFailure, SandboxSpec
from miles.agents.sandbox.kinds import FIXES
from miles.agents.sandbox.limits import OPTIONS
from miles.agents.sandbox.markers import LEFT_BEHIND, Markers, Record
from miles.agents.shell import Exit
from miles.agents.task import Environment, Task, Unrunnable, with_reward
from miles.cluster.handle import gather
from miles.errors import ConfigError, MilesError

log = logging.getLogger(__name__)

Call = Callable[..., asyncio.Future[Any]]
Needs = dict[str | None, list[str]]  # The programs that each user must find.


class Sandboxes:
    """All of a run's sandboxes. It opens each on the node that has the fewest."""

    def __init__(self, program: Program, nodes: list[Node], markers: Markers, gateway: str) -> None:
        self._program, self._nodes, self._markers, self._gateway = program, nodes, markers, gateway
        self._config = program.config
        self._freed = asyncio.Event()
        self._removals: set[asyncio.Task[None]] = set()
        self._verifiers: dict[str, tuple[Call, str]] = {}  # By attempt: its runner, and where its artifacts go.
        self._has_averaged = False

    async def start(self) -> None:
        """Removes what a killed run has left, and then tries a sandbox on each node."""
        for folder, cause in self._program.unrunnable.items():
            log.debug("The task %s cannot be run, and is left out: %s", folder, cause)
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
        while self._removals:
            await asyncio.wait(self._removals)
        await gather(node.stop() for node in self._nodes)

    @asynccontextmanager
    async def open(
        self, attempt: str, setting: Setting, env: Mapping[str, str], node: Node | None = None
    ) -> AsyncIterator[Call]:
        """Gives a way to call the attempt's runner. However this ends, its sandboxes are then removed or marked.

        A separate verifier's is made first, so that no agent works on a task that cannot be scored.
        """
        node, task, program = node or await self._free_node(), setting.task, self._program
        name, place = f"miles-agent-{attempt}", (node.identity.temporary, self._gateway)
        node.attempts += 1
        try:
            async with AsyncExitStack() as stack:
                if task and task.verifier:
                    spec = program.verifier_spec(task.verifier, f"miles-agent-tests-{attempt}", *place)
                    verifier = await stack.enter_async_context(self._kept(node, f"tests-{attempt}", spec))
                    needs = {task.tests_user: [task.tests_shell, *TASK_PROGRAMS]}
                    await self._make(verifier, task.verifier, program.verifier_environment(task.verifier), None, needs)
                    self._verifiers[attempt] = verifier, f"{spec.scratch}/artifacts.tar"
                    stack.callback(self._verifiers.pop, attempt)
                call = await stack.enter_async_context(self._kept(node, attempt, program.spec(setting, name, *place)))
                environment, user = (task.environment, task.user) if task else (None, None)
                await self._make(call, environment, env, user, _needs(setting))
                yield call
        finally:
            node.attempts -= 1
            self._freed.set()

    async def test(self, attempt: str, call: Call, task: Task) -> tuple[dict[str, float], str]:
        """The rewards of an attempt whose agent has ended, and the output of its tests."""
        verifier, bundle = self._verifiers.get(attempt, (call, None))
        collecting = call(Runner.collect, task, bundle, self._config.sandbox_timeout_s / 2)
        paths = await self.in_time("read", collecting, sum(hook.timeout_s for hook in task.hooks))
        if isinstance(paths, str):
            return ended_tests(paths)
        rewards, output = await self.in_time("tested", verifier(Runner.test, task, bundle, paths), task.tests_timeout_s)
        if len(rewards) > 1 and "reward" not in rewards and not (self._program.has_reward or self._has_averaged):
            self._has_averaged = True
            log.warning(
                'The tests of %s write no entry named "reward", so the reward is the mean of %s. To weigh them '
                "otherwise, add that entry or set reward.function.",
                task.folder,
                ", ".join(rewards),
            )
        return with_reward(rewards), output

    @asynccontextmanager
    async def _kept(self, node: Node, runner: str, spec: SandboxSpec) -> AsyncIterator[Call]:
        """A runner whose sandbox is on record until it is known to be gone."""
        record = Record(runner, node.identity.host, node.identity.pid, self._config.sandbox, spec)
        self._markers.enter(record)
        cause = None
        try:
            await self.in_time("made", node.call(runner, Runner.__init__, record.kind, spec))
            yield functools.partial(node.call, runner)
        except (SandboxFailure, Unrunnable) as failure:
            cause = str(failure)
            raise
        finally:
            removal = asyncio.create_task(self._remove(node, record, cause))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)
            await asyncio.shield(removal)

    async def _make(
        self, call: Call, environment: Environment | None, env: Mapping[str, str], user: str | None, needs: Needs
    ) -> None:
        try:
            await self.in_time("made", call(Runner.create, environment, env, user))
            for each, programs in needs.items():
                await self.in_time("tried", call(Runner.require, programs, each))
        except SandboxFailure as failure:
            if environment and environment.is_tasks_image and not isinstance(failure, Outage):
                raise Unrunnable(str(failure)) from None
            raise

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
        kind, trials = self._config.sandbox, self._program.trials()
        for setting in trials:
            try:
                return await self._try_with(node, setting)
            except Unrunnable as cause:
                assert setting.task
                self._program.note_unrunnable(str(setting.task.folder), cause)
                problem = (
                    f"runs no task on {node.identity.host}, of {len(trials)} tried. {setting.task.folder}: {cause}"
                )
            except SandboxFailure as failure:
                problem = f"does not work on {node.identity.host}: {failure}"
                is_of_one_image = isinstance(failure, Outage) and (setting.image or setting.build)
                if not is_of_one_image:
                    break
        raise ConfigError(f"agent.sandbox={kind} {problem}\n{FIXES.get(kind, '')}".strip())

    async def _try_with(self, node: Node, setting: Setting) -> None:
        async with self.open(secrets.token_hex(8), setting, self._program.environment(setting, 1, 1), node) as call:
            find = ["sh", "-c", FIND, "-", setting.command.words[0]]
            ended: Exit = await self.in_time("tried", call(Runner.run, find, "", ""))
            if ended.cut in OPTIONS:
                raise ConfigError(f"{OPTIONS[ended.cut]} is too low for a sandbox that does nothing. Raise it.")
            if ended.status:
                raise SandboxFailure(ended.stderr.strip())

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
            raise Outage(f"The sandbox was not {done} in agent.sandbox_timeout_s={limit:g}.") from None


def _needs(setting: Setting) -> Needs:
    """Tasks' images differ, so each is asked."""
    if not (task := setting.task):
        return {}
    needs: Needs = {task.user: [setting.command.words[0], *TASK_PROGRAMS]}
    if not task.verifier:
        needs.setdefault(task.tests_user, []).append(task.tests_shell)
    return needs
