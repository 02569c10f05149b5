"""What a rollout plug-in may use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from miles.errors import MilesError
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
        self._sampler, self._episode, self._own_dispatcher = sampler, episode, dispatcher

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

        episode = self._episode or Episode((sample.epoch, sample.row, sample.index), calls=len(sample.response_ids))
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

    @property
    def prompts_per_step(self) -> int:
        return self._dispatcher.pace.groups_per_step

    def next_group(self) -> Group:
        """The next prompt's samples. Checkpoints keep it as unfinished until it is in a batch or discarded."""
        return self._dispatcher.lend()

    async def run_group(self, group: Group) -> None:
        """Generates and scores whatever the group's samples still lack."""
        await self._dispatcher.play(group)

    def discard(self, group: Group) -> None:
        """Enters a group in the ledger as filtered, or as failed if no sample of it is usable."""
        self._dispatcher.settle(group, Outcome.FILTERED if group.usable else Outcome.FAILED)

    @property
    def _dispatcher(self) -> "Dispatcher":
        if self._own_dispatcher is None:
            raise MilesError("Only rollout.function hands out groups. An episode has just its own sample.")
        return self._own_dispatcher
