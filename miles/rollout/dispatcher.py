"""Keeps groups in flight across steps, and accounts for each of them. Sync mode is the same, with a lag of 0."""

import asyncio
import copy
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from miles.errors import MilesError
from miles.rollout.ledger import Ledger, Outcome
from miles.rollout.pacing import Pace
from miles.sample import Group, Status

_CLEAN_UP_S = 30.0


class Dispatcher:
    """Every group that the cursor has passed is in the ledger, or in exactly one of `waiting`, `lent` and `finished`.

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
        self.pace, self.ledger = pace, Ledger()
        self._make_group, self.play, self._keep, self._max_dropped = make_group, play, keep, max_dropped
        self._cursor = 0
        self._step = 1  # The one whose batch is taken next.
        self._served = -1  # The version that the gate was last opened for.
        self._waiting: list[Group] = []  # Unfinished in a checkpoint, and not yet started again.
        self._lent: dict[int, Group] = {}  # In flight, here or in a plug-in's rollout function.
        self._running: dict[asyncio.Task[None], tuple[Group, int]] = {}  # With the version served at its start.
        self._finished: dict[int, Group] = {}
        self._dropped_in_a_row = 0
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    def lend(self) -> Group:
        if self._waiting:
            group = self._waiting.pop(0)
        else:
            group = self._make_group(self._cursor)
            self._cursor += 1
        self._lent[group.number] = group
        return group

    def settle(self, group: Group, outcome: Outcome) -> None:
        if self._lent.pop(group.number, None) is None and self._finished.pop(group.number, None) is None:
            raise MilesError(f"Group {group.number} was trained or discarded before, or never came from the context.")
        self.ledger.settle(group, outcome)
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

    def open_gate(self, served_version: int) -> None:
        self._served = served_version
        self._fill()

    def acceptable(self, step: int) -> list[Group]:
        """The finished groups that a step may take so far, oldest first."""
        if self._failure:
            raise self._failure
        for group in list(self._finished.values()):
            if self.pace.last_step(self._oldest(group)) < step:
                self.settle(group, Outcome.STALE)
        self._fill()
        finished = sorted(self._finished.values(), key=lambda group: (self._oldest(group), group.number))
        running = [version for _, version in self._running.values()]
        return finished[: self.pace.acceptable(step, list(map(self._oldest, finished)), running)]

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def close(self) -> None:
        """Cancels and awaits what is in flight. Those groups stay unfinished, and keep their tokens."""
        self._served, tasks = -1, list(self._running)
        for task in tasks:
            task.cancel()
        if tasks:  # A plug-in that swallows its cancellation must not hold up the checkpoint.
            await asyncio.wait(tasks, timeout=_CLEAN_UP_S)

    def state(self) -> dict[str, Any]:
        unfinished = sorted([*self._waiting, *self._lent.values()], key=lambda group: group.number)
        return {
            "cursor": self._cursor,
            "step": self._step,
            "unfinished": [group.to_json() for group in unfinished],
            "finished": [group.to_json() for group in self._finished.values()],
            "totals": dict(self.ledger.totals),
            "unwritten": list(self.ledger.unwritten),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._cursor, self._step = state["cursor"], state["step"]
        self._waiting = [Group.from_json(group) for group in state["unfinished"]]
        self._finished = {group["number"]: Group.from_json(group) for group in state["finished"]}
        if not (self.pace.lag or self.pace.over_sampling):
            # A sync step is generated again whole: in other batches, the engine's sums would round differently.
            numbers = sorted([*(group.number for group in self._waiting), *self._finished])
            self._waiting, self._finished = [self._make_group(number) for number in numbers], {}
        for group in self._waiting:  # JSON does not keep every type that a reward may read.
            fresh = self._make_group(group.number).samples[0]
            for sample in group.samples:
                if sample.status is Status.PENDING and sample.prompt_ids == fresh.prompt_ids:
                    sample.label, sample.metadata = copy.deepcopy((fresh.label, fresh.metadata))
        self.ledger = Ledger(Counter(state["totals"]), list(state["unwritten"]))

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
            self._running[task] = group, self._oldest(group)
            task.add_done_callback(functools.partial(self._on_done, group))

    def _on_done(self, group: Group, task: asyncio.Task[None]) -> None:
        del self._running[task]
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
                self._dropped_in_a_row = 0
            self._fill()
        except Exception as error:
            self._failure = self._failure or error
        except asyncio.CancelledError as error:
            self._failure = self._failure or RuntimeError("A plug-in let a cancellation of its own escape.")
            self._failure.__cause__ = error


def _nothing_passes(group: Group, count: int) -> str:
    sample = group.samples[0]
    start = f"{count} groups in a row were dropped, which is rollout.max_dropped_groups."
    if not group.usable:
        return f"{start} The last one failed:\n{sample.error}"
    return (
        f"{start} The filter refused the last one, with rewards {[each.reward for each in group.usable]} and replies "
        f"such as {sample.response[:200]!r}. Check the reward and rollout.filter, or use prompts of another difficulty."
    )
