"""slime's sample, and what its plug-ins return."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass
class Sample:
    """slime's sample.

    `tokens` has the prompt and the response. `loss_mask` and `rollout_log_probs` cover the response.
    """

    class Status(enum.Enum):
        """How far a sample has come."""

        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    group_index: int | None = None
    index: int | None = None
    rollout_id: int | None = None
    prompt: Any = ""
    tokens: list[int] = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: Any = None
    loss_mask: list[int] | None = None
    rollout_log_probs: list[float] | None = None
    weight_versions: list[str] = field(default_factory=list)
    status: Status = Status.PENDING
    metadata: dict[str, Any] = field(default_factory=dict)
    train_metadata: dict[str, Any] | None = None
    remove_sample: bool = False
    session_id: str | None = None
    multimodal_inputs: dict[str, Any] | None = None  # Pillow's images, under "images".
    multimodal_train_inputs: dict[str, Any] | None = None  # Not read: the trainer makes its pixels from the images.
    non_generation_time: float = 0.0
    custom_rm_path: str | None = None
    generate_function_path: str | None = None

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if not name.startswith("_bridge")}
        return own | {"status": self.status.value}

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Sample":
        sample = Sample()
        vars(sample).update(data, status=Sample.Status(data.get("status", "pending")))
        return sample

    def get_reward_value(self, args: Any) -> Any:
        return self.reward[args.reward_key] if args.reward_key else self.reward

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else sum(self.loss_mask)

    def update_from_meta_info(self, args: Any, meta_info: dict[str, Any]) -> None:
        if "weight_version" in meta_info:
            self.weight_versions.append(meta_info["weight_version"])
        statuses = {"length": self.Status.TRUNCATED, "abort": self.Status.ABORTED, "stop": self.Status.COMPLETED}
        self.status = statuses.get((meta_info.get("finish_reason") or {}).get("type", ""), self.status)

    def append_response_tokens(
        self,
        args: Any = None,
        *,
        tokens: Sequence[int] | None = None,
        log_probs: Sequence[float] | None = None,
        trainable: bool = True,
        meta_info: dict[str, Any] | None = None,
        text: str | None = None,
        update_terminal_info: bool = True,
    ) -> None:
        """Extends the lists in place, because plug-ins keep aliases of them."""
        ids, before = [] if tokens is None else list(tokens), self.response_length
        if log_probs is not None and len(log_probs) != len(ids):
            raise ValueError(f"{len(ids)} tokens came with {len(log_probs)} log_probs.")
        self._extend_log_probs([0.0] * len(ids) if not trainable else log_probs, len(ids))
        if self.loss_mask is None:
            self.loss_mask = [1] * before
        self.loss_mask += [int(trainable)] * len(ids)
        self.tokens += ids
        self.response += text or ""
        self.response_length += len(ids)
        if meta_info and update_terminal_info:
            self.update_from_meta_info(args, meta_info)

    def _extend_log_probs(self, added: Sequence[float] | None, count: int) -> None:
        """They are kept only while every trainable token has one."""
        known = [] if self.rollout_log_probs is None else self.rollout_log_probs
        if not known and not self.effective_response_length:
            known += [0.0] * self.response_length
        known += () if added is None else added
        self.rollout_log_probs = known if len(known) == self.response_length + count else None


@dataclass
class RolloutFnTrainOutput:
    """What a rollout function may return: a batch of groups, with metrics."""

    samples: list[list[Sample]]
    metrics: dict[str, Any] | None = None


@dataclass
class RolloutFnEvalOutput:
    """What an evaluation function may return: each set's results, with metrics."""

    data: dict[str, dict[str, Any]]
    metrics: dict[str, Any] | None = None


@dataclass
class DynamicFilterOutput:
    """A filter's verdict on a group. With `keep_when_insufficient`, it is dropped only while there are spares."""

    keep: bool
    reason: str | None = None
    keep_when_insufficient: bool = False


@dataclass(frozen=True)
class GenerateFnInput:
    """What a generate function of radixark's gets. `state` is the `GenerateState`."""

    state: Any
    sample: Sample
    sampling_params: dict[str, Any]
    evaluation: bool = False

    @property
    def args(self) -> Any:
        return self.state.args


@dataclass(frozen=True)
class GenerateFnOutput:
    """What a generate function of radixark's returns."""

    samples: Sample | list[Sample]


@dataclass(frozen=True)
class RolloutFnConstructorInput:
    """What a rollout function that is a class is built with."""

    args: Any
    data_source: Any


@dataclass(frozen=True)
class RolloutFnInput:
    """What a rollout function that is a class is called with."""

    rollout_id: int
    weight_version: int | None = None
    evaluation: ClassVar[bool]


class RolloutFnTrainInput(RolloutFnInput):
    """Asks for a round's batch."""

    evaluation = False


class RolloutFnEvalInput(RolloutFnInput):
    """Asks for an evaluation."""

    evaluation = True


RolloutFnOutput = RolloutFnTrainOutput | RolloutFnEvalOutput
