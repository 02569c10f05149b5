"""slime's sample, and what its plug-ins return."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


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
        ids, before = [] if tokens is None else list(tokens), self.response_length
        if log_probs is not None and len(log_probs) != len(ids):
            raise ValueError(f"{len(ids)} tokens came with {len(log_probs)} log_probs.")
        known = self.rollout_log_probs or ([] if self.effective_response_length else [0.0] * before)
        added = [0.0] * len(ids) if not trainable else [] if log_probs is None else list(log_probs)
        self.rollout_log_probs = known + added if len(known + added) == before + len(ids) else None
        self.loss_mask = ([1] * before if self.loss_mask is None else self.loss_mask) + [int(trainable)] * len(ids)
        self.tokens = self.tokens + ids
        self.response += text or ""
        self.response_length += len(ids)
        if meta_info and update_terminal_info:
            self.update_from_meta_info(args, meta_info)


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
    """A filter's verdict on a group."""

    keep: bool
    reason: str | None = None
