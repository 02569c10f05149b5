"""The models on a rank: the policy, and those that the algorithm adds. All have the policy's layout."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from miles.algorithms.catalog import algorithm_of, has_reference
from miles.config.training import AlgorithmConfig
from miles.devices.runtime import Device
from miles.models import ModelSpec
from miles.trainer.export import check_checkpoint
from miles.trainer.layout import layout_for
from miles.trainer.rank.checkpoint import Checkpointer, load_training_state, load_weights
from miles.trainer.rank.network import VALUE_HEAD, Network
from miles.trainer.rank.optimizer import Optimizer
from miles.trainer.rank.shards import read_weights
from miles.trainer.spec import TrainerSpec

# Folders within the policy's checkpoint.
_CRITIC, _REFERENCE = "critic", "reference"


@dataclass(frozen=True)
class Learner:
    network: Network
    optimizer: Optimizer


class Models:
    """With `weights_only`, the checkpoint is where a new run starts. `counters` are those that were saved with it."""

    def __init__(self, spec: TrainerSpec, device: Device, checkpoint: Path | None, weights_only: bool) -> None:
        self._spec, self._device = spec, device
        resumed = None if weights_only else checkpoint
        if checkpoint:
            check_checkpoint(checkpoint, spec.model)
        network = _filled(Network(spec, device), checkpoint)
        self.policy = Learner(network, Optimizer(network.module, spec))
        self.critic = self._critic(checkpoint, resumed) if algorithm_of(spec.algorithm).critic else None
        self.teacher = self._frozen(spec.teacher, None) if spec.teacher else None
        self.reference = None
        self._writers = {"": Checkpointer()} | ({_CRITIC: Checkpointer()} if self.critic else {})
        if has_reference(spec.algorithm):
            start = _saved(resumed, _REFERENCE) if resumed else checkpoint
            self.reference = self._frozen(spec.model, start)
            if start:  # A fork starts from weights that its parent run may prune, so its checkpoints carry them.
                self._writers[_REFERENCE] = Checkpointer()
        self.counters = load_training_state(resumed, network, self.policy.optimizer) if resumed else {}
        if self.critic:
            self.critic.optimizer.follow_schedule(self.policy.optimizer)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [learner.optimizer for learner in (self.policy, self.critic) if learner]

    def parameters(self) -> list[Tensor]:
        networks = self.policy.network, self.critic.network if self.critic else None, self.reference, self.teacher
        return [parameter for network in networks if network for parameter in network.parameters.values()]

    def save(self, folder: Path, counters: dict[str, int], copy: bool) -> None:
        """As `Checkpointer.save`."""
        self._writers[""].save(folder, self.policy.network, self.policy.optimizer, counters, copy)
        if self.critic:
            critic = self.critic
            self._writers[_CRITIC].save(_subfolder(folder, _CRITIC), critic.network, critic.optimizer, {}, copy)
        if self.reference and _REFERENCE in self._writers:
            self._writers[_REFERENCE].save_weights(_subfolder(folder, _REFERENCE), self.reference, copy)

    def finish_save(self, block: bool) -> bool:
        return all(writer.finish(block) for writer in self._writers.values())

    def _frozen(self, model: ModelSpec, checkpoint: Path | None) -> Network:
        trainer = replace(self._spec.trainer, ep=layout_for(model, self._spec.layout).ep, recompute=False)
        network = Network(replace(self._spec, model=model, trainer=trainer, algorithm=AlgorithmConfig()), self._device)
        network.module.requires_grad_(False)
        return _filled(network, checkpoint)

    def _critic(self, checkpoint: Path | None, resumed: Path | None) -> Learner:
        """Unless the checkpoint has one, it starts as the policy with a value head of zeros."""
        optim = self._spec.optim
        spec = replace(
            self._spec,
            model=replace(self._spec.model, tied_embeddings=False),
            optim=optim if optim.critic_lr is None else replace(optim, lr=optim.critic_lr),
            algorithm=AlgorithmConfig(),
        )
        network = Network(spec, self._device, critic=True)
        if saved := checkpoint and _saved(checkpoint, _CRITIC):
            load_weights(saved, network, network.shards)
        else:
            _filled(network, checkpoint)
        optimizer = Optimizer(network.module, spec)
        if saved and resumed:
            load_training_state(saved, network, optimizer)
        return Learner(network, optimizer)


def _filled(network: Network, checkpoint: Path | None) -> Network:
    """With a language model's weights: the checkpoint's, or else those in its own folder."""
    shards = [shard for shard in network.shards if shard.name != VALUE_HEAD]
    if checkpoint:
        load_weights(checkpoint, network, shards)
    else:
        read_weights(network.spec.model, shards, network.parameters)
    return network


def _saved(checkpoint: Path, name: str) -> Path | None:
    return checkpoint / name if (checkpoint / name).is_dir() else None


def _subfolder(folder: Path, name: str) -> Path:
    dist.barrier()  # Megatron first checks, on rank 0, that the policy's folder is empty.
    (folder / name).mkdir(exist_ok=True)
    return folder / name
