"""The data that flows from a prompt file, through the engines and the reward, to the trainer."""

import contextlib
import copy
import enum
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from miles.draws import Draws
from miles.secrecy import masked

Messages = list[dict[str, Any]]

# The fields with an entry for each token of the reply, and their types as arrays.
COLUMNS = {"response_ids": "i", "logprobs": "d", "loss_mask": "b", "weight_versions": "i"}


class Status(enum.StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"  # Ran out of tokens. Scored and trained like a completed sample.
    FAILED = "failed"  # Has no reward, and is left out of training.


class _Bulk:
    """What is large, in slots, which are no fields: the engine's choice of experts, and the columns as arrays.

    A token takes 17 bytes in arrays and about 96 in lists. So a column becomes a list only when its attribute is read,
    as a plug-in does. Code that every sample passes through reads `column` instead.
    """

    __slots__ = ("_packed", "routing")
    _packed: Mapping[str, "array[Any]"]
    routing: Any

    def __post_init__(self) -> None:
        self._packed, self.routing = {}, None

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in COLUMNS or name not in self._packed:
                raise AttributeError(f"'Sample' object has no attribute '{name}'", name=name, obj=self)
            for each, values in self._packed.items():  # All of them, so that they line up while tokens still arrive.
                vars(self).setdefault(each, values.tolist())
            self._packed = {}
            return vars(self)[name]


@dataclass
class Sample(_Bulk):
    """One reply to one prompt.

    `logprobs`, `loss_mask` and `weight_versions` have one entry for each of `response_ids`.
    Samples of a group with the same `index` are pieces of one trajectory, which counts once.
    """

    prompt: str | Messages
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    group: int = 0  # Its group's `number`.
    row: int = 0
    epoch: int = 0
    index: int = 0
    prompt_ids: list[int] = field(default_factory=list)
    response: str = ""
    response_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    status: Status = Status.PENDING
    reward: float | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)
    advantage: float | None = None
    error: str | None = None
    penalized: bool = False  # The reply broke the reward, as `error` tells, and has the worst score for that.
    draws: list[Draws] = field(default_factory=list, compare=False)  # Of tokens that were not sampled plainly.
    last_turn: str | None = field(default=None, compare=False)  # Set for the reward, and not saved.

    def append_sampled(self, ids: Sequence[int], logprobs: Sequence[float], versions: Sequence[int]) -> None:
        """Adds tokens that the policy sampled. They are trained on."""
        if not len(ids) == len(logprobs) == len(versions):
            raise ValueError(f"{len(ids)} tokens came with {len(logprobs)} logprobs and {len(versions)} versions")
        self.response_ids += ids
        self.logprobs += logprobs
        self.weight_versions += versions
        self.loss_mask += [1] * len(ids)

    def append_context(self, ids: Sequence[int]) -> None:
        """Adds tokens that the policy reads but did not write, such as a tool's output. Their version is -1."""
        self.response_ids += ids
        self.logprobs += [0.0] * len(ids)
        self.weight_versions += [-1] * len(ids)
        self.loss_mask += [0] * len(ids)

    def fail(self, error: str) -> None:
        self.status, self.error, self.reward, self.penalized = Status.FAILED, masked(str(error)), None, False


@dataclass
class Group:
    """The samples of one prompt. `number` is the prompt's place in the run's order, from 0."""

    number: int
    samples: list[Sample]

    def __post_init__(self) -> None:
        claim_samples(self)

    @property
    def usable(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.status is not Status.FAILED]

    @property
    def oldest_version(self) -> int | None:
        """The oldest weights that any trainable token was sampled from."""
        import numpy as np  # `import miles` stays quick.

        columns = (np.array(column(sample, "weight_versions"), np.int32) for sample in self.usable)
        return min((int(sampled.min()) for each in columns if len(sampled := each[each >= 0])), default=None)


def claim_samples(group: Group) -> None:
    for sample in group.samples:
        sample.group = group.number


def column(sample: Sample, name: str) -> Sequence[Any]:
    """One of COLUMNS as it is kept, to be read: an array or a list."""
    return vars(sample)[name] if name in vars(sample) else sample._packed[name]


def hold(sample: Sample, **arrays: "array[Any]") -> None:
    """Makes these arrays the sample's columns. They are not copied, so they may go on growing."""
    sample._packed = {**sample._packed, **arrays}
    for name in arrays:
        vars(sample).pop(name, None)


def pack(sample: Sample) -> None:
    """A list in which a plug-in has put something unusual, such as a float in the mask, stays a list."""
    for name in COLUMNS.keys() & vars(sample).keys():
        with contextlib.suppress(TypeError, OverflowError):
            hold(sample, **{name: array(COLUMNS[name], vars(sample)[name])})


def copy_of(sample: Sample) -> Sample:
    """A deep copy, without a call for each of the prompt's ids."""
    return copy.deepcopy(sample, {id(sample.prompt_ids): list(sample.prompt_ids)})


def sample_to_json(sample: Sample) -> dict[str, Any]:
    """Its fields, and no attribute that a plug-in has added. The columns are copies."""
    names = (each.name for each in fields(Sample) if each.name not in ("draws", "last_turn"))
    values = {name: list(column(sample, name)) if name in COLUMNS else getattr(sample, name) for name in names}
    return values | ({"draws": [each.to_json() for each in sample.draws]} if sample.draws else {})


def group_from_json(data: Mapping[str, Any]) -> Group:
    def read(values: Mapping[str, Any]) -> Sample:
        draws = [Draws.of(**each) for each in values.get("draws", ())]
        return Sample(**{**values, "status": Status(values["status"]), "draws": draws})

    group = Group(data["number"], list(map(read, data["samples"])))
    for sample in group.samples:
        pack(sample)
    return group
