"""slime's rollout and evaluation functions, which run on a thread."""

import functools
import gc
import inspect
import itertools
import statistics
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import miles
from slime_bridge.dialect.generation import flat
from slime_bridge.dialect.helpers import run
from slime_bridge.dialect.types import (
    RolloutFnConstructorInput,
    RolloutFnEvalInput,
    RolloutFnEvalOutput,
    RolloutFnTrainInput,
    RolloutFnTrainOutput,
    Sample,
)
from slime_bridge.run.hooks import REPORTED
from slime_bridge.run.loops import in_thread
from slime_bridge.run.route import ROUTE
from slime_bridge.run.samples import Episode, finite_numbers, give_reward, score_of, to_ours, to_theirs

_PATIENCE = 16  # Rounds for which a function may hold on to a group without returning it or putting it back.


class _Ticket:
    """A mark that lives as long as any copy of a group's samples. A function says nothing when it drops a group."""

    def __deepcopy__(self, _: Any) -> "_Ticket":
        return self


@dataclass
class _Loan:
    """A group that a rollout function has taken, and not yet returned."""

    group: miles.Group
    prompt: Any
    ticket: weakref.ref[_Ticket]
    rounds: int = 0


class DataSource:
    """The source from which a rollout function takes its prompts.

    Each group that it hands out ends in a batch, or in the ledger as filtered. Until then it is unfinished.
    """

    def __init__(self, args: Any, context: miles.RolloutContext) -> None:
        self.args, self.context = args, context
        self.buffer: list[list[Sample]] = []
        self._lent: dict[int | None, _Loan] = {}

    def close(self) -> None:
        for number in self._lent:
            ROUTE.calls.release((self, number))

    def get_samples(self, num_samples: int) -> list[list[Sample]]:
        return ROUTE.driver.invoke(
            lambda: [self.buffer.pop(0) if self.buffer else self._lend() for _ in range(num_samples)]
        )

    def add_samples(self, samples: list[list[Sample]]) -> None:
        ROUTE.driver.invoke(self.buffer.extend, list(samples or []))

    def take_back(self, batch: list[list[Any]]) -> list[miles.Group]:
        """A group that the function made itself takes the place of one that it took and did not return."""
        named = {samples[0].group_index for samples in map(flat, [*batch, *self.buffer]) if samples}
        groups = []
        for samples in batch:
            first = flat(samples)[0]
            if (number := first.group_index) not in self._lent:
                spare = [each for each in self._lent if each not in named]
                alike = [each for each in spare if self._lent[each].prompt == first.prompt]
                number = (alike or spare or [self._lend()[0].group_index])[0]
            group = self._lent[number].group
            group.samples = _trajectories(self.args, samples, group.samples[0])
            groups.append(group)
            del self._lent[number]
        for group in groups:
            ROUTE.calls.release((self, group.number))
        self._discard_dropped([number for number in self._lent if number not in named])
        return groups

    def _lend(self) -> list[Sample]:
        group, ticket = self.context.next_group(), _Ticket()
        samples = [to_theirs(self.args, ours) for ours in group.samples]
        for sample in samples:
            vars(sample)["_bridge_ticket"] = ticket
        self._lent[group.number] = _Loan(group, samples[0].prompt, weakref.ref(ticket))
        ROUTE.calls.hold((self, group.number))
        return samples

    def _discard_dropped(self, numbers: list[int | None]) -> None:
        if any(self._lent[number].ticket() for number in numbers):
            gc.collect()
        for number in numbers:
            loan = self._lent[number]
            loan.rounds += 1
            if not loan.ticket() or loan.rounds > _PATIENCE:
                ROUTE.calls.release((self, number))
                self.context.discard(self._lent.pop(number).group)


class EvaluationSource:
    """The prompts of the set that is being evaluated. An evaluation does not touch the ones that are trained on."""

    def __init__(self, args: Any) -> None:
        self.args = args
        self.begin("", [])

    def begin(self, name: str, groups: list[miles.Group]) -> None:
        self._name, self._groups, self._cycle = name, groups, itertools.cycle(groups)
        self.gave_whole_set = False

    def get_samples(self, num_samples: int) -> list[list[Sample]]:
        return self._converted(list(itertools.islice(self._cycle, num_samples)))

    def whole_set(self) -> tuple[str, list[list[Sample]]]:
        """Its name and its groups. The function is then called again for each further set."""
        self.gave_whole_set = True
        return self._name, self._converted(self._groups)

    def _converted(self, groups: list[miles.Group]) -> list[list[Sample]]:
        return ROUTE.driver.invoke(
            lambda: [[to_theirs(self.args, ours, True) for ours in each.samples] for each in groups]
        )

    def add_samples(self, samples: list[list[Sample]]) -> None:
        pass


class _ProgressHooks:
    """RLix's hooks. Its fork passes further keywords, which say nothing that miles needs."""

    def __init__(self, hooks: miles.RolloutHooks) -> None:
        self._hooks = hooks

    def begin_progress_batch(
        self, target_weight_version: int, step_target_groups: int, initial_completed: int, **_: Any
    ) -> None:
        ROUTE.driver.invoke(
            self._hooks.begin_progress_batch, target_weight_version, step_target_groups, initial_completed
        )

    def bump_completed(self, *, target_weight_version: int) -> None:
        ROUTE.driver.invoke(self._hooks.bump_completed, target_weight_version=target_weight_version)

    def end_progress_batch(self) -> None:
        ROUTE.driver.invoke(self._hooks.end_progress_batch)

    def report_preempt(self, engine_index: int, worker_url: str) -> None:
        ROUTE.driver.invoke(self._hooks.report_preempt, engine_index, worker_url)


class _Caller:
    """Calls a rollout function. One that is a class, as radixark's are, is built once for each source of data."""

    def __init__(self, args: Any, function: Callable[..., Any]) -> None:
        self._args, self._function = args, function
        self._instance = functools.lru_cache(maxsize=1)(
            lambda source: function(RolloutFnConstructorInput(args, source))
        )

    def __call__(self, source: Any, version: int, evaluation: bool, **progress: Any) -> Any:
        rollout_id = max(0, version - 1) if evaluation else version
        if not inspect.isclass(self._function):
            return self._function(self._args, rollout_id, source, evaluation=evaluation, **progress)
        output = self._instance(source)(
            (RolloutFnEvalInput if evaluation else RolloutFnTrainInput)(rollout_id, version)
        )
        return run(output) if inspect.iscoroutine(output) else output


def rollout_adapter(args: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    call = _Caller(args, function)
    latest: DataSource | None = None

    async def rollout(context: miles.RolloutContext, step: int, *, hooks: miles.RolloutHooks) -> list[miles.Group]:
        nonlocal latest
        if latest and latest.context is not context:  # The job has restarted from a checkpoint.
            latest.close()
            latest = None
        latest = source = latest or DataSource(args, context)
        progress = _progress(function, hooks)
        if not progress:
            hooks.begin_progress_batch(step - 1, context.prompts_per_step, 0)
        ROUTE.begin_round(step - 1)
        with ROUTE.serving(context, args.sglang_context_length):
            output = await in_thread(lambda: call(source, step - 1, False, **progress))
            groups = source.take_back(_batch(output))
        for _ in [] if progress else groups:
            hooks.bump_completed(target_weight_version=step - 1)
        return groups

    return rollout


def evaluation_adapter(args: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    call, source = _Caller(args, function), EvaluationSource(args)
    latest: dict[int, dict[str, list[miles.Group]]] = {}  # A function that reads its own files gives every set at once.

    async def evaluate(
        context: miles.RolloutContext, name: str, version: int, groups: list[miles.Group]
    ) -> list[miles.Group]:
        if version not in latest or source.gave_whole_set:
            source.begin(name, groups)
            with ROUTE.serving(context, args.sglang_context_length):
                output = await in_thread(
                    lambda: call(source, version, True, **_progress(function, miles.RolloutHooks()))
                )
                latest.clear()
                latest[version] = _evaluated(args, output)
        return latest[version].get(name) or [group for each in latest[version].values() for group in each]

    return evaluate


def _progress(function: Callable[..., Any], hooks: miles.RolloutHooks) -> dict[str, Any]:
    return {"rlix_hooks": _ProgressHooks(hooks)} if "rlix_hooks" in inspect.signature(function).parameters else {}


def _batch(output: Any) -> list[list[Any]]:
    if isinstance(output, RolloutFnTrainOutput):
        REPORTED.update(finite_numbers(output.metrics))
        output = output.samples
    batch = (
        [each if isinstance(each, list) else flat(each) for each in output] if isinstance(output, list | tuple) else []
    )
    if not (batch and all(map(flat, batch)) and all(isinstance(sample, Sample) for sample in flat(batch))):
        raise miles.MilesError(f"--rollout-function-path gave {output!r:.100}. Return a list of lists of Samples.")
    return batch


def _trajectories(args: Any, group: list[Any], prompt: miles.Sample) -> list[miles.Sample]:
    """Samples are one trajectory if they share a `rollout_id` or, without one, a list within the group."""
    episodes: dict[tuple[str, int], list[Sample]] = {}
    for place, item in enumerate(group):
        for sample in flat(item):
            key = ("place", place) if sample.rollout_id is None else ("id", sample.rollout_id)
            episodes.setdefault(key, []).append(sample)
    return [
        ours
        for index, each in enumerate(episodes.values())
        for ours in to_ours(args, Episode(each, len(each) > 1), replace(prompt, index=index), [ROUTE.calls])
    ]


def _evaluated(args: Any, output: Any) -> dict[str, list[miles.Group]]:
    if isinstance(output, RolloutFnEvalOutput):
        REPORTED.update(finite_numbers(output.metrics))
        output = output.data
    is_map = isinstance(output, dict) and output and all(isinstance(each, dict) for each in output.values())
    if not (is_map and all(len(each.get("rewards", ())) for each in output.values())):
        raise miles.MilesError(f'The evaluation function gave {output!r:.100}. Return {{name: {{"rewards": [...]}}}}.')
    sets, size = {}, args.n_samples_per_eval_prompt
    for name, results in output.items():
        samples = list(_scored(args, results, size))
        sets[name] = [miles.Group(i // size, samples[i : i + size]) for i in range(0, len(samples), size)]
        if rewards := [sample.reward for sample in samples if sample.reward is not None]:
            REPORTED[f"eval/{name}"] = statistics.fmean(rewards)
    return sets


def _scored(args: Any, results: dict[str, Any], size: int) -> Iterator[miles.Sample]:
    """A function need give only the rewards."""
    given, truncated = list(results.get("samples") or ()), list(results.get("truncated", ()))
    for place, reward in enumerate(results["rewards"]):
        ours = miles.Sample("", row=place // size, index=place % size, prompt_ids=[0], status=miles.Status.COMPLETED)
        if len(given) == len(results["rewards"]) and getattr(theirs := given[place], "tokens", None):
            episode = Episode([replace(theirs, reward=None)], evaluation=True)
            [ours] = to_ours(args, episode, replace(ours, prompt=theirs.prompt), [ROUTE.calls])
        if ours.status is not miles.Status.FAILED:
            ours.status = miles.Status.TRUNCATED if any(truncated[place : place + 1]) else ours.status
            give_reward(ours, score_of(args, reward, evaluation=True))
        yield ours
