"""One Megatron rank: its model, optimizer and checkpoints. Import it only after `open_device`."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from miles.devices.runtime import Device
from miles.errors import MilesError
from miles.trainer.batch import RankBatch
from miles.trainer.checkpoint import Checkpointer
from miles.trainer.export import plan_files, write_folder
from miles.trainer.network import Network
from miles.trainer.optimizer import Optimizer
from miles.trainer.shards import read_weights
from miles.trainer.spec import TrainerSpec
from miles.trainer.step import forward_backward

_MAX_SKIPS = 3


class Rank:
    def __init__(self, spec: TrainerSpec, device: Device, checkpoint: Path | None, weights_only: bool) -> None:
        self._spec, self._device = spec, device
        self.network = Network(spec, device)
        self.checkpoints = Checkpointer(spec.model)
        if checkpoint is None:
            read_weights(spec.model, self.network.shards, self.network.parameters)
        else:
            self.checkpoints.load_weights(checkpoint, self.network)
        self.optimizer = Optimizer(self.network.module, spec)
        self._skips = 0
        if checkpoint is not None and not weights_only:
            self._skips = self.checkpoints.load_training_state(checkpoint, self.network, self.optimizer)["skips"]
        device.empty_cache()

    def train(self, batch: RankBatch) -> dict[str, float]:
        self.optimizer.zero_grad()
        metrics = forward_backward(self.optimizer.ddp, batch, self._spec, self._device)
        lr = self.optimizer.lr
        norm = self.optimizer.step()
        self._skips = 0 if math.isfinite(norm) else self._skips + 1
        if self._skips >= _MAX_SKIPS:
            raise MilesError(
                f"The gradient was not finite in {_MAX_SKIPS} steps in a row. None of them changed the weights. "
                "Check the rewards and the model's weights, or lower optim.lr and start from an earlier checkpoint."
            )
        return metrics | {
            "train/grad_norm": norm,
            "train/lr": lr,
            "train/computed_tokens": batch.computed_tokens,
            "train/skipped": int(self._skips > 0),
        }

    def save(self, folder: Path, background: bool) -> None:
        self.checkpoints.save(folder, self.network, self.optimizer, {"skips": self._skips}, copy=background)
        if not background:
            self.checkpoints.finish(block=True)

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
