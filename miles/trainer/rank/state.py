"""One Megatron rank: its models, optimizers and checkpoints. Import it only after `open_device`."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from miles.devices.runtime import Device
from miles.errors import MilesError
from miles.plugins import share_config
from miles.trainer.batch import RankBatch
from miles.trainer.export import plan_files, write_folder
from miles.trainer.rank.loss import PolicyLoss
from miles.trainer.rank.models import Models
from miles.trainer.rank.step import train_step
from miles.trainer.spec import TrainerSpec

_MAX_SKIPS = 3


class Rank:
    def __init__(self, spec: TrainerSpec, device: Device, checkpoint: Path | None, weights_only: bool) -> None:
        share_config(spec.run_config)
        self._spec, self._loss = spec, PolicyLoss(spec.algorithm)
        self.models = Models(spec, device, checkpoint, weights_only)
        self.network = self.models.policy.network
        self._skips = self.models.counters.get("skips", 0)
        self._steps_before = 0
        device.empty_cache()

    @property
    def is_untouched(self) -> bool:
        """Whether the last `train` ended before its first update. The policy is updated before the critic."""
        return self.models.policy.optimizer.steps_begun == self._steps_before

    def train(self, batch: RankBatch) -> dict[str, float]:
        self._steps_before = self.models.policy.optimizer.steps_begun
        metrics = train_step(self.models, self._loss, batch)
        is_finite = math.isfinite(metrics["train/grad_norm"] + metrics.get("critic/grad_norm", 0.0))
        self._skips = 0 if is_finite else self._skips + 1
        if self._skips >= _MAX_SKIPS:
            raise MilesError(
                f"The gradient was not finite in {_MAX_SKIPS} steps in a row. Those updates were skipped. "
                "Check the rewards and the model's weights, or lower optim.lr and start from an earlier checkpoint."
            )
        return metrics | batch.metrics | {"train/skipped": int(self._skips > 0)}

    def save(self, folder: Path, background: bool) -> None:
        self.models.save(folder, {"skips": self._skips}, copy=background)
        if not background:
            self.models.finish_save(block=True)

    def export(self, folder: Path) -> None:
        model, dtype = self._spec.model, self._spec.dtype
        if dist.get_rank() == 0:
            write_folder(model, dtype, folder, lambda tensors: self._gather_singly(list(tensors), tensors))
        else:
            self._gather_singly([name for names in plan_files(model, dtype).values() for name in names], None)

    def _gather_singly(self, names: Sequence[str], outs: dict[str, Tensor] | None) -> None:
        """The device then needs room for one tensor, not for a whole file."""
        for name in names:
            self.network.gather([name], None if outs is None else [outs[name]])
