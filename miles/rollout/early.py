"""Which of a step's groups the trainer gets before the batch is whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from miles.rollout.dispatcher import Dispatcher
from miles.sample import Group, reply_length

_FIRST_PART_SHARE = 4


@dataclass(frozen=True)
class EarlyStart:
    """How a batch is cut into parts. Each but the last has at least so many groups and so many tokens.

    The first parts may have fewer tokens. Small parts train less efficiently, but the trainer has nothing else to do.
    """

    is_repeatable: bool
    least_groups: int
    least_tokens: int
    first_groups: int  # With so many finished, the engines that stay awake can take over from the others.


class EarlyParts:
    """One step's parts. They hold only groups that are sure to be in its batch, and never all of those.

    A sum of gradients rounds by its order. Repeatable parts therefore follow the length of each group's longest reply,
    which is about the order in which groups end, and which timing does not change. They also wait until the trainer's
    devices are idle, since a request that moved to another engine would round differently.
    """

    def __init__(self, rule: EarlyStart, dispatcher: Dispatcher, step: int, is_idle: Callable[[], bool]) -> None:
        self._rule, self._dispatcher, self._step, self._is_idle = rule, dispatcher, step, is_idle
        self._taken: set[int] = set()
        self._taken_tokens = 0
        dispatcher.open_gate(step - 1)
        # Which dropped group a later one replaces depends on timing.
        self._first = {group.number for part in dispatcher.first_in_line(step) for group in part}

    def take(self, batch: Sequence[Group] | None) -> list[Group]:
        """The next part, if there is one yet. `batch` is None until it is whole."""
        finished, running = self._dispatcher.first_in_line(self._step) if batch is None else (batch, ())
        ready = [group for group in finished if group.number not in self._taken]
        if self._rule.is_repeatable:
            may_begin = batch is not None or self._is_idle()
            part = self._in_order(ready, running) if may_begin else []
        else:
            may_begin = batch is None and len(self._taken) + len(ready) >= self._rule.first_groups
            part = ready if may_begin and self._fewest(ready) else []
        if len(self._taken) + len(part) >= self._dispatcher.pace.groups_per_step:
            return []
        self._taken.update(group.number for group in part)
        self._taken_tokens += sum(map(_tokens, part))
        return part

    def _in_order(self, ready: Sequence[Group], running: Sequence[Group]) -> list[Group]:
        """A running group only grows, so it comes after those that it has passed."""
        passed = min((_place(group) for group in running if group.number in self._first), default=None)
        settled = [group for group in ready if group.number in self._first and not (passed and passed < _place(group))]
        return self._fewest(sorted(settled, key=_place))

    def _fewest(self, groups: list[Group]) -> list[Group]:
        """The first of them that are enough for a part, or none."""
        usual, tokens = self._rule.least_tokens, 0
        least = min(usual, max(usual // _FIRST_PART_SHARE, self._taken_tokens))
        for count, group in enumerate(groups, 1):
            tokens += _tokens(group)
            if count >= self._rule.least_groups and tokens >= least:
                return groups[:count]
        return []


def _tokens(group: Group) -> int:
    return len(group.samples[0].prompt_ids) + sum(map(reply_length, group.usable))


def _place(group: Group) -> tuple[int, int]:
    return max(map(reply_length, group.samples)), group.number
