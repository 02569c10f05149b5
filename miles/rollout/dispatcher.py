"""Keeps groups in flight across steps, and accounts for each of them. Sync mode is the same, with a lag of 0."""

import asyncio
import copy
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from miles.errors import MilesError
from miles.rollout.ledger import TALLY, Outcome, ledger_entry
from miles.rollout.pacing import Pace
from miles.rollout.saving import restore_group, save_group, saved_empty
from miles.rollout.summary import tally
from miles.sample import Group, Status

_CLEAN_UP_S = 30.0

K = TypeVar("K")


class _ByVersion(Generic[K]):
    """Oldest versions, with a running count of each, so that a group's end costs no pass over all the others."""

    def __init__(self) -> None:
        self.of: dict[K, int] = {}
        self.counts: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self.of)

    def add(self, key: K, version: int) -> None:
        self.of[key] = version
        self.counts[version] += 1

    def discard(self, key: K) -> None:
        if key in self.of:
            self.counts -= Counter([self.of.pop(key)])


class Dispatcher:
    """Starts groups as the pace allows, and keeps them until a step takes them or they are dropped.

    Every group that the cursor has passed is in the ledger, or in exactly one of `waiting`, `lent` and `finished`.
    `play` generates and scores what a group still lacks. `keep` is the filter.
    """

    def __init__(
        self,
        pace: Pace,
        make_group: Callable[[int], Group],
        play: Callable[[Group], Awaitable[None]],
        keep: Callable[[Group], bool],
        max_dropped: int,
    ) -> None:
        self.pace = pace
        self._entries: list[dict[str, Any]] = []  # Since the last batch. A checkpoint has them, so none is lost.
        self._taken: list[dict[str, Any]] = []  # Those of the last batch, which may yet fail to be trained.
        self._make_group, self.play, self._keep, self._max_dropped = make_group, play, keep, max_dropped
        self.cursor = 0  # The number of the next new group.
        self._step = 1  # The one whose batch is taken next.
        self._served = -1  # The version that the gate was last opened for.
        self._waiting: list[Group] = []  # Unfinished in a checkpoint, and not yet started again.
        self._lent: dict[int, Group] = {}  # In flight, here or in a plug-in's rollout function.
        self._running: _ByVersion[asyncio.Task[None]] = _ByVersion()  # As old as the version served at its start.
        self._numbers: dict[asyncio.Task[None], int] = {}  # Of the running groups.
        self._finished: dict[int, Group] = {}
        self._versions: _ByVersion[int] = _ByVersion()  # Of the finished groups, by number.
        self._dropped_in_a_row = 0
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    def lend(self) -> Group:
        if self._waiting:
            group = self._waiting.pop(0)
        else:
            group = self._make_group(self.cursor)
            self.cursor += 1
        self._lent[group.number] = group
        return group

    def settle(self, group: Group, outcome: Outcome) -> None:
        if self._lent.pop(group.number, None) is None and self._finished.pop(group.number, None) is None:
            raise MilesError(f"Group {group.number} was trained or discarded before, or never came from the context.")
        self._versions.discard(group.number)
        self._entries.append(ledger_entry(group, outcome) | {TALLY: tally(group)})
        if outcome is Outcome.TRAINED:
            self._dropped_in_a_row = 0
        elif outcome is not Outcome.STALE:
            self._dropped_in_a_row += 1
            if self._dropped_in_a_row >= self._max_dropped:
                raise MilesError(_nothing_passes(group, self._dropped_in_a_row))

    def commit(self, step: int, groups: Sequence[Group]) -> None:
        """Until this, a batch's groups count as unfinished work, and a checkpoint would keep them."""
        for group in groups:
            self.settle(group, Outcome.TRAINED if group.usable else Outcome.FAILED)
        self._step = step + 1

    def take_entries(self) -> list[dict[str, Any]]:
        self._taken, self._entries = self._entries, []
        return self._taken

    def take_back(self, step: int) -> None:
        """Once closed, for the checkpoint of a run that ends after `step`.

        Groups of a batch that was not trained start again. So do those with failures, which the end may have caused.
        """
        entries = self._taken * (self._step > step + 1) + self._entries
        again = {entry["group"] for entry in entries if entry["outcome"] in (Outcome.TRAINED, Outcome.FAILED)}
        for groups in (self._lent, self._finished):
            for number in [number for number, group in groups.items() if len(group.usable) < len(group.samples)]:
                again.add(groups.pop(number).number)
        self._entries, self._step = [entry for entry in entries if entry["group"] not in again], step + 1
        self._waiting += map(self._make_group, again)

    def open_gate(self, served_version: int) -> None:
        self._served = served_version
        self._fill()

    def acceptable(self, step: int) -> int:
        """How many of the finished groups a step may take so far."""
        if self._failure:
            raise self._failure
        if stale := {version for version in self._versions.counts if self.pace.last_step(version) < step}:
            for number in [number for number, version in self._versions.of.items() if version in stale]:
                self.settle(self._finished[number], Outcome.STALE)
        self._fill()
        return self.pace.acceptable(step, self._versions.counts, self._running.counts)

    def oldest_finished(self, count: int) -> list[Group]:
        numbers = sorted(self._finished, key=lambda number: (self._versions.of[number], number))
        return [self._finished[number] for number in numbers[:count]]

    def first_in_line(self, step: int) -> tuple[list[Group], list[Group]]:
        """The finished and the running groups that no other can keep out of a step's batch, in sync mode."""
        line = [
            (version, number) for number, version in self._versions.of.items() if self.pace.last_step(version) >= step
        ]
        # One that started long ago may still be fresh, if it had no token then.
        line += [(version, self._numbers[task]) for task, version in self._running.of.items()]
        numbers = [number for _, number in sorted(line)[: self.pace.groups_per_step]]
        finished = [self._finished[number] for number in numbers if number in self._finished]
        return finished, [self._lent[number] for number in numbers if number not in self._finished]

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def close(self) -> None:
        """Cancels and awaits what is in flight. Those groups stay unfinished, and keep their tokens."""
        self._served, tasks = -1, list(self._running.of)
        for task in tasks:
            task.cancel()
        if tasks:  # A plug-in that swallows its cancellation must not hold up the checkpoint.
            await asyncio.wait(tasks, timeout=_CLEAN_UP_S)

    def state(self) -> dict[str, Any]:
        unfinished = sorted([*self._waiting, *self._lent.values()], key=lambda group: group.number)
        save = save_group if self._carries_over else saved_empty
        return {
            "cursor": self.cursor,
            "step": self._step,
            "unfinished": list(map(save, unfinished)),
            "finished": list(map(save, self._finished.values())),
            "unwritten": list(self._entries),
        }

    def restore(self, state: dict[str, Any], *, afresh: bool = False) -> None:
        """`afresh` is for a run that has changed: nothing that was generated, scored or dropped before counts."""
        self.cursor, self._step = state["cursor"], state["step"]
        self._entries, self._versions = [] if afresh else list(state["unwritten"]), _ByVersion()
        numbers = [group["number"] for group in state["unfinished"] + state["finished"]]
        numbers += [entry["group"] for entry in state["unwritten"] if afresh]
        goes_on = not afresh and self._carries_over
        unfinished, self._finished = (
            {group.number: group for group in map(restore_group, state[name] if goes_on else []) if group}
            for name in ("unfinished", "finished")
        )
        self._waiting = [
            _with_its_record(unfinished.get(number), self._make_group(number))
            for number in sorted(set(numbers) - self._finished.keys())
        ]
        for group in self._finished.values():
            version = group.oldest_version
            self._versions.add(group.number, self._step - 1 if version is None else version)

    @property
    def _carries_over(self) -> bool:
        """A plain sync step is generated again whole: in other batches, the engine's sums would round differently."""
        return bool(self.pace.lag or self.pace.over_sampling)

    def _oldest(self, group: Group) -> int:
        version = group.oldest_version
        return max(self._served, 0) if version is None else version

    def _fill(self) -> None:
        trained = (self._step - 1) * self.pace.groups_per_step
        while self._served >= 0 and not self._failure:
            if trained + len(self._finished) + len(self._running) >= self.pace.slots(self._served):
                return
            group = self.lend()
            task = asyncio.ensure_future(self.play(group))
            self._running.add(task, self._oldest(group))
            self._numbers[task] = group.number
            task.add_done_callback(functools.partial(self._on_done, group))

    def _on_done(self, group: Group, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        del self._numbers[task]
        self._changed.set()
        if task.cancelled() and self._served < 0:
            return
        try:
            task.result()
            if not group.usable:
                self.settle(group, Outcome.FAILED)
            elif not self._keep(group):
                self.settle(group, Outcome.FILTERED)
            else:
                self._finished[group.number] = self._lent.pop(group.number)
                self._versions.add(group.number, self._oldest(group))
                self._dropped_in_a_row = 0
            self._fill()
        except Exception as error:
            self._failure = self._failure or error
        except asyncio.CancelledError as error:
            self._failure = self._failure or RuntimeError("A plug-in let a cancellation of its own escape.")
            self._failure.__cause__ = error


def _with_its_record(saved: Group | None, fresh: Group) -> Group:
    """A label or metadata that no plug-in has seen yet comes from the data, where a task's folder may have moved."""
    first = fresh.samples[0]
    for sample in saved.samples if saved else ():
        if sample.status is Status.PENDING and sample.prompt_ids == first.prompt_ids:
            sample.label, sample.metadata = copy.deepcopy((first.label, first.metadata))
    return saved or fresh


def _nothing_passes(group: Group, count: int) -> str:
    sample = group.samples[0]
    start = f"{count} groups in a row were dropped, which is rollout.max_dropped_groups."
    if not group.usable:
        return f"{start} The last one failed:\n{sample.error}"
    scores = [{"reward": s.reward, **s.reward_parts} if s.reward_parts else s.reward for s in group.usable]
    return (
        f"{start} The filter refused the last one, with rewards {scores} and replies "
        f"such as {sample.response[:200]!r}. Check the reward and rollout.filter, or use prompts of another difficulty."
    )
