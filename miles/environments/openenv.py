"""Plays episodes against an OpenEnv server: the model reads each observation, and its reply becomes an action."""

import hashlib
import json
import logging
import re
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from miles.config.openenv import OpenEnvConfig
from miles.config.schema import Config
from miles.data.messages import as_messages
from miles.data.seeds import SEED_FIELD, seed_record
from miles.engine.clock import ServingClock
from miles.environments.openenv_client import Full, Invalid, Server, Session, SessionFailure, Unanswered, Unavailable
from miles.errors import ConfigError, MilesError, Problems
from miles.plugins import load_declared
from miles.rewards.by_source import for_source
from miles.rewards.grader import NoReward
from miles.rewards.terms import is_http
from miles.rollout.context import RolloutContext
from miles.rollout.sampler import Episode, Sampler
from miles.sample import Messages, Sample, Status, copy_of
from miles.secrecy import masked

log = logging.getLogger(__name__)

_RESET_FIELD = "reset"
_FORMS = {"observe": "def observe(observation)", "act": "def act(reply)"}
_INVALID = "invalid_action"
_NO_TURN = ("context_overflow", "template_refusal")
_REMEMBERED_OPENINGS = 10_000


@dataclass
class Moves:
    """An attempt as the server saw it, from which it can be played again. Only an accepted action has a reward."""

    reset: dict[str, Any]
    actions: list[dict[str, Any]] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    done: bool = False

    def score(self, rule: str) -> float:
        given = [reward for reward in self.rewards if reward is not None]
        return float(sum(given[-1:] if rule == "last" else given))


class OpenEnv:
    """A run's environment: its server, and the user's two functions."""

    def __init__(self, config: Config) -> None:
        self._config, self._episode_timeout_s = config.openenv, config.rollout.timeout_s
        problems, functions = Problems(), {}
        problems.add(*_mistakes(config))
        self.plugins = {f"openenv.{name}": getattr(config.openenv, name) for name in _FORMS}
        for (key, plugin), form in zip(self.plugins.items(), _FORMS.values(), strict=True):
            with problems.collect():
                if not plugin:
                    raise ConfigError(f"{key} is not set. Write `{form}`, and name it as file.py:name.")
                functions[key] = load_declared(key, plugin, form, None)
        problems.raise_any()
        self._observe, self._act = functions.values()
        self._server = Server(config.openenv)
        self._openings: dict[str, bytes] = {}  # A digest of the first text, by the arguments of its reset.
        self._control: Moves | None = None  # The best that the server has accepted, by which an outage is told.
        self._told: set[str] = set()

    async def try_server(self, sample: Sample) -> Messages | None:
        """What the model would read first. None if the server is full, which is no mistake."""
        reset = self._reset_of(sample)
        try:
            for _ in range(2):
                async with self._server.session_now(reset) as session:
                    messages = self._opening(sample, reset, session)
        except Full:
            return None
        except SessionFailure as failure:
            fix = "Start it, or check the URL." if isinstance(failure, Unavailable) else "Check it, and its log."
            raise ConfigError(f"openenv.url={self._config.url}: {failure} {fix}") from None
        except MilesError as error:
            raise ConfigError(str(error)) from None
        except Exception:
            raise ConfigError(f"openenv.observe fails on the first observation:\n{traceback.format_exc()}") from None
        return messages

    async def play(self, sampler: Sampler, episode: Episode, start: Sample) -> Sample:
        for retries_left in range(self._config.retries, -1, -1):
            try:
                return await self._attempt(sampler, episode, copy_of(start))
            except SessionFailure as failure:
                if isinstance(failure, Unavailable) or not retries_left:
                    start.fail(f"openenv.url: {failure}")
                    break
                self._tell("An episode failed, and is played again.", str(failure))
        return start

    async def _attempt(self, sampler: Sampler, episode: Episode, sample: Sample) -> Sample:
        moves, clock = Moves(self._reset_of(sample)), sampler.router.clock
        opening: Messages = []
        try:
            async with self._server.session(moves.reset, clock) as session:
                opening = self._opening(sample, moves.reset, session)
                sample.messages = list(opening)
                async with _in_time(clock, self._episode_timeout_s):
                    ending = await self._take_turns(RolloutContext(sampler, episode), sample, session, moves)
        except Unanswered as failure:
            if not (moves.actions and (isinstance(failure, Invalid) or await self._is_to_blame(moves, clock))):
                raise
            ending = self._invalid(sample, str(failure))
        sample.prompt = opening  # Not before: the text of a prompt, unlike a server's, may spell control tokens.
        sample.ending = ending
        sample.status = Status.TRUNCATED if ending in ("max_turns", *_NO_TURN) else sample.status
        sample.metadata["openenv"] = {"actions": moves.actions, "rewards": moves.rewards, "done": moves.done}
        score = moves.score(self._config.reward)
        if ending == _INVALID and self._config.invalid_reward is not None:
            sample.reward = self._config.invalid_reward
        elif ending == _INVALID:  # Or giving up would pay wherever steps cost something.
            sample.reward, sample.penalized = min(0.0, score), True
        elif isinstance(for_source(sampler.grader, sample.source), NoReward):
            sample.reward = score
        return sample

    async def _take_turns(self, context: RolloutContext, sample: Sample, session: Session, moves: Moves) -> str:
        """Returns the episode's ending."""
        for turns_left in reversed(range(self._config.max_turns)):
            turn = await context.turn(sample)
            if turn.finish in _NO_TURN:
                if not moves.actions:
                    raise SessionFailure("The first observation does not fit the model's context.")
                return turn.finish
            try:
                action = _as_action(self._act(turn.text))
            except MilesError:
                raise
            except Exception:
                return self._invalid(sample, f"openenv.act failed:\n{traceback.format_exc().rstrip()}")
            if action is None:
                return _INVALID
            moves.actions.append(action)
            step = await session.ask("step", action)
            moves.rewards.append(step.reward)
            moves.done = step.done
            self._keep_if_best(moves)
            if step.done:
                return "finished"
            if turns_left:
                context.add_user_message(sample, self._text_of(step.observation))
        return "max_turns"

    def _invalid(self, sample: Sample, why: str) -> str:
        self._tell(f"A reply made no valid action. rollout/ended/{_INVALID} is the share of these.", why)
        sample.reward_notes[_INVALID] = masked(why)
        return _INVALID

    async def _is_to_blame(self, moves: Moves, clock: ServingClock) -> bool:
        """Whether the last action fails again, on a server that goes on to accept another episode's."""
        if await self._accepted(moves, clock) != len(moves.rewards) or not (control := self._control):
            return False
        if await self._accepted(control, clock) == len(control.actions):
            return True
        self._control = None if self._control is control else self._control
        return False

    async def _accepted(self, moves: Moves, clock: ServingClock) -> int:
        """How many of the actions a new session takes."""
        async with self._server.session(moves.reset, clock) as session:
            for number, action in enumerate(moves.actions):
                try:
                    await session.ask("step", action)
                except Unanswered:
                    return number
        return len(moves.actions)

    def _keep_if_best(self, moves: Moves) -> None:
        """A finished episode with a high score is the likeliest to have used all that the server depends on."""
        best = self._control
        if not best or (moves.done, moves.score(self._config.reward)) >= (best.done, best.score(self._config.reward)):
            self._control = Moves(moves.reset, list(moves.actions), list(moves.rewards), moves.done)

    def _reset_of(self, sample: Sample) -> dict[str, Any]:
        """A row without a seed gets one from its contents, so that two files do not share theirs."""
        reset = self._config.reset | (sample.metadata.get(_RESET_FIELD) or {})
        derived = int.from_bytes(_digest(json.dumps([sample.prompt, reset], sort_keys=True))[:4]) >> 1
        return reset | {SEED_FIELD: int(_given_seed(sample.metadata) or derived)}

    def _opening(self, sample: Sample, reset: dict[str, Any], session: Session) -> Messages:
        """The row's messages, which end in the first observation."""
        if session.first.done:
            raise SessionFailure(f"The episode of seed {reset[SEED_FIELD]} is over as soon as it is reset.")
        text = self._text_of(session.first.observation)
        self._check_seeded(reset, text)
        *messages, last = sample.messages or as_messages(sample.prompt)
        if last["role"] != "user":
            messages.append(last)
        elif last["content"] != seed_record(reset[SEED_FIELD])["prompt"]:
            text = f"{last['content']}\n\n{text}"  # Some templates refuse two messages of the user in a row.
        return [*messages, {"role": "user", "content": text}]

    def _check_seeded(self, reset: dict[str, Any], text: str) -> None:
        """A server leaves out, in silence, the arguments that its environment's `reset` does not take."""
        first = self._openings.setdefault(json.dumps(reset, sort_keys=True), _digest(text))
        if len(self._openings) > _REMEMBERED_OPENINGS:
            del self._openings[next(iter(self._openings))]
        if self._config.seeded and first != _digest(text):
            raise MilesError(
                f"openenv.url: two resets with seed {reset[SEED_FIELD]} began differently, so a group would compare "
                f"replies to different tasks. One began {text!r:.200}. Make the environment's reset use its seed, keep "
                "times and ids out of what openenv.observe returns, or set openenv.seeded=false."
            )

    def _text_of(self, observation: dict[str, Any]) -> str:
        if not isinstance(text := self._observe(observation), str):
            raise MilesError(f"openenv.observe returned {text!r:.100}. Return text, as json.dumps does.")
        return text

    def _tell(self, what: str, cause: str) -> None:
        level = logging.DEBUG if what in self._told else logging.WARNING
        self._told.add(what)
        log.log(level, "%s Later ones are only in logs/driver.log. The cause:\n%s", what, cause)


def load_openenv(config: Config, problems: Problems) -> OpenEnv | None:
    if config.openenv.url is not None:
        with problems.collect():
            return OpenEnv(config)
    elif changed := [name for name, value in vars(OpenEnvConfig()).items() if getattr(config.openenv, name) != value]:
        problems.add(f"openenv.{changed[0]} is set, but there is no server. Set openenv.url.")
    return None


def row_problem(metadata: dict[str, Any]) -> str | None:
    """Why a row cannot reset an environment, if it cannot."""
    if not isinstance(reset := metadata.get(_RESET_FIELD) or {}, dict):
        return f'"{_RESET_FIELD}" is {reset!r:.60}. Give a map of the arguments of the environment\'s reset.'
    if (seed := _given_seed(metadata)) is not None and not re.fullmatch(r"[0-9]+", seed):
        return f'"{SEED_FIELD}" is {seed!r:.60}. Give a whole number, from 0.'
    return None


def _given_seed(metadata: dict[str, Any]) -> str | None:
    """As text, which a table gives. A column with gaps holds floats."""
    seeds = (each.get(SEED_FIELD) for each in (metadata, metadata.get(_RESET_FIELD) or {}))
    return next((str(seed).strip().removesuffix(".0") for seed in seeds if seed not in (None, "")), None)


def _mistakes(config: Config) -> Iterator[str]:
    url = config.openenv.url or ""
    if not is_http(re.sub(r"^ws", "http", url)):
        yield "openenv.url is not a URL. Start the server, and give its address, such as http://localhost:8000."
    elif "@" in urlsplit(url).netloc:
        yield "openenv.url holds a password, which would be saved with the run. Use openenv.token, which is not."
    rivals = {"rollout.generate": config.rollout.generate, "rollout.tools": config.rollout.tools}
    for key, value in (rivals | {"an agent": config.agent.is_set}).items():
        if value:
            yield f"openenv.url and {key} each play the episode. Remove one."
    if not config.data.apply_chat_template:
        yield "openenv.url needs the model's chat template. Remove data.apply_chat_template=false."
    if SEED_FIELD in config.openenv.reset:
        yield "openenv.reset has a seed, which would make all episodes one. Remove it: each row has its own."


@asynccontextmanager
async def _in_time(clock: ServingClock, seconds: float) -> AsyncIterator[None]:
    """An episode's deadline, which begins once it has a session."""
    try:
        async with clock.timeout(seconds) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise SessionFailure(f"The episode took longer than rollout.timeout_s={seconds:g}.") from None


def _as_action(returned: Any) -> dict[str, Any] | None:
    """A copy, as the server will read it."""
    if not isinstance(returned, dict | None):
        raise TypeError(f"It returned {returned!r:.100}. Return a dict, or None.")
    action: dict[str, Any] | None = json.loads(json.dumps(returned, allow_nan=False, ensure_ascii=False).encode())
    return action


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
