"""The data that flows from a prompt file, through the engines and the reward, to the trainer."""

import contextlib
import copy
import enum
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from miles.draws import Draws
from miles.image import Image
from miles.secrecy import masked
from miles.stored import Stored

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
Messages = list[dict[str, Any]]

# The fields with an entry for each token of the reply, and their types as arrays.
COLUMNS = {"response_ids": "i", "logprobs": "d", "loss_mask": "b", "weight_versions": "i"}
UNRUNNABLE = "unrunnable"  # The ending of a sample that failed because its task cannot be run.
_NO_TOKENS = ()
_NOT_SAVED = ("draws", "routing", "last_turn", "transcript", "images", "attached")
_SAVED_IF_SET = ("reward_notes", "messages", "tool_schemas", "ending", "episode_counts")


class Status(enum.StrEnum):
    """How far a sample has come."""

    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"  # Ran out of tokens. Scored and trained like a completed sample.
    FAILED = "failed"  # Has no reward, and is left out of training.


class Column(Generic[T]):
    """A field of a sample that has an entry for each token. It reads as a list, and until then may be kept as an array.

    A token takes 17 bytes in arrays and about 96 in lists, and most samples are never read by a plug-in.
    In a large job it may be `Stored` in a depot, and is then fetched when it is first read.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, sample: "Sample", values: Sequence[T]) -> None:
        vars(sample)[self._name] = [] if values is _NO_TOKENS else values

    def __get__(self, sample: "Sample | None", owner: type | None = None) -> list[T]:
        if sample is None:  # The dataclass asks for the default.
            return cast(list[T], _NO_TOKENS)
        held = vars(sample)
        if type(held[self._name]) in (array, Stored):  # All at once, so that they line up while tokens still arrive.
            held |= {name: values.tolist() for name, values in columns_of(sample).items() if type(values) is array}
        return cast(list[T], held[self._name])


@dataclass
class Sample:
    """One reply to one prompt.

    `logprobs`, `loss_mask` and `weight_versions` have one entry for each of `response_ids`.
    Samples of a group with the same `index` are pieces of one trajectory, which counts once.
    """

    prompt: str | Messages
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    source: str | None = None  # The name of its entry in `data.path` or `eval.path`.
    group: int = 0  # Its group's `number`.
    row: int = 0
    epoch: int = 0
    index: int = 0
    prompt_ids: list[int] = field(default_factory=list)
    messages: Messages = field(default_factory=list, compare=False)  # The conversation: the prompt, then each turn.
    tool_schemas: list[dict[str, Any]] = field(default_factory=list, compare=False)  # Those that the prompt offers.
    images: list[Image] = field(default_factory=list)  # Those that its ids have places for, in their order.
    attached: dict[str, Image] = field(default_factory=dict, compare=False)  # What `messages` may show, by mark.
    ending: str | None = None  # Why its episode ended, if it had one.
    episode_counts: dict[str, int] = field(default_factory=dict)  # Of turns and calls, for the whole trajectory.
    transcript: Any = field(default=None, compare=False)  # What `context.turn` keeps until the sample is scored.
    response: str = ""
    response_ids: Column[int] = Column()
    logprobs: Column[float] = Column()
    loss_mask: Column[int] = Column()
    weight_versions: Column[int] = Column()
    status: Status = Status.PENDING
    reward: float | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)
    reward_notes: dict[str, str] = field(default_factory=dict)  # The text that its rewards returned.
    advantage: float | None = None
    error: str | None = None
    penalized: bool = False  # It has its group's worst score: it broke the reward, as `error` tells, or gave up.
    draws: list[Draws] = field(default_factory=list, compare=False)  # Of tokens that were not sampled plainly.
    routing: Any = field(default=None, compare=False)  # The engine's choice of experts, if that is replayed.
    last_turn: str | None = field(default=None, compare=False)  # Set for the reward, and not saved.

    def append_sampled(self, ids: Sequence[int], logprobs: Sequence[float], versions: Sequence[int]) -> None:
        """Adds tokens that the policy sampled. They are trained on."""
        if not len(ids) == len(logprobs) == len(versions):
            raise ValueError(f"{len(ids)} tokens came with {len(logprobs)} logprobs and {len(versions)} versions")
        self.response_ids.extend(ids)
        self.logprobs.extend(logprobs)
        self.weight_versions.extend(versions)
        self.loss_mask.extend([1] * len(ids))

    def append_context(self, ids: Sequence[int]) -> None:
        """Adds tokens that the policy reads but did not write, such as a tool's output. Their version is -1."""
        self.response_ids.extend(ids)
        self.logprobs.extend([0.0] * len(ids))
        self.weight_versions.extend([-1] * len(ids))
        self.loss_mask.extend([0] * len(ids))

    def column(self, name: str) -> "NDArray[Any]":
        """A copy of one of COLUMNS as a NumPy array, which makes no list."""
        import numpy as np  # `import miles` stays quick.

        if type(values := vars(self)[name]) is Stored:
            values = implied_columns(len(values), values.version).get(name) or columns_of(self)[name]
        return np.array(values, None if len(values) else COLUMNS[name])

    def fail(self, error: str) -> None:
        """Leaves the sample out of training."""
        self.status, self.error, self.reward, self.penalized = Status.FAILED, masked(str(error)), None, False


_UNCHANGING = frozenset((type(None), bool, int, float, str, Status))
_SAVED = [each.name for each in fields(Sample) if each.name not in (*_NOT_SAVED, *COLUMNS)]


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
        return min((each for each in map(_oldest_version, self.usable) if each is not None), default=None)


def _oldest_version(sample: Sample) -> int | None:
    if stored := stored_reply(sample):
        return stored.version
    versions = sample.column("weight_versions")
    return int(sampled.min()) if len(sampled := versions[versions >= 0]) else None


def stored_reply(sample: Sample) -> Stored | None:
    """If all of its columns are still in a depot."""
    held = vars(sample)
    reply = held["response_ids"]
    is_whole = type(reply) is Stored and reply is held["logprobs"] is held["loss_mask"] is held["weight_versions"]
    return reply if is_whole and not reply.tokens else None


def columns_of(sample: Sample) -> dict[str, Any]:
    """Its own arrays or lists. Those in a depot are fetched, and stay with it."""
    held = vars(sample)
    if away := [name for name in COLUMNS if type(held[name]) is Stored]:
        ids, logprobs = (reply := held[away[0]]).read()
        found = {"response_ids": ids, "logprobs": logprobs} | implied_columns(len(reply), reply.version)
        held |= {name: found[name] for name in away}
    return {name: held[name] for name in COLUMNS}


def implied_columns(length: int, version: int) -> dict[str, Any]:
    """Those that a depot need not keep, since a reply there is one turn at one version."""
    return {"loss_mask": array("b", [1]) * length, "weight_versions": array("i", [version]) * length}


def reply_length(sample: Sample) -> int:
    """Without making a list."""
    return len(vars(sample)["response_ids"])


def scored_tokens(sample: Sample) -> int:
    if type(mask := vars(sample)["loss_mask"]) is Stored:
        return len(mask)
    return len(mask) - (mask.tobytes() if type(mask) is array and mask.itemsize == 1 else list(mask)).count(0)


def broke_reward(sample: Sample) -> bool:
    """Unlike a reply that made no valid action, this counts as a failure."""
    return sample.penalized and sample.error is not None


def claim_samples(group: Group) -> None:
    for sample in group.samples:
        sample.group = group.number


def pack(sample: Sample) -> None:
    """Turns its lists of tokens into arrays. One that holds something unusual, such as a float in the mask, stays."""
    stored = vars(sample)
    for name, kind in COLUMNS.items():
        with contextlib.suppress(TypeError, OverflowError):
            stored[name] = stored[name] if type(stored[name]) is array else array(kind, stored[name])


def copy_of(sample: Sample) -> Sample:
    """A deep copy, without a call for each of the prompt's ids, or for a field that holds nothing to copy."""
    twin = copy.copy(sample)
    memo = {id(sample): twin, id(sample.prompt_ids): list(sample.prompt_ids)}
    for name, value in vars(sample).items():
        if (kind := type(value)) not in _UNCHANGING:
            vars(twin)[name] = kind() if kind in (list, dict) and not value else copy.deepcopy(value, memo)
    return twin


def sample_fields(sample: Sample) -> dict[str, Any]:
    """What is saved of it beside its columns and draws: no attribute that a plug-in has added, and images by name."""
    stored = vars(sample)
    values = {name: stored[name] for name in _SAVED if name not in _SAVED_IF_SET or stored[name]}
    return values | ({"images": [each.file_name for each in sample.images]} if sample.images else {})


def group_from_json(data: Mapping[str, Any], image_named: Callable[[str], Image] | None = None) -> Group:
    def read(values: Mapping[str, Any]) -> Sample:
        draws = [Draws.of(**each) for each in values.get("draws", ())]
        images = list(map(image_named, values.get("images", ()))) if image_named else []
        return Sample(**{**values, "status": Status(values["status"]), "draws": draws, "images": images})

    group = Group(data["number"], list(map(read, data["samples"])))
    for sample in group.samples:
        pack(sample)
    return group
