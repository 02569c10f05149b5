"""One Megatron rank: its models, optimizers and checkpoints. Import it only after `open_device`."""

import math
import statistics
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from miles.devices.runtime import Device
from miles.errors import MilesError
from miles.models import ModelSpec
from miles.models.weights import hf_tensors
from miles.plugins import share_config
from miles.trainer.export import check_checkpoint, write_adapter, write_folder
from miles.trainer.layout import layout_for
from miles.trainer.micro_batch import RankBatch
from miles.trainer.rank.adapter_files import peft_state, read_factors
from miles.trainer.rank.checkpoint import Checkpointer, load_training_state, load_weights
from miles.trainer.rank.lora import random_a
from miles.trainer.rank.network import VALUE_HEAD, Network
from miles.trainer.rank.optimizer import Optimizer
from miles.trainer.rank.passes import Passes, Sums
from miles.trainer.rank.published import weight_in
from miles.trainer.rank.shards import Shard, read_weights
from miles.trainer.spec import POLICY, Role, TrainerSpec

_MAX_SKIPS = 3


class Rank:
    """A network for each of the spec's roles, an optimizer for each that is trained, and the step that runs on them.

    With `weights_only`, the checkpoint is where a new run starts: a fork. `base` is from `frozen_base`.
    """

    def __init__(
        self,
        spec: TrainerSpec,
        device: Device,
        checkpoint: Path | None,
        weights_only: bool,
        base: Network | None = None,
    ) -> None:
        share_config(spec.run_config)
        self._spec, self._step = spec, spec.load_step()
        self._norms: dict[str, list[float]] = {}  # Of the last step's updates.
        self._sums: Sums = {}
        self._skips = 0  # Steps in a row whose gradient was not finite.
        self.networks: dict[str, Network] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self._writers: dict[str, Checkpointer] = {}
        if checkpoint:
            check_checkpoint(checkpoint, spec.model)
        for name, role in spec.roles.items():
            start, is_own = _start(name, role, checkpoint, weights_only)
            own = _spec_for(role, spec, bool(start))
            shared = base if own.model.adapter else None
            self.networks[name] = network = Network(own, device, role.value_head, shared)
            if not shared:
                read_weights(own.model, network.frozen, network.parameters)
            base = base or network  # The policy's, which the other roles' adapters share.
            network.set_trained(role.trained)
            shards = [shard for shard in network.shards if is_own or shard.name != VALUE_HEAD]
            if start:
                load_weights(start, network, shards)
            elif network.spec.model.adapter:
                _start_adapter(network, shards)
            else:
                read_weights(network.spec.model, shards, network.parameters)
            if role.trained or start:  # A fork's parent may prune the weights that it starts from.
                self._writers[name] = Checkpointer()
            if role.trained:
                self.optimizers[name] = optimizer = Optimizer(network.module, network.spec)
                if start and is_own and not weights_only:
                    self._skips += load_training_state(start, network, optimizer).get("skips", 0)
                optimizer.follow_schedule(self.optimizers[POLICY])
        self.network = self.networks[POLICY]
        device.empty_cache()

    @property
    def is_untouched(self) -> bool:
        """Whether the last `train` ended before its first update."""
        return not self._norms

    def train(self, batch: RankBatch) -> dict[str, float]:
        """Only a step's last part changes a weight, and has metrics."""
        passes = Passes(self.networks, self.optimizers, batch, self._sums)
        self._norms, self._sums = passes.norms, passes.sums
        metrics = self._step(passes, batch)
        if not batch.is_last:
            return {}
        for name, norms in self._norms.items():
            prefix, optimizer = "train" if name == POLICY else name, self.optimizers[name]
            metrics |= {f"{prefix}/grad_norm": statistics.fmean(norms), f"{prefix}/lr": optimizer.lr}
            optimizer.advance_schedule()
        is_finite = math.isfinite(sum(map(sum, self._norms.values())))
        self._skips = 0 if is_finite else self._skips + 1
        if self._skips >= _MAX_SKIPS:
            raise MilesError(
                f"The gradient was not finite in {_MAX_SKIPS} steps in a row. Those updates were skipped. "
                "Check the advantages and the model's weights, or lower optim.lr and start from an earlier checkpoint."
            )
        return metrics | batch.metrics | {"train/skipped": int(self._skips > 0)}

    def losses(self, batch: RankBatch) -> list[float]:
        """The policy's negative log-likelihood of each trajectory. It changes nothing."""
        logprobs = Passes(self.networks, self.optimizers, batch).forward(POLICY, batch.updates)
        return [-each.sum().item() for each in logprobs.cpu().double().split(batch.lengths.tolist())]

    def save(self, checkpoint: Path, background: bool) -> None:
        for name, writer in self._writers.items():
            folder, counters = _folder(checkpoint, name), {"skips": self._skips} if name == POLICY else {}
            if name != POLICY:
                dist.barrier()  # Megatron first checks, on rank 0, that the policy's folder is empty.
                folder.mkdir(exist_ok=True)
            writer.save(folder, self.networks[name], self.optimizers.get(name), counters, copy=background)
        if not background:
            self.finish_save(block=True)

    def finish_save(self, block: bool) -> bool:
        return all(writer.finish(block) for writer in self._writers.values())

    def master_weights(self) -> dict[str, Tensor]:
        network, owned = self.network, self.optimizers[POLICY].owned()
        masters = {name: owned[each][1].weight if each in owned else each for name, each in network.parameters.items()}
        pieces = {shard.name: shard.view(masters[shard.parameter]) for shard in network.shards}
        tensors = {name: torch.empty(each.shape) for name, each in hf_tensors(self._spec.model.saved_weights()).items()}
        for weight in self._spec.model.saved_weights():
            weight_in(tensors[weight.tensor], weight).copy_(pieces[weight.hf])
        return tensors

    def export(self, folder: Path) -> None:
        """The adapter, if there is one. Otherwise one tensor at a time, so that the device needs no room for a file."""
        model, dtype, is_writer = self._spec.model.without_frozen_tower, self._spec.dtype, dist.get_rank() == 0

        def gather_each(tensors: dict[str, Tensor]) -> None:
            for name, tensor in tensors.items():
                self.network.gather([name], [tensor])

        if model.adapter:
            state = peft_state(
                model, dtype, lambda own: self.network.gather([*own], [*own.values()] if is_writer else None)
            )
            if is_writer:
                write_adapter(model, state, folder)
        elif is_writer:
            write_folder(model, dtype, folder, gather_each)
        else:
            for name in model.tensors():
                self.network.gather([name], None)


def frozen_base(spec: TrainerSpec, device: Device) -> Network:
    """The model's own weights, for the adapters of several jobs."""
    network = Network(replace(spec, model=_with_idle_adapter(spec.model)), device)
    read_weights(spec.model, network.frozen, network.parameters)
    return network


def _with_idle_adapter(model: ModelSpec) -> ModelSpec:
    assert model.adapter
    return replace(model, adapter=replace(model.adapter, modules=(frozenset(),) * model.num_layers))


def _start_adapter(network: Network, shards: list[Shard]) -> None:
    model = network.spec.model
    given = read_factors(model, model.adapter.folder) if model.adapter and model.adapter.folder else None
    random = {each.a.hf: each.a for each in model.factors(range(model.num_layers))}
    for shard in shards:
        if given:
            network.view(shard.name).copy_(given[shard.name][shard.box.slices])
        elif shard.name in random:
            network.view(shard.name).copy_(random_a(random[shard.name], network.spec.seed)[shard.box.slices])


def _start(name: str, role: Role, checkpoint: Path | None, is_fork: bool) -> tuple[Path | None, bool]:
    """The checkpoint that a model loads, or None for its Hugging Face folder, and whether that model saved it."""
    may_be_own = role.trained or not is_fork  # A fork freezes its own start, and not its parent's.
    if checkpoint and may_be_own and _folder(checkpoint, name).is_dir():
        return _folder(checkpoint, name), True
    starts_as_policy = not role.source and (role.trained or is_fork)
    return checkpoint if starts_as_policy else None, False


def _folder(checkpoint: Path, name: str) -> Path:
    return checkpoint if name == POLICY else checkpoint / name


def _spec_for(role: Role, spec: TrainerSpec, has_checkpoint: bool) -> TrainerSpec:
    model = role.source or spec.model
    if model.adapter and not (role.trained or model.adapter.folder or has_checkpoint):  # It would stay at zero.
        model = _with_idle_adapter(model)
    layout = layout_for(model, spec.layout)
    return replace(
        spec,
        model=replace(model, tied_embeddings=False) if role.value_head else model,
        trainer=replace(spec.trainer, ep=layout.ep, recompute=layout.recompute and role.trained),
        optim=spec.optim if role.lr is None else replace(spec.optim, lr=role.lr),
    )
