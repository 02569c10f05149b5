"""The data that flows from a prompt file, through the engines and the reward, to the trainer."""

import enum
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

Messages = list[dict[str, Any]]


class Status(enum.StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"  # Ran out of tokens. Scored and trained like a completed sample.
    FAILED = "failed"  # Has no reward, and is left out of training.


class _Routed:
    """The engine's choice of experts is large. A slot keeps it out of `vars` and `asdict`, and so out of all files."""

    __slots__ = ("routing",)
    routing: Any

    def __post_init__(self) -> None:
        self.routing = None


@dataclass
class Sample(_Routed):
    """One reply to one prompt.

    `logprobs`, `loss_mask` and `weight_versions` have one entry for each of `response_ids`.
    Samples of a group with the same `index` are pieces of one trajectory, which counts once.
    """

    prompt: str | Messages
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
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
    group: int = 0  # Its group's `number`.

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
        self.status, self.error, self.reward = Status.FAILED, error, None


@dataclass
class Group:
    """The samples of one prompt. `number` is the prompt's place in the run's order, from 0."""

    number: int
    samples: list[Sample]

    def __post_init__(self) -> None:
        self.claim_samples()

    def claim_samples(self) -> None:
        for sample in self.samples:
            sample.group = self.number

    @property
    def usable(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.status is not Status.FAILED]

    @property
    def oldest_version(self) -> int | None:
        """The oldest weights that any trainable token was sampled from."""
        return min((v for sample in self.usable for v in sample.weight_versions if v >= 0), default=None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Group":
        return cls(data["number"], [Sample(**s | {"status": Status(s["status"])}) for s in data["samples"]])
