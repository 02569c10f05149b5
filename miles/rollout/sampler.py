"""Plays a group's episodes on the engines, and has them scored."""

import functools
import hashlib
import traceback
from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
import numpy as np

from miles.chat.codec import Chat
from miles.chat.parsing import load_parsers
from miles.cluster.handle import gather
from miles.data.tokenizer import Tokenizer, turn_text
from miles.engine.request import Request, RequestRefused, Route, Sampling
from miles.engine.router import Generator
from miles.errors import MilesError
from miles.models.vision.places import place
from miles.models.vision.tower import Tower
from miles.rewards import Grader
from miles.rollout.checks import check_sample
from miles.rollout.conversation import unfolded
from miles.rollout.draw_log import DrawLog
from miles.rollout.messages import add_replies, lacks_replies
from miles.rollout.tools import Tool
from miles.rollout.turns import PROMPT_END, last_turn
from miles.sample import COLUMNS, Group, Sample, Status, claim_samples, copy_of, pack

# SGLang 0.5.23 takes no input within this many tokens of its context, and ends a reply this many short of it.
INPUT_MARGIN, OUTPUT_MARGIN = 8, 2
_STREAMED = ("response_ids", "logprobs", "weight_versions")
_remembered_text = functools.lru_cache(4096)(turn_text)


@dataclass
class Episode:
    """What the calls of one episode share."""

    identity: tuple[int, ...]
    route: Route = field(default_factory=Route)
    calls: int = 0


@dataclass(frozen=True)
class Sampler:
    """Gives a group's samples their replies and their rewards.

    `salt` tells the seeds of training from those of each evaluation set. `plugin` plays an episode, if there is one.
    """

    router: Generator
    tokenizer: Tokenizer
    grader: Grader
    sampling: Sampling
    salt: str
    context_length: int
    vocab_size: int
    timeout_s: float
    plugin: Callable[["Sampler", Episode, Sample], Awaitable[Any]] | None = None
    evaluation: bool = False
    keeps_routing: bool = False
    draw_log: DrawLog = field(default_factory=DrawLog)
    chat: Chat | None = None  # None if prompts go to the model as they are.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    tower: Tower | None = None
    stores_replies: bool = False  # Whether a single turn's tokens may stay in a depot, if the job has any.

    @property
    def max_input(self) -> int:
        return self.context_length - INPUT_MARGIN

    def can_read(self, context: list[int]) -> bool:
        """Whether it has tokens, all of them the model's. A loop in Python would take 3 ms for 32k."""
        try:
            msgspec.convert(context, list[Annotated[int, msgspec.Meta(ge=0, lt=self.vocab_size)]])
        except msgspec.ValidationError:
            return False
        return bool(context)

    async def play(self, group: Group) -> None:
        """Does what the group still lacks, so a group from a checkpoint goes on where it was."""
        route = Route()
        await gather(self._finish(group, sample, route) for sample in list(group.samples))
        group.samples.sort(key=lambda sample: sample.index)
        await self.grader.score(self._for_grading(group.samples))
        worst = {sample.index: sample.reward for sample in group.samples if sample.penalized}
        for sample in group.usable:  # A trajectory's other pieces must not lift it.
            sample.reward, sample.last_turn = worst.get(sample.index, sample.reward), None
        group.samples[:] = [piece for sample in group.samples for piece in unfolded(sample)]

    async def generate(
        self, episode: Episode, sample: Sample, max_new_tokens: int | None, stop: Sequence[str], **sampling: Any
    ) -> str:
        """One more turn, after all of the sample's tokens so far. Returns its text. `sampling` replaces the run's."""
        context = sample.prompt_ids + sample.response_ids
        if not self.can_read(context):  # It would kill SGLang.
            raise ValueError(f"A context must hold at least one token, and only ints from 0 to {self.vocab_size - 1}.")
        request = self._request(episode, context, max_new_tokens, stop)
        request.sampling, known = replace(request.sampling, **sampling), len(sample.draws)
        await self._fetch(request, sample)
        if request.draws:
            self.draw_log.add(request.draws[known:], request.versions[-1])
        self._cut_at_stop(request)
        sample.append_sampled(request.ids, request.logprobs, request.versions)
        self._conclude(sample, request)
        return self._text(request.ids)

    async def _finish(self, group: Group, sample: Sample, route: Route) -> None:
        pieces = [sample]
        if sample.status is Status.PENDING:
            episode = Episode((sample.epoch, sample.row, sample.index), route)
            try:
                async with self.router.clock.timeout(self.timeout_s) as deadline:
                    pieces = await (self._with_plugin if self.plugin else self._in_one_turn)(episode, sample)
            except RequestRefused as error:
                sample.fail(str(error))
            except TimeoutError:
                if not deadline.expired():
                    raise
                sample.fail(f"The episode took longer than rollout.timeout_s={self.timeout_s:g}.")
            group.samples[:] = [piece for each in group.samples for piece in (pieces if each is sample else [each])]
            claim_samples(group)
        await self._complete_messages(pieces)
        await self.grader.score_early(self._for_grading(pieces))

    async def _complete_messages(self, samples: list[Sample]) -> None:
        for sample in filter(lacks_replies, samples):
            if self.chat and sample.tool_schemas and (sample.column("weight_versions") >= 0).any():
                await load_parsers()
            add_replies(sample, self.chat, self._text, self.sampling.stop_token_ids)

    def _for_grading(self, samples: list[Sample]) -> list[Sample]:
        for sample in samples:
            if sample.reward is None and sample.last_turn is None and sample.status is not Status.FAILED:
                sample.last_turn = last_turn(sample, self._text)
        return samples

    async def _in_one_turn(self, episode: Episode, sample: Sample) -> list[Sample]:
        request = self._request(episode, sample.prompt_ids, None, ())
        # Tokens arrive straight in the sample, where a checkpoint finds them.
        ids, logprobs, versions = (array(COLUMNS[name], sample.column(name).tolist()) for name in _STREAMED)
        request.ids, request.logprobs, request.versions, request.wants_text = ids, logprobs, versions, True
        sample.response_ids, sample.logprobs, sample.weight_versions = ids, logprobs, versions
        request.may_be_stored = self.stores_replies and not (self.evaluation or sample.tool_schemas)
        try:
            await self._fetch(request, sample)
        finally:  # Again, because a plug-in that read them meanwhile has left lists.
            sample.response_ids, sample.logprobs, sample.weight_versions = ids, logprobs, versions
            sample.loss_mask = array(COLUMNS["loss_mask"], (np.array(versions) >= 0).tobytes())
        if request.stored:
            vars(sample).update(dict.fromkeys(COLUMNS, request.stored))
        self._conclude(sample, request)
        sample.last_turn = last_turn(sample, self._known_text, is_untouched=True)
        return [sample]

    async def _with_plugin(self, episode: Episode, sample: Sample) -> list[Sample]:
        """On a copy, so that an episode that does not finish starts again from its prompt."""
        assert self.plugin
        try:
            result = await self.plugin(self, episode, copy_of(sample))
        except MilesError:  # The engines' trouble, or a mistake that no other episode would avoid.
            raise
        except (Exception, SystemExit):
            sample.fail(f"The episode raised:\n{traceback.format_exc().rstrip()}")
            return [sample]
        pieces = result if isinstance(result, list) else [result]
        for piece in pieces or [None]:
            check_sample(piece, "rollout.generate", self.vocab_size)
            piece.epoch, piece.row, piece.index = episode.identity
            piece.source = sample.source
            if piece.status is Status.PENDING:
                piece.status = Status.COMPLETED
            if piece.messages == sample.messages and piece.prompt != sample.prompt:
                piece.messages = []  # They are those of a prompt that the episode has replaced.
            pack(piece)
        await self._complete_messages(pieces)
        for piece in pieces if episode.calls else ():
            piece.episode_counts = piece.episode_counts or {"turns": episode.calls}
            piece.ending = piece.ending or ("length" if piece.status is Status.TRUNCATED else "finished")
        self.draw_log.hand_out(pieces)
        return pieces

    def _request(
        self, episode: Episode, context: list[int], max_new_tokens: int | None, stop: Sequence[str]
    ) -> Request:
        budget = min(self.sampling.max_new_tokens, self.context_length - OUTPUT_MARGIN - len(context))
        if max_new_tokens is not None:
            budget = min(budget, max_new_tokens)
        identity = repr((self.salt, *episode.identity, episode.calls)).encode()
        episode.calls += 1
        seed = int.from_bytes(hashlib.blake2b(identity, digest_size=6).digest())
        sampling = replace(self.sampling, max_new_tokens=max(0, budget), stop=tuple(stop))
        return Request(context, sampling, seed, self.max_input, episode.route, urgent=self.evaluation)

    async def _fetch(self, request: Request, sample: Sample) -> None:
        if not request.is_complete():
            try:
                request.images = tuple(place(self.tower, request.prompt_ids, sample.images, sample.prompt_ids))
            except ValueError as error:
                raise MilesError(f"A sample of row {sample.row} cannot be played. {error}") from None
            request.wants_routing = self.keeps_routing and not self.evaluation
            is_plain = (
                request.sampling.temperature == self.sampling.temperature and not request.sampling.cuts_vocabulary
            )
            if not (is_plain or self.evaluation):
                request.draws = sample.draws = list(sample.draws)  # Copies of a sample may share its list.
            await self.router.generate(request)
            sample.routing = request.routing or sample.routing

    def _cut_at_stop(self, request: Request) -> None:
        """An engine misses a stop string that began before the request came to it."""

        def stops(length: int) -> bool:
            text = self.tokenizer.decode(request.ids[:length])
            return any(stop in text for stop in request.sampling.stop)

        while request.sampling.stop and request.ids and stops(len(request.ids) - 1):
            del request.ids[-1], request.logprobs[-1], request.versions[-1]
            request.stopped = True

    def _conclude(self, sample: Sample, request: Request) -> None:
        sample.status = Status.COMPLETED if request.stopped else Status.TRUNCATED
        sample.response = self._text(sample.column("response_ids")) if request.text is None else request.text

    def _known_text(self, ids: Any) -> str:
        """For the end of a prompt, which is the same throughout a group, and often throughout a run."""
        is_short = len(ids) <= PROMPT_END
        return (
            _remembered_text(self.tokenizer, tuple(ids), self.sampling.stop_token_ids) if is_short else self._text(ids)
        )

    def _text(self, ids: Any) -> str:
        return turn_text(self.tokenizer, ids, self.sampling.stop_token_ids)
