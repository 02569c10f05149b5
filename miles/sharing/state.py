"""What the planner knows of a pool's jobs. A device is a number, and a time is in seconds on the pool's clock."""

import enum
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

TRAINER = -1  # In place of an engine's index.

STAY_SWITCHES = 10
_LEAST_STAY_S = 2.0
_LINGER_SWITCHES = (1, 0.5, 2, 4, STAY_SWITCHES)


class Priority(enum.IntEnum):
    """What devices are wanted for. The lowest number is served first."""

    START = 0  # An engine's launch, or the loading of a model.
    TRAIN = 1
    GENERATE = 2


class Hold(enum.Enum):
    """How a trainer or an engine holds its devices."""

    NONE = enum.auto()
    FIXED = enum.auto()  # Starting or training, and never preempted.
    SERVING = enum.auto()
    LEAVING = enum.auto()  # Told to give its devices back, and not yet confirmed to have freed them.


@dataclass(eq=False, slots=True)
class Unit:
    """A job's trainer or one of its engines, which has all of its devices or none."""

    job: str
    index: int
    devices: tuple[int, ...]
    hold: Hold = Hold.NONE
    since: float = 0.0
    asked: Priority | None = None
    asked_at: float = 0.0
    is_running: bool = False  # An engine whose processes are up, so that it can be woken.
    idle_since: float | None = None
    is_protected: bool = False  # The turn of a job that was starving.


@dataclass(eq=False)
class JobState:
    """One job, as the planner sees it.

    `remaining` groups are missing from its batch, and `active` groups have a request waiting or in flight.

    `switch_s` is what it takes to put one of its engines to sleep and wake it again. An idle engine is safe from other
    jobs' generation for `linger_s`. `pauses` are the job's last spells without any request.
    """

    name: str
    trainer: Unit
    engines: list[Unit]
    remaining: int = 0
    active: int = 0
    switch_s: float = 0.0
    linger_s: float = 0.0
    waiting_since: float | None = None
    paused_since: float | None = None
    pauses: deque[float] = field(default_factory=lambda: deque(maxlen=32))

    @property
    def units(self) -> list[Unit]:
        return [self.trainer, *self.engines]

    @property
    def work(self) -> int:
        """An evaluation, and generation that runs ahead of training, have requests and no batch."""
        return max(self.remaining, self.active, 1)

    @property
    def stay_s(self) -> float:
        """How long a busy engine is safe from other jobs' generation, so that switching takes a tenth at most."""
        return max(_LEAST_STAY_S, STAY_SWITCHES * self.switch_s)

    def unit(self, index: int) -> Unit:
        return self.trainer if index == TRAINER else self.engines[index]


def best_linger_s(pauses: Sequence[float], switch_s: float) -> float:
    """The wait before lending that would have freed the most time in these pauses. A loan costs two switches."""

    def freed_s(linger_s: float) -> float:
        return sum(pause - linger_s - 2 * switch_s for pause in pauses if pause > linger_s)

    return max((count * switch_s for count in _LINGER_SWITCHES), key=freed_s)
