"""What a rollout plug-in may use."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from miles.chat.turn import ToolCall, Turn
from miles.errors import MilesError
from miles.image import CANNOT_SEE, as_image
from miles.rollout.attachments import attached, has_image
from miles.rollout.ledger import Outcome
from miles.sample import Group, Sample

if TYPE_CHECKING:  # `import miles` stays quick.
    from miles.rollout.dispatcher import Dispatcher
    from miles.rollout.sampler import Episode, Sampler


class RolloutContext:
    """A plug-in's way to the engines: one for each episode of `rollout.generate`, and one for `rollout.function`."""

    def __init__(
        self, sampler: "Sampler", episode: "Episode | None" = None, dispatcher: "Dispatcher | None" = None
    ) -> None:
        self._sampler, self._episode, self._dispatcher = sampler, episode, dispatcher

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._sampler.tokenizer

    @property
    def evaluation(self) -> bool:
        """Whether this episode is part of an evaluation."""
        return self._sampler.evaluation

    async def generate(
        self,
        sample: Sample,
        *,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        stop_token_ids: Sequence[int] = (),
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> str:
        """Samples one turn after the sample's tokens, appends it to the sample, and returns its text.

        The turn ends at the model's end token or a `stop` string, which it keeps. If the budget or the context runs
        out first, `sample.status` is TRUNCATED. The call waits while the engines sleep.

        The trainer scores each token under the temperature, top-p and top-k that it was drawn with.
        With a `seed`, the call is no turn of this episode: that and the run's seed alone decide its tokens, and
        `max_new_tokens` may be above the run's.
        """
        from miles.rollout.sampler import Episode

        so_far = sample.episode_counts.get("turns", 0) if sample.transcript else len(sample.response_ids)
        episode = self._episode or Episode((sample.epoch, sample.row, sample.index), calls=so_far)
        sampler = self._sampler
        if seed is not None:
            budget = max_new_tokens or sampler.sampling.max_new_tokens
            episode, sampler = (
                Episode((seed,)),
                replace(sampler, sampling=replace(sampler.sampling, max_new_tokens=budget)),
            )
        ends = (*sampler.sampling.stop_token_ids, *stop_token_ids)
        given = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop_token_ids": ends}
        sampling = {name: value for name, value in given.items() if value is not None}
        stop = [stop] if isinstance(stop, str) else stop
        return await sampler.generate(episode, sample, max_new_tokens, stop, **sampling)

    async def turn(
        self,
        sample: Sample,
        *,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> Turn:
        """Samples the assistant's reply to `sample.messages`, adds it to them, and returns it parsed.

        The model reads what its chat template makes of the messages. Where the template rewrites an earlier turn,
        the sample begins a new context, and is trained as several pieces with one reward.
        """
        from miles.rollout.conversation import take_turn

        stop = [stop] if isinstance(stop, str) else list(stop)
        generate = functools.partial(self.generate, sample, max_new_tokens=max_new_tokens, stop=stop)
        return await take_turn(
            self._sampler, sample, stop, lambda: generate(temperature=temperature, top_p=top_p, top_k=top_k)
        )

    def add_user_message(self, sample: Sample, text: Any) -> None:
        """For the next turn to answer: text, an image, or a list of both. Text cannot become control tokens."""
        _add_message(sample, {"role": "user", "content": text})

    def add_tool_result(self, sample: Sample, call: ToolCall, text: Any) -> None:
        """Answers one of the last turn's calls, with what `add_user_message` takes."""
        _add_message(sample, {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text})

    def append_image(self, sample: Sample, image: Any) -> None:
        """For an episode in tokens: adds an image's, as `sample.append_context` adds others."""
        if not (tower := self._sampler.tower):
            raise MilesError(f"context.append_image was called. {CANNOT_SEE}")
        image = as_image(image).checked()
        sample.append_context(self.tokenizer.encode(tower.sizing.text(image.size), add_special_tokens=False))
        sample.images = [*sample.images, image]

    async def run_tool(self, sample: Sample, call: ToolCall) -> str:
        """Runs a call of one of `rollout.tools`. Adds its result or its error to the messages, and returns that."""
        from miles.rollout.conversation import count
        from miles.rollout.tools import ToolFailure

        if call.name not in self._sampler.tools:
            raise MilesError(f'rollout.tools has no "{call.name}". Add it there, or answer with add_tool_result.')
        try:
            text = await self._sampler.tools[call.name].call(call.arguments, sample)
        except ToolFailure as failure:
            text = f"Error: {failure}"
            count(sample, tool_errors=1)
        self.add_tool_result(sample, call, text)
        return text

    @property
    def prompts_per_step(self) -> int:
        return dispatcher_of(self).pace.groups_per_step

    def next_group(self) -> Group:
        """The next prompt's samples. Checkpoints keep it as unfinished until it is in a batch or discarded."""
        return dispatcher_of(self).lend()

    async def run_group(self, group: Group) -> None:
        """Generates and scores whatever the group's samples still lack."""
        await dispatcher_of(self).play(group)

    def discard(self, group: Group) -> None:
        """Enters a group in the ledger as filtered, or as failed if no sample of it is usable."""
        dispatcher_of(self).settle(group, Outcome.FILTERED if group.usable else Outcome.FAILED)


def dispatcher_of(context: RolloutContext) -> "Dispatcher":
    if context._dispatcher is None:
        raise MilesError("Only rollout.function hands out groups. An episode has just its own sample.")
    return context._dispatcher


def _add_message(sample: Sample, message: dict[str, Any]) -> None:
    from miles.data.messages import as_messages

    if has_image(message["content"]):
        message["content"] = attached(sample, message["content"])
    if not isinstance(message["content"], str):
        raise MilesError(f"A message is text, and not {type(message['content']).__name__}. Use str() or json.dumps().")
    sample.messages = sample.messages or list(map(dict, as_messages(sample.prompt)))
    sample.messages.append(message)
