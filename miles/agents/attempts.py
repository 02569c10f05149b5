"""Plays an episode by running the agent program: each attempt has a sandbox, a key and a trace."""

import asyncio
import functools
import json
import logging
import math
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from miles.agents.gateway.server import Gateway
from miles.agents.gateway.session import Session
from miles.agents.gateway.trace import Trace
from miles.agents.gateway.trace_folder import FOLDER, TraceFolder
from miles.agents.host import RunnerHost, allow_all_descriptors
from miles.agents.node import Node
from miles.agents.program import Program, Setting
from miles.agents.runner import Runner
from miles.agents.sandbox.base import GIB, SandboxFailure
from miles.agents.sandbox.limits import OPTIONS
from miles.agents.sandbox.markers import Markers
from miles.agents.sandboxes import Call, Sandboxes
from miles.agents.shell import Exit
from miles.agents.task import Unrunnable
from miles.chat.codec import Chat, plain_history
from miles.cluster.base import Cluster
from miles.cluster.handle import gather
from miles.config.schema import Config
from miles.data import Tokenizer
from miles.data.messages import as_messages
from miles.devices.host import address_towards
from miles.engine.launch import normalized
from miles.image import MARK, Image
from miles.models.vision.tower import Tower
from miles.rewards import Grader
from miles.rewards.by_source import has_own_reward
from miles.rollout.sampler import Episode, Sampler
from miles.sample import Messages, Sample, Status

log = logging.getLogger(__name__)

_SHOWN = 2000


class AttemptGrader(Grader):
    """A grader that scores an attempt once, through its last sample, however many samples it has."""

    async def _score(self, samples: list[Sample], is_last_chance: bool) -> None:
        last = {sample.index: sample for sample in samples}
        await super()._score(list(last.values()), is_last_chance)
        for sample in samples:
            scored = last[sample.index]
            sample.reward, sample.reward_parts = scored.reward, scored.reward_parts
            sample.reward_notes = scored.reward_notes
            sample.error, sample.penalized = scored.error, scored.penalized
            if scored.status is Status.FAILED:
                sample.status = Status.FAILED


class Agent:
    """The user's agent in a run, with its gateway and sandboxes. `play` works inside `running`."""

    def __init__(self, program: Program, config: Config, tokenizer: Tokenizer, tower: Tower | None = None) -> None:
        self.program, self._config, self._tokenizer, self._tower = program, config, tokenizer, tower
        self._has_retried = False

    @asynccontextmanager
    async def running(self, cluster: Cluster, folder: Path, logs: Path, env: dict[str, str]) -> AsyncIterator[None]:
        """Whoever plays must have cancelled its episodes before this ends. Their clean-up is awaited here."""
        config, self._folder = self._config, folder
        log.info("Starting the agent's gateway, and trying its sandbox")
        allow_all_descriptors()
        self._traces = await asyncio.to_thread(TraceFolder, folder, int(config.agent.max_traces_gib * GIB))
        devices = list({device.node: device for device in cluster.placement.devices}.values())  # One on each node.
        arguments = config.data.chat_template_args, normalized(config.engine.args), config.data.template_date
        chat = Chat(self._tokenizer, *arguments, self._tower)
        self._gateway = Gateway(chat)
        async with AsyncExitStack() as stack:
            own_address = address_towards(cluster.address(devices[-1]))
            await stack.enter_async_context(self._gateway.serving(own_address))
            nodes = []
            for number, device in enumerate(devices):
                name = f"runner-{number}"
                spawn = functools.partial(
                    cluster.spawn, name, RunnerHost, device, env, logs / f"{name}.log", config.run.timeout_s
                )
                nodes.append(Node(spawn, self._gateway.url))
            self._sandboxes = Sandboxes(self.program, nodes, Markers(folder), self._gateway.url)
            stack.push_async_callback(self._sandboxes.stop)
            await self._sandboxes.start()
            yield

    async def play(self, sampler: Sampler, episode: Episode, sample: Sample) -> list[Sample]:
        metadata = functools.partial(self.program.metadata.shown, sample.label, sample.metadata)
        for retries_left in range(self._config.agent.retries, -1, -1):
            session = Session(sampler, episode, self._config.agent.max_turns or math.inf, metadata)
            try:
                pieces = await self._attempt(session, self.program.setting(sample.metadata), sample)
            except Unrunnable as cause:
                if retries_left:
                    continue
                return [self.program.leave_out(sample, cause)]
            if pieces[0].status is not Status.FAILED or not retries_left:
                break
            log.log(
                logging.DEBUG if self._has_retried else logging.WARNING,
                "An attempt failed, and is made again. Later ones are only in logs/driver.log. The cause:\n%s",
                pieces[0].error,
            )
            self._has_retried = True
        return pieces

    async def _attempt(self, session: Session, setting: Setting, sample: Sample) -> list[Sample]:
        attempt, sampler = secrets.token_hex(8), session.sampler
        env = self.program.environment(setting, sampler.context_length, sampler.sampling.max_new_tokens)
        ended, rewards, tests = Exit(-1, "", ""), None, None
        try:
            async with self._sandboxes.open(attempt, setting, env) as call:
                ended = await self._run(call, session, setting, sample)
                if session.fatal:
                    raise session.fatal
                session.failure = session.failure or _why_not_scored(session, ended)
                if setting.task and not session.failure:
                    rewards, tests = await self._sandboxes.test(attempt, call, setting.task)
        except SandboxFailure as failure:
            session.failure = session.failure or str(failure)
        ending = "failed" if session.failure else ended.cut or session.ending or "finished"
        facts = {"ending": ending, "exit_status": None if ended.cut or ended.status < 0 else ended.status}
        trace = Path(FOLDER, attempt[:2], f"{attempt}.json")
        summary: dict[str, Any] = facts | {"trace": str(trace), "calls": len(session.trace.calls)}
        if rewards:
            summary["rewards"] = rewards
        pieces = [] if session.failure else session.trace.samples(sample)
        messages = plain_history(session.messages)
        for piece in pieces:
            piece.messages, piece.ending = messages, ending
            piece.episode_counts = {"turns": len(session.trace.calls), "tool_calls": session.tool_calls}
        texts = {"stdout": ended.stdout, "stderr": ended.stderr, "tests": tests, "error": session.failure}
        about = {"attempt": attempt, "epoch": sample.epoch, "row": sample.row, "index": sample.index}
        await asyncio.to_thread(self._seal, session.trace, self._folder / trace, about | facts | texts)
        has_reward = self.program.has_reward or has_own_reward(sampler.grader, sample.source)
        return self._finished(pieces or [replace(sample)], session.failure, ended.stdout, summary, has_reward)

    def _seal(self, trace: Trace, path: Path, facts: dict[str, Any]) -> None:
        (self._folder / FOLDER).mkdir(exist_ok=True)  # The user may have deleted it.
        trace.seal(path, self._tokenizer, facts)
        self._traces.add(path)

    async def _run(self, call: Call, session: Session, setting: Setting, sample: Sample) -> Exit:
        agent = self._config.agent
        limit = min(agent.timeout_s, (setting.task and setting.task.timeout_s) or math.inf)
        async with self._gateway.admitting(session) as key:
            running = call(Runner.run, setting.command.words, as_input(sample.prompt, sample.images), key)
            try:
                async with session.sampler.router.clock.timeout(limit):
                    ended: Exit = await asyncio.shield(running)
            except TimeoutError:
                ended = (await self._sandboxes.in_time("halted", gather([call(Runner.time_out), running])))[1]
            finally:
                running.cancel()
        return ended

    def _finished(
        self, pieces: list[Sample], failure: str | None, output: str, summary: dict[str, Any], has_reward: bool
    ) -> list[Sample]:
        for piece in pieces:
            piece.response, piece.metadata = output.rstrip("\n"), piece.metadata | {"agent": summary}
            if failure:
                piece.fail(failure)
            elif summary["ending"] != "finished":
                piece.status = Status.TRUNCATED
            if not (failure or has_reward):
                piece.reward_parts = dict(summary["rewards"])
                piece.reward = piece.reward_parts.pop("reward")
        return pieces


def as_input(prompt: str | Messages, images: Sequence[Image] = ()) -> str:
    """One user message is its text. A longer conversation, or one with images, is JSON, which loses nothing."""
    messages, urls = as_messages(prompt), {image.mark: image.url for image in images}
    if not urls and [each["role"] for each in messages] == ["user"]:
        return str(messages[0]["content"])

    def with_parts(message: dict[str, Any]) -> dict[str, Any]:
        pieces = list(filter(None, re.split(f"({MARK.pattern})", message["content"])))
        parts = [
            {"type": "image_url", "image_url": {"url": urls[each]}} if each in urls else {"type": "text", "text": each}
            for each in pieces
        ]
        return message | {"content": parts} if urls.keys() & pieces else message

    return json.dumps(list(map(with_parts, messages)) if urls else messages)


def _why_not_scored(session: Session, ended: Exit) -> str | None:
    if not session.trace.calls:
        return _why_no_call(session, ended)
    if session.unserved:
        return f"The gateway could not serve the agent's last call: {session.unserved}"
    if session.gave_up and ended.status and not ended.cut:
        return "The agent gave up waiting for a reply. Raise its own timeout."
    return None


def _why_no_call(session: Session, ended: Exit) -> str:
    """The policy had no part in such an attempt, so it is nothing to score."""
    how = f"was ended ({ended.cut})" if ended.cut else f"exited with status {ended.status}"
    cause = (
        f"The gateway told it: {session.refusal}" if session.refusal else "It sees only its script and agent.mounts."
    )
    if ended.cut in OPTIONS:
        cause = f"Raise {OPTIONS[ended.cut]}."
    output = (ended.stderr or ended.stdout)[-_SHOWN:]
    return f"The agent {how} before it had a reply from the model. {cause}\n{output}".strip()
