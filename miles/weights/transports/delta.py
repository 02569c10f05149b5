"""A broadcast of only the elements that have changed since the version that the engine holds."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from miles.config.schema import WeightsConfig
from miles.engine.launch import normalized
from miles.trainer.group import RankGroup
from miles.weights.buckets import Bucket
from miles.weights.delivery import Delivery
from miles.weights.sender import SendingWorker
from miles.weights.transports.base import Staged
from miles.weights.transports.broadcast import Broadcast

# SGLang 0.5.23's options with which it may quantize or reorder what it has loaded, or load it into a second model.
_ALTERING = ("quantiz", "modelopt_", "torchao_", "moe_runner_", "moe_a2a_", "enable_eplb", "speculative_")


class Delta(Broadcast):
    """A bucket still goes whole to an engine that lacks the version before, and if too much of it has changed."""

    name, can_patch = "delta", True

    def send(self, ranks: RankGroup[SendingWorker], index: int) -> Sequence[Awaitable[None]]:
        return [ranks.one(self.senders[0], SendingWorker.send, index, self._group, as_delta=self.patches)]

    async def receive(self, delivery: Delivery, bucket: Bucket, staged: Staged) -> None:
        is_delta = self.patches and staged.delta_bytes
        await super().receive(delivery, bucket.as_delta(staged.delta_bytes) if is_delta else bucket, staged)


def why_no_delta(config: WeightsConfig, engine_args: Mapping[str, Any], sends_adapter: bool) -> str:
    """Nothing, if the engines hold the very weights that they are sent, where a delta can find them."""
    if sends_adapter:
        return "the engines get the adapter alone, all of which changes"
    if not config.verify_every:
        return "with weights.verify_every=0, nothing proves that the engines hold what a delta builds on"
    altering = [name for name, value in normalized(dict(engine_args)).items() if value and name.startswith(_ALTERING)]
    return f"engine.args.{altering[0]} may alter the weights that an engine has loaded" if altering else ""
